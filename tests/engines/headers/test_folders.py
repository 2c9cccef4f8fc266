import json
import os
from dataclasses import replace

import pytest

from engines.errors import BadWeights
from engines.headers import converted, inspect, read_model_info
from engines.model_info import Cache, Format, Recurrence
from engines.sizing import GIB, MIB
from engines.spec import Spec, Task
from engines.templates.named import by_tools
from engines.weights import locate
from tests.support import real
from tests.support.hub import running_hub
from tests.support.made_up import LLAMA_8B, LLAMA_70B, TINY, folder, write_safetensors


def info_of(path):
    return read_model_info(locate(str(path)))


def tiny(tmp_path, layers=2, **config):
    return info_of(folder(tmp_path, replace(TINY, layers=layers), config=config))


@pytest.mark.parametrize(
    ("form", "expected", "precision", "gib"),
    [
        ("bf16", Format.SAFETENSORS, "bfloat16", 14.96),
        ("fp8", Format.FP8, "FP8", 8.46),
        ("awq", Format.AWQ, "AWQ 4-bit", 5.33),
        ("gptq", Format.GPTQ, "GPTQ 4-bit", 5.33),
        ("exl2", Format.EXL2, "4.0 bpw", 5.21),
        ("exl3", Format.EXL3, "4.0 bpw", 5.21),
    ],
)
def test_each_format_is_recognised_and_weighed(tmp_path, form, expected, precision, gib):
    info = info_of(folder(tmp_path, LLAMA_8B, form, shards=3))
    assert (info.format, info.precision) == (expected, precision)
    assert info.weights_bytes / GIB == pytest.approx(gib, abs=0.01)
    assert info.embedding_bytes == info.output_bytes == 2 * 4096 * 128256
    assert info.caches == {Cache(8, 128, 128): 32}


@pytest.mark.parametrize("form", ["exl2", "exl3", "gptq"])
def test_early_folders_are_recognised_by_their_tensors(tmp_path, form):
    assert info_of(folder(tmp_path, TINY, form, {"quantization_config": None})).format == form


@pytest.mark.parametrize(
    ("source", "gguf", "task"),
    [
        (real.SMOL, real.smol_gguf, Task.CHAT),
        (real.MINILM, real.minilm_gguf, Task.EMBEDDING),
        (real.RERANKER, real.reranker_gguf, Task.RERANK),
    ],
)
def test_what_conversion_makes_is_foreseen(source, gguf, task):
    foreseen, made = converted(info_of(source)), info_of(gguf())
    assert foreseen.weights_bytes == pytest.approx(made.weights_bytes, rel=0.03)
    assert foreseen.task is made.task is task
    for name in ("caches", "tied", "precision", "pooling", "vocabulary", "trained_context"):
        assert getattr(foreseen, name) == getattr(made, name)


def test_what_cannot_be_converted_says_so(tmp_path):
    with pytest.raises(BadWeights, match="cannot read or convert EXL2"):
        converted(info_of(folder(tmp_path, TINY, "exl2")))


def test_layer_types_give_windows_and_recurrence(tmp_path):
    info = tiny(
        tmp_path,
        layers=3,
        layer_types=["sliding_attention", "linear_attention", "full_attention"],
        sliding_window=512,
        linear_conv_kernel_dim=4,
        linear_num_key_heads=16,
        linear_key_head_dim=128,
        linear_num_value_heads=48,
        linear_value_head_dim=128,
    )
    conv = 3 * (6144 + 2 * 16 * 128)
    state = Cache(state_size=conv + 128 * 6144, conv_size=conv, recurrence=Recurrence.DELTA_NET)
    expected = [Cache(1, 128, 128, 512), state, Cache(1, 128, 128)]
    assert [layer.cache for layer in info.layers] == expected


def test_mla_stores_one_latent_vector(tmp_path):
    info = tiny(tmp_path, model_type="deepseek_v3", kv_lora_rank=512, qk_rope_head_dim=64)
    assert info.caches == {Cache(1, 576): 2}


def test_a_multimodal_model_is_sized_by_its_text_part(tmp_path):
    text = {"num_hidden_layers": 2, "hidden_size": 256, "num_attention_heads": 4}
    info = tiny(tmp_path, text_config=text, vision_config={})
    assert (info.vision, info.caches) == (True, {Cache(4, 64, 64): 2})


def test_a_decoder_with_a_pooling_module_makes_embeddings(tmp_path):
    (folder(tmp_path, TINY) / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text('{"pooling_mode_lasttoken": true}')
    info = info_of(tmp_path)
    assert (info.task, info.pooling) == (Task.EMBEDDING, "last")


def test_files_saved_on_windows_are_read(tmp_path):
    folder(tmp_path, TINY)
    (tmp_path / "generation_config.json").write_bytes(b'\xef\xbb\xbf{\r\n"top_p": 0.9}')
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfa\r\nb")
    info = info_of(tmp_path)
    assert (info.sampling, info.chat_template) == ({"top_p": 0.9}, "a\nb")


def test_several_templates_become_one_that_picks_by_the_tools(tmp_path):
    templates = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    file = folder(tmp_path, TINY) / "tokenizer_config.json"
    file.write_text(json.dumps({"chat_template": templates}))
    assert info_of(tmp_path).chat_template == by_tools("a", "b")


def test_an_adapter_gives_its_size_and_rank(tmp_path):
    write_safetensors(tmp_path / "lora/adapter_model.safetensors", {"a": ("F16", 4096)})
    (tmp_path / "lora/adapter_config.json").write_text('{"r": 32}')
    base, lora = str(folder(tmp_path / "base", TINY)), str(tmp_path / "lora")
    info = inspect(Spec(model="m", variant="v", engine="vllm", weights=base, lora={"x": lora}))
    assert (info.lora_bytes, info.lora_rank) == (4096, 32)


def test_a_model_on_the_hub_is_read_without_its_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("GEARSHIFT_CACHE_DIR", str(tmp_path / "cache"))
    files = folder(tmp_path / "70b", LLAMA_70B, shards=4)
    with running_hub(tmp_path, monkeypatch) as hub:
        hub.publish("acme/70b", {file.name: file for file in files.iterdir()})
        assert info_of("acme/70b").layers == info_of(files).layers
        assert hub.sent_bytes < 4 * 3 * MIB


def test_a_cut_off_shard_is_named(tmp_path):
    shard = folder(tmp_path, TINY, shards=2) / "model-00002-of-00002.safetensors"
    os.truncate(shard, shard.stat().st_size - 1)
    with pytest.raises(BadWeights, match=r"model-00002-of-00002\.safetensors in .* cut off"):
        info_of(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model.safetensors", b"", "cut off"),
        ("model.safetensors", b"\xff" * 64, "not a safetensors file"),
        ("model.safetensors", b"version https://git-lfs", "Git LFS pointer"),
        ("model.safetensors", b"\x02" + bytes(7) + b"[]", "not a list of tensors"),
        ("config.json", b"{", "not valid JSON"),
        ("config.json", b"[" * 100_000, "not valid JSON"),
        ("config.json", b"{}", "number of layers .* is missing"),
        ("config.json", b'{"num_hidden_layers": "many"}', "not a count"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_explained(tmp_path, name, content, cause):
    (folder(tmp_path, TINY) / name).write_bytes(content)
    with pytest.raises(BadWeights, match=cause):
        info_of(tmp_path)
