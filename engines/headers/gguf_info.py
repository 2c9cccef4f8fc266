"""`ModelInfo` from GGUF headers, as llama.cpp understands them."""

import math
import re
from collections import Counter
from collections.abc import Sequence

from engines.headers.fields import (
    DEFAULT_CONTEXT,
    Damaged,
    Fields,
    bounded,
    gather_layers,
    mamba_cache,
    sampling_of,
    unknown_keys,
)
from engines.headers.gguf import GgufTensor, Header, Skipped
from engines.model_info import Cache, Format, ModelInfo, Recurrence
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
# Where llama.cpp has the pattern built in: one layer in so many sees the whole context. It is the
# last of them, or the first if the period is negative here.
_WINDOW_PERIODS = {
    "afmoe": 4, "cohere2": 4, "cohere2moe": -4, "exaone-moe": 4, "exaone4": 4, "gemma2": 2,
    "gemma3": 6, "gemma3n": 5, "gpt-oss": 2, "laguna": -4, "llama4": 4, "mellum": 4,
    "muse-glimmer": 4, "olmo2": 4, "plamo3": 8, "smallthinker": -4,
}  # fmt: skip
_LLAMA4_CHUNK = 8192  # built in too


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
    caches, unknown = ([Cache()] * count, ()) if encoder else _caches(model, architecture, count)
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
        parameters=sum(math.prod(tensor.shape) for tensor in tensors),
        chat_template=by_tools(
            general.text("tokenizer.chat_template"),
            general.text("tokenizer.chat_template.tool_use"),
        ),
        infill=isinstance(tokens, Skipped) and tokens.infill,
        sampling=sampling_of(Fields(shards[0].metadata, "general.sampling.")),
        pooling=pooling,
        layers=gather_layers(sizes, caches, _LAYER, "_exps."),
        unknown=unknown,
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


def _caches(model: Fields, architecture: str, count: int) -> tuple[list[Cache], tuple[str, ...]]:
    heads = model.count("attention.head_count")
    usual_size = model.count("embedding_length") // heads if heads else 0
    key = model.count("attention.key_length") or usual_size
    value = model.count("attention.value_length") or usual_size
    window_key = model.count("attention.key_length_swa") or key
    window_value = model.count("attention.value_length_swa") or value
    kv_heads = model.per_layer(count, "attention.head_count_kv", "attention.head_count")
    ratios = model.per_layer(count, "attention.compress_ratios")
    if model.count("attention.key_length_mla") or any(ratios):
        kv_heads, value, window_value = [min(1, each) for each in kv_heads], 0, 0
    index_size = model.count("attention.indexer.key_length")
    indexed = model.per_layer(count, "attention.indexer.types", default=1)

    window = model.count("attention.sliding_window")
    if architecture == "llama4" and model.get("attention.sliding_window") != 0:
        window = _LLAMA4_CHUNK
    period = _WINDOW_PERIODS.get(architecture, 0)
    windowed = _pattern(model, count, "attention.sliding_window_pattern", period)
    interval = model.count("full_attention_interval")
    marked = _pattern(model, count, "attention.recurrent_layers", interval)
    recurrent = [flag or not each for flag, each in zip(marked, kv_heads, strict=True)]
    state = _state(model, Recurrence.DELTA_NET if interval or any(marked) else Recurrence.MAMBA)
    # Layers that borrow another's cache, and those only for multi-token prediction, come last.
    stored = count - model.count("attention.shared_kv_layers") - model.count("nextn_predict_layers")
    # Where recurrent layers have no feed-forward part, one that has does nothing else.
    widths = model.per_layer(count, "feed_forward_length")
    one_job = any(flag and not width for flag, width in zip(recurrent, widths, strict=True))
    passes = model.count("num_loops", "loop.count") or 1

    unknown = ["layers that are run more than once"] * (passes > 1)
    if 0 < window < model.count("context_length") and not any(windowed) and not any(ratios):
        unknown.append("which layers have the `attention.sliding_window`")
    if any(marked) and not state.state_size:
        recurrent = [not each for each in kv_heads]
        unknown.append("the state of its recurrent layers")

    def cache(index: int) -> Cache:
        heads, ratio = kv_heads[index] * passes, ratios[index]
        if index >= stored or (recurrent[index] and one_job and widths[index]):
            return Cache()
        if recurrent[index]:
            return state
        if window and any(ratios):
            return Cache(1, key, 0, window, index_size=index_size * (ratio == 4), compression=ratio)
        # If no layer is only recurrent, each has its state beside its attention.
        rest = Cache() if any(recurrent) else state
        rest = rest._replace(heads=heads, index_size=index_size * bool(indexed[index]))
        if window and windowed[index]:
            return rest._replace(key_size=window_key, value_size=window_value, window=window)
        return rest._replace(key_size=key, value_size=value)

    caches = [cache(index) for index in range(count)]
    return bounded(caches, model.count("embedding_length"), [*unknown, *unknown_keys(model)])


def _pattern(model: Fields, count: int, name: str, period: int) -> list[bool]:
    """Which layers are special: given one by one, or as all but one of each period."""
    if model.items(name):
        return [bool(flag) for flag in model.per_layer(count, name)]
    length = model.count(name) or abs(period)
    plain = 0 if period < 0 else length - 1
    return [bool(length) and index % length != plain for index in range(count)]


def _state(model: Fields, kind: Recurrence) -> Cache:
    width, kernel = model.count("embedding_length"), model.count("ssm.conv_kernel")
    if head_size := model.count("wkv.head_size"):
        return Cache(state_size=width * (head_size + (model.count("token_shift_count") or 2)))
    if length := model.count("shortconv.l_cache"):
        return mamba_cache(Recurrence.CONVOLUTION, length, inner=width, groups=0, state=0)
    if size := model.count("kda.head_dim"):
        heads = model.count("attention.head_count")
        return mamba_cache(
            Recurrence.KDA, kernel or 4, inner=heads * size, groups=heads, state=size
        )
    return mamba_cache(
        kind,
        kernel,
        inner=model.count("ssm.inner_size"),
        groups=model.count("ssm.group_count"),
        state=model.count("ssm.state_size"),
    )
