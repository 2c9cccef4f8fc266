from collections import Counter

import pytest

from engines.headers.folder_info import info_of
from engines.headers.safetensors import Tensor
from engines.model_info import Cache
from tests.support import configs

BASE = {
    "model_type": "new_family",
    "num_hidden_layers": 4,
    "hidden_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
}
MAMBA = {"mamba_d_state": 16, "mamba_d_conv": 4, "mamba_expand": 2}
FULL = Cache(2, 64, 64)


def read(config, shapes=None):
    tensors = {name: Tensor("BF16", 2, 0, shape) for name, shape in (shapes or {"x": ()}).items()}
    return info_of("", {"config.json": config}, tensors)


def kinds(info):
    """A letter for each layer: full, windowed, recurrent, both, or a dash for none."""

    def letter(cache):
        attention = "W" if cache.window else "F" if cache.heads else ""
        return {"": "-", "FR": "B"}.get(key := attention + "R" * bool(cache.state_size), key)

    return "".join(letter(layer.cache) for layer in info.layers)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"sliding_window": 128, "sliding_window_pattern": 2}, "WFWF"),
        ({"sliding_window": 128, "sliding_window_pattern": "LLG"}, "WWFW"),
        ({"sliding_window": 128, "hybrid_layer_pattern": [0, 1, 1, 0]}, "FWWF"),
        ({"sliding_window": 128, "use_sliding_window": False, "max_window_layers": 2}, "FFFF"),
        ({"attention_chunk_size": 128, "no_rope_layers": [1, 1, 1, 0]}, "WWWF"),
        ({"layers_block_type": ["mamba", "moe", "attention", "mlp"], **MAMBA}, "R-F-"),
        ({"hybrid_override_pattern": "ME*-", **MAMBA}, "R-F-"),
        ({"attn_layer_period": 4, "attn_layer_offset": 1, **MAMBA}, "RFRR"),
        ({"attn_layer_indices": [2], **MAMBA}, "RRFR"),
        ({"layer_types": ["hybrid"] * 4, **MAMBA}, "BBBB"),
        ({"num_attention_heads": None, "num_heads": 8, **MAMBA}, "RRRR"),
        ({"linear_attn_config": {"full_attn_layers": [4], "num_heads": 2, "head_dim": 8}}, "RRRF"),
        ({"block_configs": [{"attention": {"no_op": n == 1}} for n in range(4)]}, "F-FF"),
        ({"num_kv_shared_layers": 1}, "FFF-"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else value,
)
def test_each_way_of_naming_the_layers_is_read(keys, expected):
    info = read(BASE | keys)
    assert (kinds(info), info.unknown) == (expected, ())


def test_heads_may_differ_by_type_and_by_layer():
    types = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 128}
    sizes = {"swa_num_key_value_heads": 4, "global_head_dim": 128, "num_global_key_value_heads": 1}
    info = read(BASE | types | sizes | {"per_layer_config": {"03": {"head_dim": 256}}})
    assert info.caches == {Cache(4, 64, 64, 128): 2, Cache(1, 128, 128): 1, Cache(1, 256, 256): 1}


def test_compressed_layers_keep_a_window_and_a_share_of_the_rest():
    window = Cache(1, 512, 0, 128)
    assert read(configs.DEEPSEEK_V4).caches == {
        window: 2,
        window._replace(compression=4, index_size=128): 3,
        window._replace(compression=128): 3,
    }


def test_gemma_3_has_its_classs_defaults():
    info = read(configs.GEMMA_3_4B)
    assert (info.trained_context, info.unknown) == (131072, ())
    assert info.caches == {Cache(4, 256, 256, 1024): 29, Cache(4, 256, 256): 5}


def test_the_number_of_layers_may_be_left_to_their_list():
    config = BASE | MAMBA | {"num_hidden_layers": None, "layers_block_type": ["mamba", "attention"]}
    assert kinds(read(config)) == "RF"


