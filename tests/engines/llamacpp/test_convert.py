"""Against llama.cpp's real converter. Each run of it takes about 15 s, mostly to import torch."""

import json
import random
import shutil
import struct
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from engines.atomic import make_once
from engines.errors import BadWeights
from engines.folders import cache_dir
from engines.headers import read_model_info
from engines.llamacpp.convert import as_gguf, lora_as_gguf, require_same_vectors
from engines.llamacpp.source import PINNED
from engines.model_info import Format
from engines.progress import Progress
from engines.spec import Task
from engines.weights import locate
from engines.weights.base import fingerprint
from tests.support import made_up, real
from tests.support.progress import Recorder


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Nothing converted yet, and the converter installed."""
    real.smol_gguf()
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "engines").symlink_to(cache_dir() / "engines")
    monkeypatch.setenv("GEARSHIFT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(real.smol_folder(), tmp_path / "my model")


def edit(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


@contextmanager
def serving(folder, *flags):
    socket = str(folder / "s.sock")
    command = [real.llama_server(), "--host", socket, "--threads", "1", "-c", "512", *flags]
    transport = httpx.HTTPTransport(uds=socket)
    with (
        subprocess.Popen(command, stderr=subprocess.DEVNULL) as server,
        httpx.Client(transport=transport, base_url="http://localhost", timeout=120) as client,
    ):
        try:
            while not Path(socket).exists() or client.get("/health").status_code != 200:
                assert server.poll() is None
                time.sleep(0.05)
            yield lambda path, **body: client.post(path, json=body).raise_for_status().json()
        finally:
            server.kill()


@pytest.mark.parametrize(
    ("made", "precision", "task"),
    [
        (real.smol_gguf, "Q8_0", Task.CHAT),
        (real.minilm_gguf, "Q8_0", Task.EMBEDDING),
        (real.reranker_gguf, "F16", Task.RERANK),
    ],
)
def test_each_kind_of_model_converts(made, precision, task):
    info = read_model_info(locate(str(made())))
    assert (info.format, info.precision, info.task) == (Format.GGUF, precision, task)


def test_what_is_converted_already_is_returned_without_a_word():
    path, progress = real.smol_gguf(), Recorder()
    assert as_gguf(locate(f"{real.SMOL}@main"), progress) == path
    assert as_gguf(locate(str(path)), progress) == path
    assert progress.lines == []


def converted_by_the_first_release(weights):
    """A stand-in for its GGUF, under the key that it used."""
    folder = cache_dir() / "converted" / fingerprint(PINNED.version, weights.identity)
    make_once(folder, lambda: made_up.gguf(folder / "old.gguf", made_up.TINY), Progress())
    return folder / "old.gguf"


def test_a_chat_models_earlier_conversion_is_kept(cache):
    old = converted_by_the_first_release(weights := locate(str(real.smol_folder())))
    assert as_gguf(weights, Progress()) == old


@pytest.mark.full
@pytest.mark.parametrize(("source", "warns"), [(real.RERANKER, False), (real.MINILM, True)])
def test_an_encoders_earlier_conversion_is_replaced(source, warns, cache, caplog):
    old = converted_by_the_first_release(weights := locate(source))
    assert as_gguf(weights, Progress()) != old
    assert ("Rebuild any index" in caplog.text) == warns


def test_dense_layers_are_not_added_under_an_index_unasked(cache, tmp_path):
    folder = made_up.folder(tmp_path / "m", made_up.TINY)
    (folder / "modules.json").write_text('[{"type": "models.Dense", "path": "2_Dense"}]')
    old = converted_by_the_first_release(weights := locate(str(folder)))
    with pytest.raises(BadWeights, match=f"Delete {old} and rebuild the index"):
        require_same_vectors(weights)
    old.unlink()
    require_same_vectors(weights)


def test_the_cost_is_said_and_checked_before_anything_is_downloaded(hub, monkeypatch, smol_files):
    hub.publish("acme/smol", smol_files)
    nearly_full = shutil.disk_usage(".")._replace(free=1 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    progress = Recorder()
    with pytest.raises(BadWeights, match=r"Converting acme/smol needs 13\d MiB"):
        as_gguf(locate("acme/smol"), progress)
    (said,) = progress.lines
    assert "to q8_0: about 13" in said
    assert hub.sent_bytes < 10 << 20


@pytest.fixture(scope="module")
def smol_files():
    return {path.name: path for path in real.smol_folder().iterdir()}


def test_a_model_is_not_taken_for_an_adapter():
    weights = locate(str(real.smol_folder()))
    with pytest.raises(BadWeights, match="not a LoRA adapter"):
        lora_as_gguf(weights, weights, Progress())


@pytest.mark.full
def test_a_folder_converts_with_progress_to_the_size_that_was_said(model, cache):
    progress = Recorder()
    path = as_gguf(locate(str(model)), progress)
    assert path.is_relative_to(cache)
    for told in (progress.totals, progress.counted):
        assert told["Writing my-model-q8_0.gguf"] == pytest.approx(path.stat().st_size, rel=0.05)


@pytest.mark.full
def test_a_failed_conversion_gives_the_converters_reason_and_leaves_nothing(model, cache):
    edit(model / "config.json", architectures=["NovelForCausalLM"])
    with pytest.raises(BadWeights, match="said: Model NovelForCausalLM is not supported"):
        as_gguf(locate(str(model)), Progress())
    assert not [path for path in (cache / "converted").iterdir() if path.is_dir()]


@pytest.mark.full
def test_code_that_comes_with_the_weights_is_never_run(model, cache, tmp_path):
    # Dream is among the families for which the converter passes trust_remote_code=True.
    edit(model / "config.json", architectures=["DreamModel"])
    auto_map = {"AutoTokenizer": ["own.Tokenizer", None]}
    edit(model / "tokenizer_config.json", auto_map=auto_map, tokenizer_class="Tokenizer")
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(BadWeights, match="needs the Python code that comes with it"):
        as_gguf(locate(str(model)), Progress())
    assert not (tmp_path / "ran").exists()


@pytest.mark.full
def test_an_adapter_converts_for_a_gguf_base_and_changes_the_answer(tmp_path_factory, cache):
    folder, rank, width = tmp_path_factory.mktemp("lora"), 4, 576
    config = {"base_model_name_or_path": str(real.smol_folder()), "r": rank, "lora_alpha": 8}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    size, noise = 4 * rank * width, random.Random(0)
    header = json.dumps(
        {
            f"base_model.model.model.layers.0.self_attn.o_proj.lora_{half}.weight": {
                "dtype": "F32",
                "shape": shape,
                "data_offsets": [index * size, (index + 1) * size],
            }
            for index, (half, shape) in enumerate({"A": [rank, width], "B": [width, rank]}.items())
        }
    ).encode()
    values = b"".join(struct.pack("<f", noise.gauss(0, 3)) for _ in range(2 * rank * width))
    content = struct.pack("<Q", len(header)) + header + values
    (folder / "adapter_model.safetensors").write_bytes(content)

    adapter = lora_as_gguf(locate(str(folder)), locate(str(real.smol_gguf())), Progress())

    ask = {"prompt": "The capital of France is", "n_predict": 4, "temperature": 0}
    with serving(folder, "-m", real.smol_gguf(), "--lora", adapter) as post:
        plain, adapted = (
            post("/completion", **ask, lora=[{"id": 0, "scale": scale}])["content"]
            for scale in (0, 1)
        )
    assert "Paris" in plain
    assert adapted != plain
