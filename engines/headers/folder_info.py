"""`ModelInfo` from a Hugging Face folder: its safetensors headers and its JSON files."""

import re
from collections import Counter
from collections.abc import Mapping

from engines.headers.fields import (
    DEFAULT_CONTEXT,
    Damaged,
    Fields,
    gather_layers,
    mamba_state_size,
    sampling_of,
)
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

_LAYER = re.compile(r"(?!.*(?:vis(?:ion|ual)|audio))(?:\w+\.)*?(?:layers?|h|blocks)\.(\d{1,9})\.")
_VISION = re.compile(r"vis(ion|ual)|audio|connector|projector|merger|\bmlp1\b|aligner")
_EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "embeddings.weight", "embed_in.weight")
_FLOATS = {"F32": ("float32", 32), "F16": ("float16", 16), "BF16": ("bfloat16", 16)}
_POOLING = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "last"}
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")
_MTP_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
_MTP_TENSOR = re.compile(r"(^|\.)(mtp(_layers)?|eh_proj)\.")

WIDTH = ("hidden_size", "n_embd", "d_model", "dim")
HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")

# For configurations older than `layer_types`: one layer in so many sees the whole context.
_WINDOW_PERIODS = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4}
_RECURRENT = ("linear_attention", "mamba", "conv", "M")
_STATELESS = ("-", "E")  # in Nemotron-H's pattern, layers that only feed forward


def info_of(
    identity: str, documents: Mapping[str, object], tensors: Mapping[str, Tensor]
) -> ModelInfo:
    files = Fields(documents)
    outer = files.section("config.json")
    config = outer.section("text_config", "llm_config") if _nested(outer) else outer
    sizes = {name: tensor.size_bytes for name, tensor in tensors.items()}
    if not sizes:
        raise Damaged("it holds no tensors")

    count = config.layer_count("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    architecture = outer.text("model_type") or config.text("model_type")
    encoder = "bert" in architecture or architecture in ("mpnet", "new", "electra")
    task, pooling = _task(files, encoder)
    floats = Counter(t.dtype for t in tensors.values() if t.dtype in _FLOATS).most_common(1)
    float_name, float_bits = _FLOATS[floats[0][0] if floats else "F16"]
    weights_format, precision, bits = _quantisation(files, tensors)
    experts, used = config.count(*_EXPERTS), config.count("num_experts_per_tok")
    width = config.count(*WIDTH)
    dense = config.count("intermediate_size", "n_inner", "hidden_dim", "ffn_dim") or 4 * width
    return ModelInfo(
        identity=identity,
        format=weights_format,
        precision=precision or float_name,
        architecture=architecture,
        task=task,
        trained_context=_trained_context(config),
        weights_bytes=sum(sizes.values()),
        vision=outer.get("vision_config") is not None,
        vision_bytes=sum(
            size for n, size in sizes.items() if _VISION.search(n) and not _LAYER.match(n)
        ),
        chat_template=_chat_template(files),
        sampling=sampling_of(files.section("generation_config.json")),
        pooling=pooling,
        layers=gather_layers(
            sizes, [Cache()] * count if encoder else caches_of(config, count), _LAYER, ".experts."
        ),
        # Quantisers often drop the head, and leave it in the configuration.
        mtp_layers=config.count(*_MTP_LAYERS) if any(map(_MTP_TENSOR.search, sizes)) else 0,
        embedding_bytes=max(
            (size for n, size in sizes.items() if n.endswith(_EMBEDDINGS) and not _LAYER.match(n)),
            default=0,
        ),
        tied=not encoder and not any("lm_head." in n or "embed_out." in n for n in sizes),
        width=width,
        heads=config.count(*HEADS),
        feed_forward=max(dense, used * config.count("moe_intermediate_size")),
        vocabulary=config.count("vocab_size") or outer.count("vocab_size"),
        active_experts=used / experts if 0 < used < experts else 1.0,
        layer_bits=max(1, bits or float_bits),
        float_bits=float_bits,
    )


def _nested(config: Fields) -> bool:
    return isinstance(config.get("text_config", "llm_config"), dict)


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


def _quantisation(files: Fields, tensors: Mapping[str, Tensor]) -> tuple[Format, str, float | None]:
    """The format, its name for people, and its bits per weight."""
    settings = Fields(
        files.section("config.json").get("quantization_config")
        or files.get("quantize_config.json", "quant_config.json")
    )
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
    length = config.count("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
    if "roberta" in config.text("model_type") and length > 2:
        return length - 2  # its positions begin after the padding index
    return length or DEFAULT_CONTEXT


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


def caches_of(config: Fields, count: int) -> list[Cache]:
    heads = config.count(*HEADS)
    size = config.count("head_dim", "kv_channels") or config.count(*WIDTH) // max(1, heads)
    kv_heads = config.per_layer(count, "num_key_value_heads", "num_kv_heads", default=heads)
    if config.get("multi_query") is True and not config.get("new_decoder_architecture"):
        kv_heads = [1] * count
    latent = config.count("kv_lora_rank")
    window = config.count("sliding_window") or None
    state = _state_size(config)
    stored = count - config.count("num_kv_shared_layers")

    def cache(index: int, kind: object) -> Cache:
        if index >= stored or kind in _STATELESS:
            return Cache()
        if kind in _RECURRENT or not heads:
            return Cache(state_size=state)
        if latent:
            return Cache(1, latent + config.count("qk_rope_head_dim"))
        if kind == "sliding_attention":
            return Cache(kv_heads[index], size, size, window)
        full_size = config.count("global_head_dim") or size
        full_heads = config.count("num_global_key_value_heads") or kv_heads[index]
        return Cache(full_heads, full_size, config.count("v_head_dim") or full_size)

    return [cache(index, kind) for index, kind in enumerate(_layer_kinds(config, count))]


def _layer_kinds(config: Fields, count: int) -> list[object]:
    kinds: list[object] = config.items("layer_types", "layers_block_type")
    kinds = kinds or list(config.text("hybrid_override_pattern")[:count])
    if len(kinds) >= count:
        return kinds[:count]
    special, period = "linear_attention", config.count("full_attention_interval")
    if not period:
        special = "sliding_attention"
        period = int(config.number("sliding_window_pattern") or 0)
        period = period or _WINDOW_PERIODS.get(config.text("model_type"), 0)
    # A window with no pattern is counted in full, since not every engine saves memory by it.
    return [special if period and (index + 1) % period else "attention" for index in range(count)]


def _state_size(config: Fields) -> int:
    if value_heads := config.count("linear_num_value_heads"):
        return mamba_state_size(
            kernel=config.count("linear_conv_kernel_dim"),
            inner=value_heads * config.count("linear_value_head_dim"),
            groups=config.count("linear_num_key_heads"),
            state=config.count("linear_key_head_dim"),
        )
    return mamba_state_size(
        kernel=config.count("mamba_d_conv", "conv_kernel", "conv_L_cache"),
        inner=config.count(*WIDTH) * (config.count("mamba_expand", "expand") or 1),
        groups=config.count("mamba_n_groups", "n_groups"),
        state=config.count("mamba_d_state", "ssm_state_size", "state_size"),
    )
