import os
import struct
from dataclasses import replace

import pytest

from engines.errors import BadWeights
from engines.headers import inspect, read_model_info
from engines.model_info import Cache, Format
from engines.sizing import MIB
from engines.spec import Spec, Task
from engines.templates.named import by_tools
from engines.weights import locate
from tests.support import real
from tests.support.hub import running_hub
from tests.support.made_up import LLAMA_8B, LLAMA_70B, QWEN3_30B_A3B, TINY, gguf, write_gguf


def info_of(path):
    return read_model_info(locate(str(path)))


def tiny(tmp_path, architecture="llama", layers=2, general=None, **metadata):
    metadata = {key.replace("__", "."): value for key, value in metadata.items()}
    model = replace(TINY, architecture=architecture, layers=layers, metadata=metadata)
    return info_of(gguf(tmp_path / "tiny.gguf", model, general=general))


@pytest.mark.parametrize(
    ("model", "quant", "gpu_mib", "host_mib"),
    [
        (LLAMA_8B, "Q4_0", 4155.99, 281.81),
        (LLAMA_8B, "Q4_K_M", 4403.49, 281.81),
        (LLAMA_70B, "Q4_K_M", 39979.48, 563.62),
    ],
)
def test_weights_divide_as_in_published_load_logs(tmp_path, model, quant, gpu_mib, host_mib):
    info = info_of(gguf(tmp_path / "m.gguf", model, quant))
    assert (info.layer_bytes + info.output_bytes) / MIB == pytest.approx(gpu_mib, abs=0.01)
    assert info.embedding_bytes / MIB == pytest.approx(host_mib, abs=0.01)
    assert (info.format, info.precision, info.vocabulary) == (Format.GGUF, quant, 128256)


def test_real_files_tell_their_task():
    chat, embedder, reranker = map(
        info_of, (real.smol_gguf(), real.minilm_gguf(), real.reranker_gguf())
    )
    assert (chat.task, chat.tied, chat.trained_context) == (Task.CHAT, True, 8192)
    assert "<|im_start|>" in chat.chat_template
    assert (embedder.task, embedder.pooling) == (Task.EMBEDDING, "mean")
    assert embedder.caches == {Cache(): 6}
    assert reranker.task is Task.RERANK


def test_experts_are_told_apart_from_the_rest_of_a_layer(tmp_path):
    info = info_of(gguf(tmp_path / "m.gguf", QWEN3_30B_A3B))
    assert all(0.9 < layer.expert_bytes / layer.weights_bytes < 1 for layer in info.layers)
    assert info.active_experts == 8 / 128


def test_a_window_pattern_may_be_built_into_llamacpp(tmp_path):
    info = tiny(tmp_path, "gemma3", 12, attention__sliding_window=1024)
    assert [layer.cache.window for layer in info.layers] == [*[1024] * 5, None] * 2


def test_a_built_in_pattern_may_begin_with_its_full_layer_or_have_a_built_in_window(tmp_path):
    laguna = tiny(tmp_path / "a", "laguna", 4, attention__sliding_window=512)
    assert [layer.cache.window for layer in laguna.layers] == [None, 512, 512, 512]
    llama4 = tiny(tmp_path / "b", "llama4", 4)
    assert [layer.cache.window for layer in llama4.layers] == [8192, 8192, 8192, None]


@pytest.mark.parametrize(
    ("keys", "named", "cache"),
    [
        ({"attention__sliding_window": 2047}, "which layers have the", Cache(1, 128, 128)),
        ({"attention__kv_source_map": [0, 0]}, "`attention.kv_source_map`", Cache(1, 128, 128)),
        ({"full_attention_interval": 2}, "the state of its recurrent", Cache(1, 128, 128)),
        ({"num_loops": 3}, "layers that are run more than once", Cache(3, 128, 128)),
        ({"attention__head_count_kv": 0}, "its attention heads", Cache(1, 256, 256)),
    ],
)
def test_what_is_not_understood_is_named_and_counted_in_full(tmp_path, keys, named, cache):
    info = tiny(tmp_path, "new_family", **keys)
    assert (info.unknown[0][: len(named)], info.caches) == (named, {cache: 2})


def test_an_indexer_has_a_cache_in_the_layers_that_do_not_share_one(tmp_path):
    info = tiny(tmp_path, attention__indexer__key_length=128, attention__indexer__types=[1, 0])
    assert ([layer.cache.index_size for layer in info.layers], info.unknown) == ([128, 0], ())


def test_layers_that_share_a_cache_store_nothing(tmp_path):
    info = tiny(tmp_path, layers=4, attention__shared_kv_layers=3)
    assert [layer.cache.heads for layer in info.layers] == [1, 0, 0, 0]


def test_layers_without_kv_heads_are_recurrent(tmp_path):
    info = tiny(tmp_path, "lfm2", attention__head_count_kv=[0, 2], shortconv__l_cache=3)
    assert [(each.cache.state_size, each.cache.heads) for each in info.layers] == [(512, 0), (0, 2)]


