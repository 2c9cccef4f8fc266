"""Upgrades of vLLM and ExLlama, by the real uv, from an index of tiny packages."""

import sys
import zipfile
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from engines.base import Launch, Loaded
from engines.cards import Nvidia
from engines.errors import StartFailed, Unavailable
from engines.exllama import install as exllama
from engines.exllama.engine import ExLlamaV3
from engines.installs import environment, packages
from engines.progress import Progress
from engines.spec import Spec
from engines.vllm import install as vllm
from engines.vllm.engine import Vllm

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they install only on Linux")

DRIVERS = {535: (12, 2), 550: (12, 4), 580: (13, 0)}


@pytest.fixture
def publish(index, cache, monkeypatch):
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")

    def publish(name, version, *requires, files=None):
        stem = f"{name.replace('-', '_')}-{version}"
        (index / name).mkdir(exist_ok=True)
        about = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"]
        about += [f"Requires-Dist: {requirement}" for requirement in requires]
        contents = {
            f"{name.replace('-', '_')}/__init__.py": "",
            f"{stem}.dist-info/METADATA": "\n".join(about),
            f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true",
            f"{stem}.dist-info/RECORD": "",
        }
        with zipfile.ZipFile(index / name / f"{stem}-py3-none-any.whl", "w") as wheel:
            for path, text in (contents | (files or {})).items():
                wheel.writestr(path, text)

    return publish


@pytest.fixture
def machine(monkeypatch):
    def machine(driver, *cards):
        gpus = Nvidia(DRIVERS[driver], cards or ((8, 9),), "A card")
        for module in (vllm, exllama):
            monkeypatch.setattr(module, "nvidia", lambda: gpus)

    machine(580)
    return machine


@pytest.fixture
def publish_vllm(publish, machine, monkeypatch):
    """Each release has a torch of its own, which is built for some CUDA."""
    monkeypatch.setattr(metadata, "version", lambda _: metadata.distribution("not-installed"))

    def publish_vllm(version, cuda=13, source=""):
        runtime = "nvidia-cuda-runtime" + "-cu12" * (cuda == 12)
        publish(runtime, f"{cuda}.0")
        about = {"torch/version.py": f"cuda: Optional[str] = '{cuda}.0'"}
        publish("torch", version, f"{runtime}=={cuda}.0", files=about)
        script = "[console_scripts]\nvllm = vllm:main"
        files = {f"vllm-{version}.dist-info/entry_points.txt": script, "vllm/__init__.py": source}
        publish("vllm", version, f"torch=={version}", files=files)

    publish_vllm(vllm.VERSION)
    return publish_vllm


def spec(engine):
    return Spec(model="m", variant="v", engine=engine)


def versions(name):
    return [packages.version_in(folder, name) for folder in environment.installs(name)]


async def start(engine, monkeypatch, *, broken=None):
    """Start a variant, with a process that fails only on the `broken` release."""

    async def attempt(found, launch):
        prefix = getattr(found, "program", found).parents[1]
        if (version := packages.version_in(prefix, engine.name)) == broken:
            raise StartFailed("no kernel image is available")
        return SimpleNamespace(version=version, loaded=Loaded())

    monkeypatch.setattr(engine, "_start", attempt)
    launch = Launch(spec=spec(engine.name), info=None, fit=None, files=None, log_file=None)
    return await engine.start(launch)


def test_vllm_goes_to_the_newest_that_the_driver_runs_and_stays_there(publish_vllm):
    engine = Vllm()
    engine.install(Progress())
    assert "already the newest" in engine.install(Progress(), upgrade=True)
    publish_vllm("0.100.0")
    publish_vllm("0.101.0", cuda=14)
    publish_vllm("0.102.0rc1")
    assert "vLLM 0.100.0 is installed" in engine.install(Progress(), upgrade=True)
    assert "vLLM 0.100.0 is installed" in engine.install(Progress())
    assert engine.probe(spec("vllm")) == "0.100.0"
    assert versions("vllm") == ["0.100.0", vllm.VERSION]


@pytest.mark.parametrize("driver", [535, 550])
def test_an_older_driver_is_offered_the_last_vllm_for_its_cuda(publish_vllm, machine, driver):
    machine(driver)
    publish_vllm("0.19.0", cuda=12)
    engine = Vllm()
    engine.install(Progress())
    with pytest.raises(Unavailable, match=r"needs CUDA 13.*release 580.*vllm --upgrade"):
        engine.probe(spec("vllm"))
    engine.install(Progress(), upgrade=True)
    engine.install(Progress())
    assert engine.probe(spec("vllm")) == "0.19.0"


def test_vllm_is_not_installed_for_pascal_alone(publish_vllm, machine):
    machine(580, (6, 1))
    with pytest.raises(Unavailable, match=r"A card has compute capability 6\.1.*llamacpp"):
        Vllm().install(Progress())
    assert not versions("vllm")
    machine(580, (6, 1), (12, 0))
    assert "is installed" in Vllm().install(Progress())


