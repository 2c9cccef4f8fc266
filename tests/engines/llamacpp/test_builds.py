"""Which build each machine gets, through the real NVML binding over made-up cards."""

import sys

import pytest

from engines.cards import Nvidia
from engines.llamacpp import builds, native, toolchain
from engines.llamacpp.builds import Build, GgmlBackend, Machine
from tests.support import real
from tests.support.nvml import StandInCards

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA and Vulkan are for Linux")

GIB = 2**30
DRIVERS = {470: 11040, 535: 12020, 550: 12040, 570: 12080, 580: 13000, 610: 13030}
KEPLER, PASCAL, TURING, ADA, BLACKWELL = 35, 61, 75, 89, 120


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def detect(driver=580, *cards, amd_gib=0):
        stand_in = StandInCards(tmp_path / "nvml", [8 * GIB] * len(cards), cuda=DRIVERS[driver])
        for index, capability in enumerate(cards):
            stand_in.set(index, capability=capability)
        stand_in.attach(monkeypatch)
        (card := tmp_path / "drm/card0/device").mkdir(parents=True, exist_ok=True)
        (card / "mem_info_vram_total").write_text(f"{amd_gib * GIB}\n")
        monkeypatch.setattr("engines.cards._CARDS", tmp_path / "drm")
        return Machine.detect()

    return detect


@pytest.mark.parametrize(
    ("driver", "cards", "ready_made", "toolkit", "architectures"),
    [
        (535, [PASCAL], None, "12.2", "61-real"),
        (535, [TURING], None, "12.2", "75-real"),
        (550, [PASCAL], 12, "12.4", "61-real"),
        (550, [TURING], 12, "12.4", "75-real"),
        (570, [BLACKWELL], 12, "12.8", "120-real"),
        (580, [PASCAL], 12, "12.9", "61-real"),
        (580, [TURING], 13, "13.0", "75-real"),
        (580, [BLACKWELL], 13, "13.0", "120-real"),
        (580, [BLACKWELL, PASCAL, PASCAL], 12, "12.9", "61-real;120-real"),
        (610, [ADA], 13, "13.1", "89-real"),
    ],
)
def test_cuda_is_chosen_by_the_driver_and_the_oldest_card(
    machine, driver, cards, ready_made, toolkit, architectures
):
    found = machine(driver, *cards)
    target = native.wanted(found)
    assert (found.ready_made_cuda, target.backends) == (ready_made, {GgmlBackend.CUDA})
    assert f"cuda-version >={toolkit[:2]},<={toolkit}" in toolchain.packages(target)
    assert f"-DCMAKE_CUDA_ARCHITECTURES={architectures}" in native._options(target)
    assert target.runs_on(found)


@pytest.mark.parametrize(
    ("driver", "cards", "amd_gib", "backends"),
    [
        (580, [], 0, set()),
        (580, [], 2, set()),  # integrated graphics
        (580, [], 24, {GgmlBackend.VULKAN}),
        (470, [PASCAL], 0, {GgmlBackend.VULKAN}),
        (535, [KEPLER], 0, {GgmlBackend.VULKAN}),
        (580, [ADA], 24, {GgmlBackend.CUDA, GgmlBackend.VULKAN}),
    ],
)
def test_vulkan_serves_the_cards_that_cuda_cannot(machine, driver, cards, amd_gib, backends):
    target = native.wanted(machine(driver, *cards, amd_gib=amd_gib))
    options, packages = native._options(target), toolchain.packages(target)
    assert target.backends == backends
    assert ("-DGGML_VULKAN=ON" in options) == ("shaderc" in packages) == ("Vulkan" in backends)
    assert ("-DGGML_CUDA=ON" in options) == ("cuda-nvcc" in packages) == ("CUDA" in backends)


def test_a_build_is_not_used_on_hardware_that_it_was_not_made_for():
    def nvidia(cuda, *capabilities):
        return Machine(Nvidia(cuda, capabilities), instructions=frozenset({"avx", "avx2"}))

    made = native.wanted(nvidia((13, 0), (8, 9)))
    assert made.runs_on(nvidia((13, 1), (8, 9)))
    assert not made.runs_on(nvidia((12, 4), (8, 9)))
    assert not made.runs_on(nvidia((13, 0), (8, 9), (12, 0)))
    assert not made.runs_on(Machine(instructions=made.instructions))
    assert not made.runs_on(Machine(Nvidia((13, 0), ((8, 9),)), False, frozenset({"avx"})))


@pytest.mark.parametrize(("content", "backends"), [("", set()), ("ggml_cuda_init", {"CUDA"})])
def test_a_native_build_in_layout_1_of_the_cache_is_understood(program, content, backends):
    folder = program(f"{builds.NATIVE}/0/bin/llama-server", content).parents[1]
    assert Build.read(folder) == Build(native=True, release="0.3.38", backends=frozenset(backends))


def test_a_real_build_is_asked_which_architectures_it_knows(program):
    assert not builds.lacks(real.llama_server(), "llama")
    assert builds.lacks(real.llama_server(), "llama9")
    assert not builds.lacks(program("wrapper", "exec llama-server"), "llama9")