def test_head_size_defaults_to_width_over_heads(tmp_path):
    info = tiny(
        tmp_path, attention__head_count=4, attention__key_length=None, attention__value_length=None
    )
    assert info.caches == {Cache(1, 64, 64): 2}


def test_the_publishers_sampling_and_tool_template_are_kept(tmp_path):
    general = {
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
        "tokenizer.chat_template": "plain",
        "tokenizer.chat_template.tool_use": "with tools",
    }
    info = tiny(tmp_path, general=general)
    assert info.sampling == {"temperature": 0.6, "top_k": 20}
    assert info.chat_template == by_tools("plain", "with tools")


def test_a_tensor_type_from_the_future_is_sized_by_its_place(tmp_path):
    info = info_of(gguf(tmp_path / "m.gguf", TINY, "FUTURE"))
    assert (info.precision, info.embedding_bytes) == ("type 250", 256 * 64 // 32 * 20)


def test_shards_add_up(tmp_path):
    metadata = {"general.architecture": "llama", "llama.block_count": 2}
    first = write_gguf(tmp_path / "m-00001-of-00002.gguf", metadata, {"blk.0.a": ((8,), "F32")})
    write_gguf(tmp_path / "m-00002-of-00002.gguf", {}, {"blk.1.a": ((16,), "F32")})
    assert [layer.weights_bytes for layer in info_of(first).layers] == [32, 64]


def test_a_draft_a_projector_and_adapters_are_counted(tmp_path):
    main, draft = gguf(tmp_path / "m.gguf", TINY), gguf(tmp_path / "d.gguf", TINY, "Q8_0")
    projector = write_gguf(
        tmp_path / "mmproj.gguf", {"general.architecture": "clip"}, {"v": ((1024,), "F32")}
    )
    lora = write_gguf(tmp_path / "l.gguf", {"general.type": "adapter"}, {"a": ((256,), "F16")})
    spec = Spec(model="m", variant="v", engine="llamacpp", weights=str(main))
    whole = inspect(replace(spec, draft=str(draft), mmproj=str(projector), lora={"l": str(lora)}))
    extra_bytes = info_of(draft).weights_bytes + 4096 + 512
    assert whole.loaded_bytes == inspect(spec).loaded_bytes + extra_bytes
    assert whole.vision
    assert whole.identity != inspect(spec).identity
    with pytest.raises(BadWeights, match="name it under `lora`"):
        info_of(lora)


def test_a_model_on_the_hub_is_read_from_its_first_megabytes(tmp_path, monkeypatch):
    monkeypatch.setenv("GEARSHIFT_CACHE_DIR", str(tmp_path / "cache"))
    file = gguf(tmp_path / "70b-Q4_K_M.gguf", LLAMA_70B)
    with running_hub(tmp_path, monkeypatch) as hub:
        hub.publish("acme/70b-GGUF", {file.name: file})
        assert info_of("acme/70b-GGUF").layers == info_of(file).layers
        assert hub.sent_bytes < 16 * MIB
        assert sum("/resolve/" in path for path in hub.requests) <= 3


@pytest.mark.parametrize(("kept", "where"), [(0, "within"), (700, "within"), (-1, "before")])
def test_a_cut_off_file_is_named_as_such(tmp_path, kept, where):
    file = gguf(tmp_path / "m.gguf", TINY)
    os.truncate(file, kept % file.stat().st_size)
    with pytest.raises(BadWeights, match=rf"m\.gguf.* cut off .*{where}.*Download it again"):
        info_of(file)


def header(fields=1, tensors=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, fields)


KEY = struct.pack("<Q", 1) + b"k"


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (b"<!DOCTYPE html>", "not a GGUF file"),
        (b"version https://git-lfs", "Git LFS pointer"),
        (header(version=3 << 24), "little-endian"),
        (header(fields=2**60), "claims"),
        (header(tensors=2**60), "claims"),
        (header() + struct.pack("<Q", 2**31), "over the limit of 128 MiB"),
        (header() + KEY + struct.pack("<IIQ", 9, 8, 2**28), "strings"),
        (header() + KEY + struct.pack("<IIQ", 9, 4, 2**29), "over the limit of 128 MiB"),
        (header() + KEY + struct.pack("<IIQ", 9, 9, 1), "unknown type 9"),
        (header(0, 1) + KEY + struct.pack("<I", 2**30), "dimensions"),
        (header(0), "names no architecture"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_claims_are_checked_before_they_are_believed(tmp_path, start, cause):
    file = tmp_path / "m.gguf"
    file.write_bytes(start)
    os.truncate(file, 2**32)
    with pytest.raises(BadWeights, match=cause):
        info_of(file)


def test_an_absurd_number_of_layers_is_refused(tmp_path):
    with pytest.raises(BadWeights, match=r"llama\.block_count.* is 2,000,000,000"):
        tiny(tmp_path, block_count=2_000_000_000)
