"""What release 0.1.0 stored opens whole. Its own code wrote the JSON files and the names here."""

import hashlib
import json
import shutil
from pathlib import Path

import msgspec
import pytest

from benchmarks.simulator.published import VLLM, shipped_prior
from benchmarks.simulator.world import World
from engines.fit import Device, DeviceKind
from engines.folders import state_dir
from engines.llamacpp import convert
from engines.progress import Progress
from engines.sizing import GIB
from engines.weights import locate
from engines.weights.hub import HubWeights
from gateway.api.defaults import with_checked_defaults
from gateway.bench.results import Results
from gateway.config.load import load_config
from gateway.config.schema import specs_of
from gateway.memory.variant import resolve
from gateway.runtime.profiles import Profiles
from tests.support import made_up

HERE = Path(__file__).parent


@pytest.fixture
def variant():
    shutil.copytree(HERE / "state", state_dir(), dirs_exist_ok=True)
    first = next(specs_of(load_config(HERE / "gearshift.yaml")))
    return resolve(*first, {"host": Device("host", DeviceKind.CPU, 64 * GIB)})


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GEARSHIFT_CACHE_DIR", str(tmp_path))
    return tmp_path


def whole(folder):
    folder.mkdir(parents=True)
    (folder / ".whole-1").touch()
    return folder


def test_every_key_of_its_configuration_is_taken():
    config = load_config(HERE / "gearshift.yaml")
    assert with_checked_defaults(config).models["m"].defaults == config.models["m"].defaults
    assert [spec.variant for spec, _ in specs_of(config)] == ["v", "spare", "batch", "lean"]


def test_its_profile_is_found_and_nothing_in_it_is_lost(variant):
    stored = Profiles().load(variant.identity)
    world = World({"gpu0": 24})
    world.add(VLLM, prior=shipped_prior(VLLM), profile=stored)
    kept = json.loads(json.dumps(world.scheduler.profile(0)))
    assert stored["samples"] == 3 and stored.items() <= kept.items()


def test_its_memory_correction_is_found_and_used(variant):
    assert variant.fit({"host": 32 * GIB}).footprint == {"host": 27_784_192}


def test_its_bench_results_are_read_and_written_alike():
    document = (HERE / "bench.json").read_bytes()
    results = msgspec.json.decode(document, type=Results)
    assert json.loads(msgspec.json.encode(results)) == json.loads(document)


def test_its_converter_and_source_are_not_installed_again(cache):
    python = whole(cache / "engines/converter/ed45237c") / "bin/python"
    script = whole(cache / "engines/llamacpp-source/6e1eb1cd") / "convert.py"
    command = convert.converter("convert.py", Progress())
    assert (command[0], command[-1]) == (python, script)


def test_its_hub_record_and_conversion_are_used_offline(cache, monkeypatch):
    commit, hub = "0" * 40, cache / "hf"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(hub))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    snapshot = hub / "models--o--r/snapshots" / commit
    snapshot.parent.mkdir(parents=True)
    made_up.folder(snapshot, made_up.TINY)
    files = {
        name: {"size": (snapshot / name).stat().st_size, "git_id": "a", "sha256": None}
        for name in sorted(path.name for path in snapshot.iterdir())
    }
    (record := cache / "hub/o/r/fba0387f155ded81.v1.json").parent.mkdir(parents=True)
    record.write_text(json.dumps({"repo": "o/r", "commit": commit, "files": files}))

    weights = locate("o/r")
    assert isinstance(weights, HubWeights) and weights.fetch(Progress()) == snapshot
    facts = ", ".join(
        f"{name!r}: HubFile(size={file['size']}, git_id='a', sha256=None)"
        for name, file in files.items()
    )
    key = digest(repr(("0.3.38", digest(f"({{{facts}}},)"))))
    (gguf := whole(cache / "converted" / key) / "r-q8_0.gguf").touch()
    assert convert.as_gguf(weights, Progress()) == gguf


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:16]