def test_an_upgrade_that_does_not_import_changes_nothing(publish_vllm):
    Vllm().install(Progress())
    publish_vllm("0.100.0", source="raise ImportError('undefined symbol')")
    with pytest.raises(Unavailable, match="undefined symbol"):
        Vllm().install(Progress(), upgrade=True)
    assert versions("vllm") == [vllm.VERSION]


async def test_the_old_vllm_stays_until_a_new_one_has_started(publish_vllm, monkeypatch):
    engine = Vllm()
    engine.install(Progress())
    await start(engine, monkeypatch)
    publish_vllm("0.100.0")
    engine.install(Progress(), upgrade=True)
    instance = await start(engine, monkeypatch, broken="0.100.0")
    assert instance.version == engine.probe(spec("vllm")) == vllm.VERSION
    assert "no kernel image" in instance.loaded.warnings[0]

    for version in ("0.101.0", "0.102.0"):
        publish_vllm(version)
        engine.install(Progress(), upgrade=True)
        assert (await start(engine, monkeypatch)).version == version
    assert versions("vllm") == ["0.102.0", "0.101.0"]


async def test_an_install_that_has_run_stays_when_one_variant_needs_the_old(
    publish_vllm, monkeypatch
):
    engine = Vllm()
    engine.install(Progress())
    publish_vllm("0.100.0")
    engine.install(Progress(), upgrade=True)
    await start(engine, monkeypatch)
    instance = await start(engine, monkeypatch, broken="0.100.0")
    assert instance.version == vllm.VERSION and "no kernel image" in instance.loaded.warnings[0]
    assert versions("vllm") == ["0.100.0", vllm.VERSION]


async def test_a_gpu_that_has_worked_is_not_given_up_for_one_failed_start(tmp_path):
    on_the_cpu = SimpleNamespace(loaded=Loaded(warnings=("It found no GPU.",)), stop=AsyncMock())
    environment.mark(tmp_path / "cuda", environment.HAS_RUN).touch()
    attempt = AsyncMock(side_effect=[StartFailed("The card is busy."), on_the_cpu])
    with pytest.raises(StartFailed, match="busy"):
        await environment.start_or_roll_back([tmp_path / "cuda", tmp_path / "cpu"], attempt)
    on_the_cpu.stop.assert_awaited_once()


@pytest.fixture
def v3(publish, machine, program, monkeypatch):
    """On this Python, with compilers, and with a torch that finds a GPU."""
    monkeypatch.setenv("CC", str(program("cc")))
    monkeypatch.setenv("CUDA_HOME", str(program("cuda/bin/nvcc").parents[1]))
    engine = ExLlamaV3()
    engine.release = replace(exllama.V3, python="{}.{}".format(*sys.version_info))
    monkeypatch.setenv("PATH", str(Path(sys.executable).resolve().parent))
    monkeypatch.setattr(exllama.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(exllama.Release, "companions", [])
    source = "class cuda:\n    is_available = lambda: True"
    publish("torch", exllama.V3.torch, files={"torch/__init__.py": source})
    publish("exllamav3", exllama.V3.version, "torch")
    return engine


async def test_a_compiled_exllama_is_upgraded_as_one_and_can_go_back(v3, publish, monkeypatch):
    v3.install(Progress(), native=True)
    assert "already the newest" in v3.install(Progress(), upgrade=True)
    publish("exllamav3", "1.10.0", "torch")
    publish("exllamav3", "1.11.0", "torch>=3")
    v3.install(Progress(), upgrade=True)
    v3.install(Progress(), native=True)
    assert versions("exllamav3") == ["1.10.0", exllama.V3.version]
    assert (await start(v3, monkeypatch, broken="1.10.0")).version == exllama.V3.version
    assert versions("exllamav3") == [exllama.V3.version]


def test_a_release_that_lacks_a_wheel_leaves_the_prebuilt_one(v3, publish, index, monkeypatch):
    def wheels(release):
        return [str(index / "exllamav3" / f"exllamav3-{release.version}+cu128-py3-none-any.whl")]

    monkeypatch.setattr(exllama.Release, "_wheels", wheels)
    publish("exllamav3", f"{exllama.V3.version}+cu128")
    v3.install(Progress())
    assert "already the newest" in v3.install(Progress(), upgrade=True)
    publish("exllamav3", "1.10.0")
    with pytest.raises(Unavailable, match=r"1\.10\.0 has no wheel.*--native"):
        v3.install(Progress(), upgrade=True)
    assert versions("exllamav3") == [f"{exllama.V3.version}+cu128"]
    publish("exllamav3", "1.10.0+cu128")
    v3.install(Progress(), upgrade=True)
    assert versions("exllamav3")[0] == "1.10.0+cu128"
