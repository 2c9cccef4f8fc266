"""`ModelInfo` from a Hugging Face folder: its safetensors headers and its JSON files."""

import re
from collections import Counter
from collections.abc import Mapping

from engines.headers.fields import (
    DEFAULT_CONTEXT,
    Damaged,
    Fields,
    gather_layers,
    sampling_of,
)
from engines.headers.folder_cache import HEADS, LAYER, WIDTH, caches_of
from engines.headers.safetensors import Tensor
from engines.model_info import Cache, Format, ModelInfo
from engines.spec import Task
from engines.templates.named import by_tools

DOCUMENTS = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "quantize_config.json",
    "quant_config.json",
    "modules.json",
    "1_Pooling/config.json",
)
"""The files that `info_of` reads, if they exist."""

_VISION = re.compile(r"vis(ion|ual)|audio|connector|projector|merger|\bmlp1\b|aligner")
_EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "embeddings.weight", "embed_in.weight")
_FLOATS = {"F32": ("float32", 32), "F16": ("float16", 16), "BF16": ("bfloat16", 16)}
_POOLING = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "last"}
EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")
_USED_EXPERTS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts")
_EXPERT_WIDTH = ("moe_intermediate_size", "expert_ffn_hidden_size")
_MTP_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
_MTP_TENSOR = re.compile(r"(^|\.)(mtp(_layers)?|eh_proj)\.")
_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_LENGTHS = (
    "max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length",
    "model_max_length",
)  # fmt: skip

_LLAMA = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32}
# What these families' classes in transformers assume, and their publishers therefore leave out.
# Tensors cannot tell a trained length or a window. For other families, the cache is then a bound.
_CLASS_DEFAULTS: Mapping[str, Mapping[str, object]] = {
    "llama": _LLAMA | {"intermediate_size": 11_008},
    "mistral": _LLAMA | {"intermediate_size": 14_336, "num_key_value_heads": 8},
    "gemma2": {"sliding_window_pattern": 2, "sliding_window": 4096},
    "gemma3_text": {
        "sliding_window_pattern": 6, "sliding_window": 4096, "max_position_embeddings": 131_072,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
        "vocab_size": 262_208, "tie_word_embeddings": True,
    },
    "cohere2": {"sliding_window_pattern": 4},
    "nemotron_h": {"mamba_ssm_cache_dtype": "float32"},
    "llama4_text": {"sliding_window_pattern": 4},
}  # fmt: skip
# Assumed of a text model inside a larger one, whose class has a length that its file leaves out.
_UNSTATED_CONTEXT = 8192
_TEXT_CONFIGS = ("text_config", "llm_config", "language_config")


def info_of(
    identity: str, documents: Mapping[str, object], tensors: Mapping[str, Tensor]
) -> ModelInfo:
    files = Fields(documents)
    outer = files.section("config.json")
    config = text_config(outer, tensors)
    sizes = {name: tensor.size_bytes for name, tensor in tensors.items()}
    if not sizes:
        raise Damaged("it holds no tensors")

    count = config.layer_count(*_LAYERS)
    architecture = outer.text("model_type") or config.text("model_type")
    generates = any(str(name).endswith("ForCausalLM") for name in outer.items("architectures"))
    encoder = not generates and (
        "bert" in architecture or architecture in ("mpnet", "new", "electra")
    )
    task, pooling = _task(files, encoder)
    floats = Counter(t.dtype for t in tensors.values() if t.dtype in _FLOATS).most_common(1)
    float_name, float_bits = _FLOATS[floats[0][0] if floats else "F16"]
    weights_format, precision, bits = _quantisation(files, tensors)
    layer_bits = max(1, bits or float_bits)
    experts, used = config.count(*EXPERTS), config.count(*_USED_EXPERTS)
    width = config.count(*WIDTH)
    dense = config.count("intermediate_size", "n_inner", "hidden_dim", "ffn_dim") or 4 * width
    context = _trained_context(config)
    caches, unknown = [Cache()] * count, tuple[str, ...]()
    if not encoder:
        caches, unknown = caches_of(config, count, tensors, context or _UNSTATED_CONTEXT)
        # With no number of layers at the top, the settings are under some key that is not known.
        if not context and (_nested(outer) or outer.get(*_LAYERS) is None):
            context, unknown = _UNSTATED_CONTEXT, (*unknown, "the length that it was trained on")
    return ModelInfo(
        identity=identity,
        format=weights_format,
        precision=precision or float_name,
        architecture=architecture,
        task=task,
        trained_context=context or DEFAULT_CONTEXT,
        weights_bytes=sum(sizes.values()),
        parameters=sum(
            int(size * 8 / (layer_bits if LAYER.match(name) else float_bits))
            for name, size in sizes.items()
        ),
        vision=_thinker(outer).get("vision_config") is not None,
        vision_bytes=sum(
            size for n, size in sizes.items() if _VISION.search(n) and not LAYER.match(n)
        ),
        chat_template=_chat_template(files),
        sampling=sampling_of(files.section("generation_config.json")),
        pooling=pooling,
        layers=gather_layers(sizes, caches, LAYER, ".experts."),
        unknown=unknown,
        fp8_cache=_settings(files).section("kv_cache_scheme").number("num_bits") == 8,
        float32_state=config.text("mamba_ssm_cache_dtype", "mamba_ssm_dtype") == "float32",
        # Quantisers often drop the head, and leave it in the configuration.
        mtp_layers=config.count(*_MTP_LAYERS) if any(map(_MTP_TENSOR.search, sizes)) else 0,
        embedding_bytes=max(
            (size for n, size in sizes.items() if n.endswith(_EMBEDDINGS) and not LAYER.match(n)),
            default=0,
        ),
        tied=not encoder and not any("lm_head." in n or "embed_out." in n for n in sizes),
        width=width,
        heads=config.count(*HEADS),
        feed_forward=max(dense, used * config.count(*_EXPERT_WIDTH)),
        vocabulary=config.count("vocab_size") or outer.count("vocab_size"),
        expert_width=(config.count(*_EXPERT_WIDTH) or dense) if experts else 0,
        active_experts=used / experts if 0 < used < experts else 1.0,
        layer_bits=layer_bits,
        float_bits=float_bits,
    )


