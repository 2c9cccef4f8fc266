import os
import shutil
import subprocess
from dataclasses import replace

import pytest

from engines import headers
from engines.headers import gguf, index
from engines.spec import Task
from gateway.api.defaults import with_checked_defaults
from gateway.config.load import parse_config
from gateway.config.schema import Config
from gateway.library import scan as scanning
from tests.conformance import cases_servers
from tests.support import made_up, real
from tests.support.library import (
    everything_in,
    files_of,
    in_hub_cache,
    in_ollama_store,
    library_of,
    split,
    tiny,
)
from tests.support.made_up import TINY
from tests.support.tools import conda_tool

LLAMA = "registry.ollama.ai/library/llama/latest"
TURN = [{"role": "user", "content": "2+2"}, {"role": "assistant", "content": "Four"}]


@pytest.fixture
def models(tmp_path):
    (tmp_path / "models").mkdir()
    return tmp_path / "models"


def weights_of(model):
    return next(iter(model.config.variants.values())).weights


def test_every_layout_is_found_in_one_folder_and_left_as_it_is(models, tmp_path):
    gguf, folder = tiny(tmp_path / "x.gguf"), made_up.folder(tmp_path / "x", TINY, "awq")
    tiny(models / "Loose-Q4_K_M.GGUF")
    split(models / "big" / "Q4_K_M", "big-Q4_K_M")
    tiny(models / "lmstudio" / "acme" / "vision-GGUF" / "vision-Q8_0.gguf")
    made_up.write_gguf(models / "lmstudio/acme/vision-GGUF/mmproj-F16.gguf", {}, {})
    tiny(models / "my tune" / "ggml-model-Q4_K_M.gguf")
    made_up.folder(models / "tiny-awq", TINY, "awq")
    made_up.folder(models / "tiny-awq" / "2_Dense", TINY)
    (models / "tiny-awq" / "modules.json").write_text("[]")
    hub = models / "huggingface" / "hub"
    in_hub_cache(hub, "acme/a--b", files_of(folder))
    in_hub_cache(hub, "acme/a--b", files_of(folder), "b" * 40, "4.0bpw")
    in_hub_cache(hub, "acme/t-GGUF", {"t-Q4_K_M.gguf": gguf}, "c" * 40, branch=None)
    in_hub_cache(hub, "acme/t-GGUF", {"Q8_0/t-Q8_0.gguf": gguf})
    in_hub_cache(hub, "acme/tokenizer", {"config.json": folder / "config.json"})
    for path in (LLAMA, "registry.ollama.ai/ann/tune/8b", "hf.co/acme/t-GGUF/Q4_K_M"):
        in_ollama_store(models / "ollama", path, model=gguf)
    for partial in ("a.gguf.part", "b.gguf.crdownload", "._c.gguf", "d.gguf", "d.gguf.aria2"):
        (models / partial).write_bytes(b"\0")
    before = everything_in(models)

    library = library_of(models)

    assert library.unreadable == {}
    assert {name: model.origin for name, model in library.models.items()} == {
        "Loose-Q4_K_M": "folder",
        "big-Q4_K_M": "folder",
        "vision-Q8_0": "folder",
        "my tune-Q4_K_M": "folder",
        "tiny-awq": "folder",
        "acme/a--b": "hub_cache",
        "acme/a--b@4.0bpw": "hub_cache",
        "acme/t-GGUF:Q4_K_M": "hub_cache",
        "acme/t-GGUF:Q8_0": "hub_cache",
        "llama:latest": "ollama",
        "ann/tune:8b": "ollama",
        "hf.co/acme/t-GGUF:Q4_K_M": "ollama",
    }
    assert len(library.models["big-Q4_K_M"].files) == 2
    assert list(library.models["tiny-awq"].config.variants) == ["vllm"]
    assert everything_in(models) == before


def test_layouts_may_share_the_top_of_one_folder(models, tmp_path):
    gguf = tiny(models / "loose.gguf")
    tiny(models / "acme" / "t-GGUF" / "t.gguf")
    in_hub_cache(models, "acme/t-GGUF", {"t-Q4_K_M.gguf": gguf})
    in_ollama_store(models, LLAMA, model=gguf)
    in_ollama_store(models / ".ollama/models", "registry.ollama.ai/library/old/7b", model=gguf)
    tiny(models / ".Trash-1000" / "deleted.gguf")

    names = ["acme/t-GGUF:Q4_K_M", "llama:latest", "loose", "old:7b", "t"]
    assert list(library_of(models).models) == names


