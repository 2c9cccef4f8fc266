"""`ModelInfo` from GGUF headers, as llama.cpp understands them."""

import re
from collections import Counter
from collections.abc import Sequence

from engines.headers.fields import (
    DEFAULT_CONTEXT,
    Damaged,
    Fields,
    gather_layers,
    mamba_state_size,
    sampling_of,
)
from engines.headers.gguf import GgufTensor, Header, Skipped
from engines.model_info import Cache, Format, ModelInfo
from engines.spec import Task
from engines.templates.named import by_tools

_LAYER = re.compile(r"blk\.(\d{1,9})\.")
_POOLING = {1: "mean", 2: "cls", 3: "last", 4: "rank"}
# `general.file_type`, which is llama.cpp's `llama_ftype`.
_FILE_TYPES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 7: "Q8_0", 8: "Q5_0", 9: "Q5_1", 10: "Q2_K",
    11: "Q3_K_S", 12: "Q3_K_M", 13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S",
    17: "Q5_K_M", 18: "Q6_K", 19: "IQ2_XXS", 20: "IQ2_XS", 21: "Q2_K_S", 22: "IQ3_XS",
    23: "IQ3_XXS", 24: "IQ1_S", 25: "IQ4_NL", 26: "IQ3_S", 27: "IQ3_M", 28: "IQ2_S", 29: "IQ2_M",
    30: "IQ4_XS", 31: "IQ1_M", 32: "BF16", 36: "TQ1_0", 37: "TQ2_0", 38: "MXFP4",
}  # fmt: skip
# Where llama.cpp has the pattern built in: one layer in so many sees the whole context. With no
# pattern from here or from the file, it ignores a window.
_WINDOW_PERIODS = {
    "gemma2": 2, "gemma3": 6, "gemma3n": 5, "gpt-oss": 2, "cohere2": 4, "exaone4": 4, "olmo2": 4,
}  # fmt: skip
_ATTENTION_BESIDE_STATE = {"falcon-h1"}


def info_of(identity: str, shards: Sequence[Header]) -> ModelInfo:
    general = Fields(shards[0].metadata)
    architecture = general.text("general.architecture")
    kind = general.text("general.type")
    if kind in ("adapter", "mmproj") or architecture == "clip":
        key = "lora" if kind == "adapter" else "mmproj"
        raise Damaged(f"it is not a model by itself; name it under `{key}`, beside its model")
    if not architecture:
        raise Damaged("it names no architecture")
    model = Fields(shards[0].metadata, f"{architecture}.")
    tensors = [tensor for shard in shards for tensor in shard.tensors]
    sizes = {tensor.name: tensor.size_bytes for tensor in tensors}
    if not sizes:
        raise Damaged("it holds no tensors")

    count = model.layer_count("block_count")
    encoder = model.get("attention.causal") is False or "bert" in architecture
    pooling = _POOLING.get(model.count("pooling_type"))
    if pooling == "rank" or "cls.weight" in sizes or "cls.output.weight" in sizes:
        task, pooling = Task.RERANK, "rank"
    else:
        task = Task.EMBEDDING if pooling or encoder else Task.CHAT
    caches = [Cache()] * count if encoder else _caches(model, architecture, count)
    experts, used = model.count("expert_count"), model.count("expert_used_count")
    tokens = general.get("tokenizer.ggml.tokens")
    return ModelInfo(
        identity=identity,
        format=Format.GGUF,
        precision=_precision(general, tensors),
        architecture=architecture,
        task=task,
        trained_context=model.count("context_length") or DEFAULT_CONTEXT,
        weights_bytes=sum(sizes.values()),
        chat_template=by_tools(
            general.text("tokenizer.chat_template"),
            general.text("tokenizer.chat_template.tool_use"),
        ),
        sampling=sampling_of(Fields(shards[0].metadata, "general.sampling.")),
        pooling=pooling,
        layers=gather_layers(sizes, caches, _LAYER, "_exps."),
        mtp_layers=model.count("nextn_predict_layers") if any(".nextn." in n for n in sizes) else 0,
        embedding_bytes=sizes.get("token_embd.weight", 0),
        tied=not encoder and "output.weight" not in sizes,
        width=model.count("embedding_length"),
        heads=model.count("attention.head_count"),
        feed_forward=max(
            model.count("feed_forward_length"), used * model.count("expert_feed_forward_length")
        ),
        vocabulary=tokens.length if isinstance(tokens, Skipped) else model.count("vocab_size"),
        active_experts=used / experts if 0 < used < experts else 1.0,
    )


def _precision(general: Fields, tensors: Sequence[GgufTensor]) -> str:
    file_type = general.get("general.file_type")
    if isinstance(file_type, int) and file_type in _FILE_TYPES:
        return _FILE_TYPES[file_type]
    by_type: Counter[str] = Counter()
    for tensor in tensors:
        by_type[tensor.type] += tensor.size_bytes
    return by_type.most_common(1)[0][0]


def _caches(model: Fields, architecture: str, count: int) -> list[Cache]:
    heads = model.count("attention.head_count")
    usual_size = model.count("embedding_length") // heads if heads else 0
    key = model.count("attention.key_length") or usual_size
    value = model.count("attention.value_length") or usual_size
    window_key = model.count("attention.key_length_swa") or key
    window_value = model.count("attention.value_length_swa") or value
    kv_heads = model.per_layer(count, "attention.head_count_kv", "attention.head_count")
    if model.count("attention.key_length_mla"):
        kv_heads, value = [min(1, layer_heads) for layer_heads in kv_heads], 0

    window = model.count("attention.sliding_window")
    period = _WINDOW_PERIODS.get(architecture, 0)
    windowed = _pattern(model, count, "attention.sliding_window_pattern", period)
    recurrent = _pattern(
        model, count, "attention.recurrent_layers", model.count("full_attention_interval")
    )
    state = _state_size(model)
    # Layers that borrow another's cache, and those only for multi-token prediction, come last.
    stored = count - model.count("attention.shared_kv_layers") - model.count("nextn_predict_layers")
    widths = model.per_layer(count, "feed_forward_length")

    def cache(index: int) -> Cache:
        if index >= stored:
            return Cache()
        if recurrent[index] or not kv_heads[index]:
            # Nemotron-H gives a layer one job: attention, recurrence or feeding forward.
            only_feeds_forward = architecture.startswith("nemotron_h") and widths[index]
            return Cache(state_size=0 if only_feeds_forward else state)
        if window and windowed[index]:
            return Cache(kv_heads[index], window_key, window_value, window)
        beside = state if architecture in _ATTENTION_BESIDE_STATE else 0
        return Cache(kv_heads[index], key, value, state_size=beside)

    return [cache(index) for index in range(count)]


def _pattern(model: Fields, count: int, name: str, period: int) -> list[bool]:
    """Which layers are special: given one by one, or as all but the last of each period."""
    if model.items(name):
        return [bool(flag) for flag in model.per_layer(count, name)]
    period = model.count(name) or period
    return [bool(period) and index % period < period - 1 for index in range(count)]


def _state_size(model: Fields) -> int:
    width = model.count("embedding_length")
    if head_size := model.count("wkv.head_size"):
        return width * (head_size + (model.count("token_shift_count") or 2))
    if length := model.count("shortconv.l_cache"):
        return width * (length - 1)
    return mamba_state_size(
        kernel=model.count("ssm.conv_kernel"),
        inner=model.count("ssm.inner_size"),
        groups=model.count("ssm.group_count"),
        state=model.count("ssm.state_size"),
    )