def text_config(outer: Fields, tensors: Mapping[str, Tensor]) -> Fields:
    """The language model's settings, with what its file leaves out filled in."""
    stated = (_thinker(outer).section(*_TEXT_CONFIGS) if _nested(outer) else outer).values
    config = Fields(stated)
    implied = dict(_CLASS_DEFAULTS.get(config.text("model_type"), {}))
    if stated and config.get(*_LAYERS) is None:
        listed = config.items("layers_block_type", "layer_types")
        numbers = [int(match[1]) for name in tensors if (match := LAYER.match(name))]
        if count := len(listed) or max(numbers, default=-1) + 1:
            implied[_LAYERS[0]] = count
    for name, tensor in tensors.items():
        if name.endswith("embed_tokens.weight") and len(tensor.shape) == 2:
            implied["vocab_size"] = tensor.shape[0]
            implied |= {} if config.get(*WIDTH) else {WIDTH[0]: tensor.shape[1]}
    return Fields(implied | {key: value for key, value in stated.items() if value is not None})


def _nested(config: Fields) -> bool:
    return isinstance(_thinker(config).get(*_TEXT_CONFIGS), dict)


def _thinker(config: Fields) -> Fields:
    """Of a model that also speaks, such as Qwen's Omni, the part that reads and writes text."""
    return config.section("thinker_config") if config.get("thinker_config") else config


def _task(files: Fields, encoder: bool) -> tuple[Task, str | None]:
    classes = [str(name) for name in files.section("config.json").items("architectures")]
    if any(name.endswith("ForSequenceClassification") for name in classes):
        return Task.RERANK, "rank"
    modes = files.section("1_Pooling/config.json")
    pooling = next((v for k, v in _POOLING.items() if modes.get(f"pooling_mode_{k}")), None)
    mode = modes.text("pooling_mode")
    pooling = pooling or _POOLING.get(mode) or (mode if mode in _POOLING.values() else None)
    pooled = any("Pooling" in Fields(step).text("type") for step in files.items("modules.json"))
    # A class such as MistralModel has no head with which to predict a token.
    headless = any(
        name.endswith("Model") and not name.endswith(("LMHeadModel", "ChatModel", "GLMModel"))
        for name in classes
    )
    return (Task.EMBEDDING if encoder or pooling or pooled or headless else Task.CHAT), pooling


def _settings(files: Fields) -> Fields:
    """The quantiser's."""
    config = files.section("config.json")
    return Fields(
        config.get("quantization_config")
        or config.section("text_config").get("quantization_config")
        or files.get("quantize_config.json", "quant_config.json")
    )


def _quantisation(files: Fields, tensors: Mapping[str, Tensor]) -> tuple[Format, str, float | None]:
    """The format, its name for people, and its bits per weight."""
    settings = _settings(files)
    method = settings.text("quant_method").lower()
    scheme = settings.section("config_groups").section("group_0").section("weights")
    bits = settings.number("bits", "w_bit") or scheme.number("num_bits")
    # Early EXL2 and GPTQ folders have no method in their configuration, so the tensors decide.
    endings = {name.rpartition(".")[2] for name in tensors}
    for kind, mark in ((Format.EXL2, "q_invperm"), (Format.EXL3, "trellis")):
        if method == kind or mark in endings:
            return kind, f"{bits:.2f}".removesuffix("0") + " bpw" if bits else kind.upper(), bits
    if method in ("awq", "gptq") or (not method and "qweight" in endings):
        kind = Format.AWQ if method == "awq" or settings.get("w_bit") else Format.GPTQ
        return kind, f"{kind.upper()} {bits or 4:g}-bit", bits or 4
    if method == "fp8" or (bits != 4 and any(t.dtype.startswith("F8") for t in tensors.values())):
        return Format.FP8, "FP8", 8
    if method:
        bits = bits or (8 if settings.get("load_in_8bit") else 4)
        return Format.SAFETENSORS, f"{method} {bits:g}-bit", bits
    return Format.SAFETENSORS, "", None


def _trained_context(config: Fields) -> int:
    length = config.count(*_LENGTHS)
    if "roberta" in config.text("model_type") and length > 2:
        return length - 2  # its positions begin after the padding index
    return length


def _chat_template(files: Fields) -> str | None:
    template = files.text("chat_template.jinja") or (
        files.section("tokenizer_config.json").get("chat_template")
        or files.section("chat_template.json").get("chat_template")
    )
    if isinstance(template, list):
        named = Fields({Fields(t).text("name"): Fields(t).text("template") for t in template})
        return by_tools(named.text("default"), named.text("tool_use"))
    default = template if isinstance(template, str) else ""
    return by_tools(default, files.text("additional_chat_templates/tool_use.jinja"))