def test_a_name_and_its_latest_are_one_name(models, tmp_path):
    in_ollama_store(models, LLAMA, model=tiny(tmp_path / "x.gguf"))
    tiny(models / "mine" / "llama.gguf", mark="mine")
    assert list(library_of(models).models) == ["llama:latest", "mine/llama"]

    config = parse_config({"model_dirs": str(models), "models": {"llama": f"{tmp_path}/x.gguf"}})
    assert not scanning.scan(config).models


def cut_short(path):
    os.truncate(tiny(path), 3000)


def without_its_blob(store):
    in_ollama_store(store, LLAMA, model="x")
    next((store / "blobs").iterdir()).unlink()


FAULTS = {
    "cut off": lambda folder: cut_short(folder / "bad.gguf"),
    "Git LFS pointer": lambda folder: (folder / "bad.gguf").write_text("version https://git-lfs"),
    "cut off at 0 bytes": lambda folder: (folder / "bad.gguf").touch(),
    "lacks 1 of its 2 parts": lambda folder: split(folder, "bad").unlink(),
    "is a link to": lambda folder: (folder / "bad.gguf").symlink_to("gone.gguf"),
    "is not a GGUF file": lambda folder: os.mkfifo(folder / "bad.gguf"),
    "not UTF-8": lambda folder: tiny(folder / os.fsdecode(b"caf\xe9.gguf")),
    "not valid JSON": lambda f: (made_up.folder(f / "bad", TINY) / "config.json").write_text("{"),
    "only 1 of its 2": lambda f: min(made_up.folder(f / "b", TINY, shards=2).glob("mod*")).unlink(),
    "is a ViTForImageClassification": lambda folder: made_up.folder(
        folder / "bad", TINY, config={"architectures": ["ViTForImageClassification"]}
    ),
    "does not chat": lambda f: made_up.folder(f / "bad", TINY, config={"is_encoder_decoder": True}),
    "MLX": lambda f: made_up.folder(f / "bad", TINY, config={"quantization": {"group_size": 64}}),
    "is damaged": lambda folder: in_ollama_store(folder / "o", LLAMA).write_text("{"),
    "has no GGUF": lambda folder: in_ollama_store(folder / "o", LLAMA),
    "No such file": lambda folder: without_its_blob(folder / "o"),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_what_cannot_be_read_is_reported_and_the_rest_is_served(models, cause):
    tiny(models / "good.gguf")
    FAULTS[cause](models)

    library = library_of(models)

    assert list(library.models) == ["good"]
    [report] = library.unreadable.values()
    assert cause in report and str(models).encode() in report.encode()


def test_links_are_followed_but_not_in_circles(models, tmp_path):
    (models / "disk").symlink_to(tiny(tmp_path / "disk" / "far.gguf").parent)
    (models / "default.gguf").symlink_to(tiny(models / "near.gguf"))
    (models / "again").symlink_to(models)
    (models / "up").symlink_to("..")
    (models / "loop").symlink_to("loop")
    tiny(tmp_path / "elsewhere" / "private.gguf")

    assert list(library_of(models, models, tmp_path / "disk").models) == ["default", "far", "near"]


def test_two_sets_of_weights_never_share_a_name(models):
    one, other = (tiny(models / who / "t-GGUF" / "t.gguf", mark=who) for who in ("ann", "bob"))
    for store in ("first", "second"):
        in_ollama_store(models / store, LLAMA, model=tiny(models.parent / "x.gguf", mark=store))

    found = library_of(models).models

    assert set(found) == {"ann/t-GGUF/t", "bob/t-GGUF/t", "llama:latest", "second/llama:latest"}
    assert [weights_of(found[f"{who}/t-GGUF/t"]) for who in ("ann", "bob")] == [
        str(one),
        str(other),
    ]


def test_a_configured_model_takes_the_place_of_its_namesake(models):
    tiny(models / "a.gguf"), tiny(models / "b.gguf")
    config = parse_config({"model_dirs": str(models), "models": {"a": str(models / "b.gguf")}})

    library = scanning.scan(config)

    assert list(library.models) == ["b"]
    assert library.added_to(config).names.keys() == {"a", "b"}


def test_an_ollama_model_keeps_its_prompt_parameters_and_projector(models, tmp_path):
    parameters = {"temperature": 0, "top_k": 5, "repeat_penalty": 1.2, "stop": ["<e>"], "seed": 7}
    parameters |= {"num_ctx": 2**20, "num_predict": -1, "num_gpu": 99, "repeat_last_n": 32}
    layers = {"system": "Be brief. ¿Sí?", "params": parameters, "projector": "p", "messages": TURN}
    in_ollama_store(models, LLAMA, model=tiny(tmp_path / "x.gguf"), template="{{ . }}", **layers)

    library = library_of(models)

    model = library.models["llama:latest"]
    [variant] = model.config.variants.values()
    assert model.config.system == "Be brief. ¿Sí?"
    assert model.config.defaults == {
        "temperature": 0,
        "top_k": 5,
        "repetition_penalty": 1.2,
        "repeat_last_n": 32,
        "seed": 7,
        "stop": ["<e>"],
    }
    checked = with_checked_defaults(library.added_to(Config(library=True)))
    assert checked.models["llama:latest"].defaults == model.config.defaults
    assert variant.context == TINY.context
    assert variant.mmproj.startswith(str(models / "blobs"))
    assert [example.model_dump() for example in model.config.examples] == TURN


def test_a_warm_start_reads_no_header_unless_the_file_has_changed(models, monkeypatch):
    encoder = replace(TINY, metadata={"pooling_type": 1})
    tiny(models / "encoder.gguf", model=encoder)
    made_up.gguf(chat := models / "chat.gguf", TINY, general={"general.sampling.top_k": 40})
    cold = library_of(models)
    known, read = dict(headers.known), []
    monkeypatch.setattr(headers, "known", {})
    monkeypatch.setattr(index, "_index", index.HeaderIndex)
    parse = gguf.read_header
    monkeypatch.setattr(gguf, "read_header", lambda *args: read.append(args) or parse(*args))

    assert library_of(models).models == cold.models and not read
    assert len(headers.known) == 2
    assert headers.known.items() <= known.items()
    assert "'top_k': 40}" in repr(headers.known)  # and not 40.0
    assert cold.models["encoder"].config.task is Task.EMBEDDING

    before = chat.stat()
    chat.write_bytes(b"x" * before.st_size)
    os.utime(chat, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert list(library_of(models).models) == ["encoder"]


CHANGES = {
    "added": lambda folder: tiny(folder / "deep" / "er" / "new.gguf"),
    "removed": lambda folder: (folder / "deep" / "old.gguf").unlink(),
    "finished": lambda folder: tiny(folder / "copying.gguf"),
    "retagged": lambda folder: in_ollama_store(folder / "o", LLAMA, model=folder / "deep/old.gguf"),
    "unmounted": shutil.rmtree,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_shows_without_reading_a_file(models, change, monkeypatch):
    monkeypatch.setattr(scanning, "_CLOCK_STEP_NS", 0)
    tiny(models / "deep" / "old.gguf"), cut_short(models / "copying.gguf")
    in_ollama_store(models / "o", LLAMA, model=tiny(models.parent / "x.gguf", mark="x"), system="s")
    for path in models.rglob("*"):
        os.utime(path, (1, 1))
    library = library_of(models)
    assert not library.is_outdated()

    CHANGES[change](models)

    assert library.is_outdated()


@pytest.mark.full
def test_a_store_made_by_a_real_ollama_is_served_with_its_settings(tmp_path, serve):
    modelfile = 'FROM smol\nSYSTEM """{}"""\nPARAMETER num_ctx 512\nPARAMETER num_predict 3\n'
    (tmp_path / "Terse").write_text(modelfile.format("Say little. " * 40))
    program = conda_tool("ollama==0.24.0 cpu*", "ollama")
    with cases_servers.ollama(tmp_path, real.smol_gguf()) as variant:
        env = {"HOME": str(tmp_path), "OLLAMA_HOST": variant["url"]}
        subprocess.run([program, "create", "ann/terse:v1", "-f", "Terse"], cwd=tmp_path, env=env)
        rows = subprocess.check_output([program, "list"], env=env, text=True).splitlines()[1:]
    before = everything_in(tmp_path / ".ollama")

    gateway = serve(args=["--models-dir", tmp_path / ".ollama"])
    gateway.wait_until_ready()

    ids = {m["name"]: m["details"]["digest"][:12] for m in gateway.status()["models"]}
    assert ids == dict(row.split()[:2] for row in rows) and len(ids) == 2
    plain = gateway.chat("Count to ten.", model="smol", max_tokens=1).json()["usage"]
    terse = gateway.chat("Count to ten.", model="ann/terse:v1", temperature=0).json()["usage"]
    assert terse["completion_tokens"] == 3
    assert terse["prompt_tokens"] > plain["prompt_tokens"] + 80
    assert gateway.variant("llamacpp", "ann/terse:v1")["context"] == 512
    assert everything_in(tmp_path / ".ollama") == before