@pytest.mark.parametrize(
    ("part", "shape"),
    [("weight", (1024, 512)), ("scales", (4, 1024)), ("q_weight", (64, 1024)), ("svh", (1024,))],
    ids=["plain", "gptq", "exl2", "exl3"],
)
def test_tensors_say_what_the_configuration_leaves_out_or_understates(part, shape):
    shapes = {f"model.layers.{n}.self_attn.{p}_proj.{part}": shape for n in (0, 1) for p in "kv"}
    shapes[f"mtp.layers.0.self_attn.k_proj.{part}"] = shape
    shapes["model.embed_tokens.weight"] = (1000, 512)
    silent = read({"model_type": "llava", "text_config": {"model_type": "llama"}}, shapes)
    assert (silent.width, silent.vocabulary) == (512, 1000)
    assert silent.caches == {Cache(1, 1024, 1024): 2}
    assert silent.unknown == ("the length that it was trained on",)
    understated = read(BASE | {"head_dim": 64}, shapes)
    assert understated.caches == Counter({Cache(16, 64, 64): 2, FULL: 2})


@pytest.mark.parametrize(
    ("keys", "named", "cache"),
    [
        ({"layer_types": ["novel"] * 4}, "layers of the type `novel`", FULL),
        ({"layer_types": ["linear_attention"] * 4}, "layers of the type `linear_attention`", FULL),
        ({"hybrid_override_pattern": "QQQQ"}, "layers of the type `Q`", FULL),
        ({"layer_types": [{"a": 1}] * 4}, "layers of the type `{'a': 1}`", FULL),
        ({"layer_types": ["sliding_attention"]}, "`layer_types`", FULL),
        ({"kv_sharing_map": [0, 0, 2, 2]}, "`kv_sharing_map`", FULL),
        ({"sliding_window": 128}, "which layers have the `sliding_window`", FULL),
        ({"total_ut_steps": 4}, "layers that are run more than once", Cache(8, 64, 64)),
        ({"num_attention_heads": None, "num_key_value_heads": None}, "its attention heads", None),
        (
            {"kv_lora_rank": 8, "qk_nope_head_dim": 64},
            "whether the engine stores",
            Cache(8, 64, 64),
        ),
    ],
)
def test_what_is_not_understood_is_named_and_counted_in_full(keys, named, cache):
    info = read(BASE | keys)
    assert info.unknown[0].startswith(named)
    assert info.caches == {cache or Cache(1, 512, 512): 4}


@pytest.mark.parametrize(
    "outer",
    [
        {"language_config": BASE, "vision_config": {}},
        {"thinker_config": {"text_config": BASE, "vision_config": {}}},
    ],
    ids=["deepseek-vl", "omni"],
)
def test_the_language_model_is_found_inside_a_larger_one(outer):
    info = read({"model_type": "larger", **outer})
    assert (info.trained_context, info.caches, info.unknown) == (32768, {FULL: 4}, ())
    assert info.vision


def test_settings_under_an_unknown_key_are_not_taken_for_a_short_context():
    shapes = {f"model.layers.0.self_attn.{part}_proj.weight": (128, 512) for part in "kv"}
    info = read({"model_type": "larger", "novel_config": BASE}, shapes)
    assert (info.trained_context, info.caches) == (8192, {Cache(1, 128, 128): 1})
    assert "the length that it was trained on" in info.unknown


def test_a_decoder_that_is_named_after_an_encoder_has_a_cache():
    names = {"model_type": "modernbert-decoder", "architectures": ["ModernBertDecoderForCausalLM"]}
    info = read(BASE | names)
    assert (info.task, info.caches) == ("chat", {FULL: 4})


def test_hybrid_layers_whose_state_is_not_described_are_named():
    assert read(BASE | {"layer_types": ["hybrid"] * 4}).unknown == ("layers of the type `hybrid`",)


@pytest.mark.parametrize(("family", "kv_heads"), [("llama", 32), ("mistral", 8)])
def test_llavas_language_model_has_its_classs_defaults(family, kv_heads):
    text = {"model_type": family, "max_position_embeddings": 4096}
    info = read({"model_type": "llava", "text_config": text})
    assert (info.heads, info.caches) == (32, {Cache(kv_heads, 128, 128): 32})


def test_with_no_pattern_each_layer_has_the_larger_kind_of_heads():
    info = read(BASE | {"sliding_window": 128, "num_global_key_value_heads": 1})
    assert info.caches == {FULL: 4} and info.unknown
