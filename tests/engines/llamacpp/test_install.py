import subprocess
import sys
from contextlib import nullcontext

import msgspec
import pytest

from engines.cards import Nvidia
from engines.errors import Unavailable
from engines.installs import conda, environment
from engines.llamacpp import builds, native
from engines.llamacpp import install as llamacpp
from engines.llamacpp.builds import Machine
from engines.progress import Progress
from tests.support.progress import Recorder

linux = pytest.mark.skipif(sys.platform != "linux", reason="CUDA and Vulkan are for Linux")

NO_GPU, AMD = Machine(), Machine(amd=True)
DRIVER_535 = Machine(Nvidia((12, 2), ((8, 6),)))
DRIVER_580 = Machine(Nvidia((13, 0), ((8, 9),)))
PASCAL = Machine(Nvidia((13, 0), ((6, 1),)))


@pytest.fixture
def world(cache, program, monkeypatch):
    """Stands in for conda-forge, the compiler and the hardware."""

    class World:
        machine, newest, has_cuda, online = NO_GPU, 9222, True, True

        def __init__(self):
            self.asked = []

        def best(self):
            return str(builds.Build.read(llamacpp.folders()[0]))

    def fill(folder, specs, title, progress):
        world.asked.append(specs)
        if not world.online:
            raise Unavailable("There is no network.")
        cuda = "cuda" in specs[0]
        if (cuda and not world.has_cuda) or f">{world.newest}" in specs[0]:
            raise conda.Unsolvable
        kind = ("cuda129" if specs[1].endswith("<13") else "cuda130") if cuda else "cpu_mkl"
        program(folder / "bin/llama-server", ": starcoder2\0llama\0")
        program(folder / f"conda-meta/llama.cpp-{world.newest}-{kind}_h0_0.json")

    def compile_(progress=None, **_):
        def write(folder):
            program(folder / "bin/llama-server", ": starcoder2\0llama\0novel\0")
            (folder / builds.MANIFEST).write_bytes(msgspec.json.encode(target))

        target = native.wanted(world.machine)
        return environment.make(builds.NATIVE, native._recipe(target), write, Progress())

    world = World()
    monkeypatch.delenv("GEARSHIFT_TUNE")
    monkeypatch.setattr(conda, "fill", fill)
    monkeypatch.setattr(native, "build", compile_)
    monkeypatch.setattr(native, "build_when_idle", compile_)
    monkeypatch.setattr(llamacpp.source, "upgraded", lambda _: nullcontext())
    monkeypatch.setattr(llamacpp.source, "knows", lambda name, _: name == "novel")
    monkeypatch.setattr(llamacpp, "_given_up", set())
    monkeypatch.setattr(Machine, "detect", lambda: world.machine)
    return world


def test_the_order_is_named_then_path_then_native_then_conda_forge(world, program):
    assert llamacpp.find(None) is None
    ready_made = llamacpp.ensure(None, Progress())
    assert llamacpp.find(None) == ready_made

    built = native.build(Progress())
    assert llamacpp.find(None) == built / "bin/llama-server"

    on_path, named = program("bin/llama-server"), program("mine")
    assert llamacpp.find(None) == on_path
    assert llamacpp.find(str(named)) == named
    assert f"{on_path} comes before it" in llamacpp.install(Progress())


def test_nothing_is_installed_in_place_of_an_executable_that_is_missing(world):
    with pytest.raises(Unavailable, match="/no/llama-server is not a program"):
        llamacpp.ensure("/no/llama-server", Progress())
    assert world.asked == []


@linux
@pytest.mark.parametrize(
    ("machine", "first", "tuned"),
    [
        (NO_GPU, "any processor, Vulkan", "this processor"),
        (AMD, "any processor, Vulkan", "this processor, Vulkan"),
        (DRIVER_535, "any processor, Vulkan", "this processor, CUDA 12"),
        (PASCAL, "any processor, CUDA 12, Vulkan", "this processor, CUDA 12"),
        (DRIVER_580, "any processor, CUDA 13, Vulkan", "this processor, CUDA 13"),
    ],
)
def test_a_ready_made_build_serves_first_and_a_tuned_one_follows(world, machine, first, tuned):
    world.machine = machine
    llamacpp.ensure(None, Progress())
    assert world.best() == f"conda-forge's build 9222 ({first})"
    llamacpp.tune(Progress())
    llamacpp.ensure(None, Progress())
    assert world.best() == f"tuned build 0.3.38 ({tuned})"
    assert len(world.asked) == 1 and not llamacpp.is_tuning_due()


@linux
@pytest.mark.parametrize(
    ("machine", "backend"), [(DRIVER_580, "CUDA 13"), (DRIVER_535, "Vulkan"), (AMD, "Vulkan")]
)
def test_a_gpu_that_arrives_later_is_not_traded_for_vector_code(world, machine, backend):
    llamacpp.ensure(None, Progress())
    llamacpp.tune(Progress())
    world.machine = machine
    llamacpp.ensure(None, Progress())
    assert world.best().startswith(f"conda-forge's build 9222 (any processor, {backend}")
    assert llamacpp.is_tuning_due()

    world.machine = NO_GPU
    assert world.best() == "tuned build 0.3.38 (this processor)"


@linux
def test_each_processor_that_shares_a_cache_gets_its_own_build(world):
    older, newer = (Machine(instructions=frozenset(f)) for f in (["avx"], ["avx", "avx2"]))
    for order in ([older, newer], [newer, older]):
        for world.machine in order:
            llamacpp.tune(Progress())
            native.home(older).touch()
            assert llamacpp.folders()[0] == native.home(world.machine)


@linux
def test_a_native_build_in_layout_1_of_the_cache_serves_until_it_is_tuned(world, program):
    world.machine = Machine(instructions=frozenset({"avx2"}))
    old = environment.make(builds.NATIVE, [], lambda f: program(builds.program_in(f)), Progress())
    assert llamacpp.ensure(None, Progress()) == builds.program_in(old)
    llamacpp.tune(Progress())
    assert llamacpp.folders() == [native.home(world.machine), old]


@linux
def test_with_no_network_the_build_that_is_there_serves_a_new_gpu(world):
    before = llamacpp.ensure(None, Progress())
    world.machine, world.online, progress = DRIVER_580, False, Recorder()
    assert llamacpp.ensure(None, progress) == llamacpp.ensure(None, progress) == before
    assert "There is no network" in progress.lines[-1] and len(world.asked) == 2


@linux
def test_a_driver_without_a_cuda_build_is_not_passed_over_in_silence(world):
    world.has_cuda, world.machine, progress = False, DRIVER_580, Recorder()
    assert llamacpp.ensure(None, progress).exists()
    assert "CUDA 13.0, so Vulkan is used until the tuned build" in progress.lines[-1]


@linux
def test_a_build_that_fails_leaves_the_engine_and_is_not_tried_at_every_start(world, monkeypatch):
    def fail():
        raise Unavailable("out of petrol")

    before = llamacpp.ensure(None, Progress())
    monkeypatch.setattr(native, "build_when_idle", fail)
    with pytest.raises(Unavailable):
        llamacpp.tune(Progress())
    llamacpp.tune(Progress())
    assert llamacpp.find(None) == before


def test_tuning_can_be_turned_off(world, monkeypatch):
    monkeypatch.setenv("GEARSHIFT_TUNE", "off")
    before = llamacpp.ensure(None, Progress())
    llamacpp.tune(Progress())
    assert llamacpp.find(None) == before


def test_an_upgrade_keeps_the_old_build_and_a_plain_install_does_not_undo_it(world, monkeypatch):
    monkeypatch.setenv("GEARSHIFT_TUNE", "off")
    old = llamacpp.ensure(None, Progress())
    assert "already the newest" in llamacpp.install(Progress(), upgrade=True)
    world.newest = 9999
    assert "build 9999" in llamacpp.install(Progress(), upgrade=True)
    assert "build 9999" in llamacpp.install(Progress())
    assert llamacpp.folders()[1:] == [old.parents[1]]


@linux
def test_an_architecture_that_only_the_tuned_build_knows_waits_for_it(world):
    llamacpp.ensure(None, Progress())
    llamacpp.ensure_architecture(None, "llama", Progress())
    with pytest.raises(Unavailable, match=r"architecture `newer`.*install llamacpp --upgrade"):
        llamacpp.ensure_architecture(None, "newer", Progress())
    assert world.best().startswith("conda-forge's")
    llamacpp.ensure_architecture(None, "novel", Progress())
    assert llamacpp.folders("novel") == [native.home(NO_GPU)]


def test_the_users_own_build_is_named_when_it_lacks_an_architecture(world, program):
    own = program("mine", ": starcoder2\0")
    with pytest.raises(Unavailable, match="mine does not know the architecture `novel`"):
        llamacpp.ensure_architecture(str(own), "novel", Progress())


@pytest.mark.full
def test_conda_forges_build_installs_from_nothing_with_progress(cache):
    progress = Recorder()
    program = llamacpp.ensure(None, progress)
    assert b"--parallel" in subprocess.check_output([program, "--help"])
    assert "no llama-server on PATH" in progress.lines[0]
    step = progress.lines[-1]
    assert progress.counted[step] == progress.totals[step] > 0


@pytest.mark.full
def test_a_build_that_conda_forge_lacks_is_told_from_a_network_fault(cache):
    with pytest.raises(conda.Unsolvable, match="lacks the first llama"):
        conda.fill(cache, ["llama.cpp <1"], "the first llama", Progress())
