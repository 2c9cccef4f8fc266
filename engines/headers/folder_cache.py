"""What each layer of a Hugging Face model keeps in its cache, from config.json and its tensors.

The keys say what kind a layer is. Its tensors say how large its keys and values really are, where
config.json is silent or says less. Whatever is not understood is counted at its largest, and named.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping

from engines.headers.fields import Fields, bounded, mamba_cache, unknown_keys
from engines.headers.safetensors import Tensor
from engines.model_info import Cache, Recurrence

LAYER = re.compile(r"(?!.*(?:vis(?:ion|ual)|audio))(?:\w+\.)*?(?:layers?|h|blocks)\.(\d{1,9})\.")
WIDTH = ("hidden_size", "n_embd", "n_embed", "d_model", "dim")
HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")

_PROJECTION = re.compile(
    r"(?<!indexer)\.(q_proj|k_proj|v_proj|kv_a_proj_with_mqa)"
    r"\.(weight|weight_packed|scales|q_weight|svh)$"
)
# The families whose latent vector (MLA) the engines store. Of others, such as MiniCPM3, they may
# store the whole keys and values that it expands to.
_LATENT = (
    "axk",
    "bailing",
    "deepseek",
    "dots3",
    "glm",
    "hy_v4",
    "kimi",
    "longcat",
    "mistral",
    "pangu",
)
_FULL, _WINDOW, _RECURRENT, _BOTH, _NO_CACHE = "attention", "window", "recurrent", "hybrid", "none"
# The names in `layer_types` and its like, and the letters of Nemotron-H's pattern.
_KINDS = {
    name: kind
    for kind, names in {
        _FULL: "full_attention attention * indexed_attention deepseek_sparse_attention",
        _WINDOW: "sliding_attention chunked_attention",
        _RECURRENT: "linear_attention mamba conv M",
        _BOTH: "hybrid",
        _NO_CACHE: "moe mlp E -",
    }.items()
    for name in names.split()
}


def caches_of(
    config: Fields, count: int, tensors: Mapping[str, Tensor], context: int
) -> tuple[list[Cache], tuple[str, ...]]:
    """Each layer's cache, and what was not understood."""
    state, outputs = _state(config), _projection_outputs(tensors)
    window = int(config.number("sliding_window", "attention_chunk_size") or 0)
    stored = count - config.count("num_kv_shared_layers")
    # Some models run their layers several times, and keep a cache for each pass.
    passes = config.count("total_ut_steps", "loop_num", "num_loops") or 1
    names, unknown = _layer_types(config, count), list[str]()
    if passes > 1:
        unknown.append("layers that are run more than once")
    if config.get("kv_lora_rank") and not config.text("model_type").startswith(_LATENT):
        unknown.append("whether the engine stores its attention compressed")
    if state.state_size and not names and config.get("num_attention_heads"):
        names = ["hybrid"] * count
        unknown.append("which layers are recurrent")
    elif state.state_size and not names:
        names = ["linear_attention"] * count
    if config.items("layer_types", "layers_block_type") and not names:
        unknown.append("`layer_types`, which does not list every layer")
    in_use = config.get("use_sliding_window") is not False
    if 0 < window < context and in_use and not names:
        unknown.append("which layers have the `sliding_window`")

    def cache(index: int) -> Cache:
        name = names[index] if names else "attention"
        kind, ratio = _KINDS.get(name), _compression(config, index, name)
        # If nothing says which layers have the window, each may have the larger heads of the two.
        windowed = [kind == _WINDOW] if names or not window else [False, True]
        attention = max(
            (_attention(config, index, outputs[index], windowed=each) for each in windowed),
            key=lambda cache: cache.heads * (cache.key_size + cache.value_size),
        )
        attention = attention._replace(heads=attention.heads * passes)
        if index >= stored or kind == _NO_CACHE:
            return Cache()
        if kind == _RECURRENT and state.state_size:
            return state
        if ratio is not None and window:
            # One vector is both key and value, and only the densest layers have an indexer.
            index_size = attention.index_size if ratio == 4 else 0
            return Cache(1, attention.key_size, 0, window, index_size=index_size, compression=ratio)
        if kind == _WINDOW and window:
            return attention._replace(window=window)
        if kind == _FULL:
            return attention
        if kind != _BOTH or not state.state_size:
            unknown.append(f"layers of the type `{name[:40]}`")
        return state._replace(
            heads=attention.heads,
            key_size=attention.key_size,
            value_size=attention.value_size,
            index_size=attention.index_size,
        )

    caches = [cache(index) for index in range(count)]
    return bounded(caches, config.count(*WIDTH), [*unknown, *unknown_keys(config)])


def _layer_types(config: Fields, count: int) -> list[str]:
    """Each layer's type, however the publisher wrote it down. Empty if nothing says."""

    def marked(special: list[bool], name: str, others: str = "attention") -> list[str]:
        return [name if flag else others for flag in special[:count]]

    def all_but_every(period: float | None, name: str, first: int = -1) -> list[str]:
        step = int(period or 0)
        return marked([i % step != first % step for i in range(count)], name) if step > 0 else []

    def all_but(attending: list[object], name: str, first: int = 0) -> list[str]:
        return marked([i + first not in attending for i in range(count)], name) if attending else []

    listed = config.items("layer_types", "layers_block_type")
    linear = config.section("linear_attn_config").items("full_attn_layers")
    blocks = [Fields(block).section("attention") for block in config.items("block_configs")]
    letters = config.text("sliding_window_pattern") * count
    period = config.number("sliding_window_pattern", "_sliding_window_pattern")
    offset = config.count("attn_layer_offset")
    chunked = config.items("no_rope_layers") if config.get("attention_chunk_size") else []
    ways = [
        [str(name) for name in listed[:count]],
        list(config.text("hybrid_override_pattern")[:count]),
        marked(config.items("hybrid_layer_pattern"), "sliding_attention"),
        marked([bool(b.get("no_op") or b.get("replace_with_linear")) for b in blocks], "mlp"),
        marked(chunked, "chunked_attention"),
        marked([letter == "L" for letter in letters[:count]], "sliding_attention"),
        all_but(linear, "linear_attention", first=1),
        all_but(config.items("attn_layer_indices", "full_attn_idxs"), "linear_attention"),
        all_but_every(config.number("full_attention_interval"), "linear_attention"),
        all_but_every(config.number("attn_layer_period"), "linear_attention", offset),
        all_but_every(config.number("global_attn_every_n_layers") or period, "sliding_attention"),
        ["attention"] * len(config.items("compress_ratios")[:count]),
    ]
    return next((names for names in ways if len(names) == count), [])


def _compression(config: Fields, index: int, layer_type: str) -> int | None:
    """DeepSeek V4's ratio for a layer, which may be zero. `None` for other models."""
    if config.items("compress_ratios"):
        return config.per_layer(index + 1, "compress_ratios")[index]
    return (
        config.section("compress_rates").count(layer_type) if config.get("compress_rates") else None
    )


def _attention(model: Fields, index: int, outputs: Counter[str], *, windowed: bool) -> Cache:
    overrides = model.section("per_layer_config")
    own = overrides.section(str(index), f"{index:02}", f"{index:03}")

    def setting(*names: str) -> int:
        """The layer's own, else that for its type, else the model's."""
        typed = [f"{'swa' if windowed else 'global'}_{name}" for name in names]
        typed += [] if windowed else [name.replace("num_", "num_global_") for name in names]
        general = (
            model.per_layer(index + 1, *typed)[index] or model.per_layer(index + 1, *names)[index]
        )
        return own.count(*names) or general

    heads, size = setting(*HEADS), setting("head_dim", "attention_head_dim", "kv_channels")
    kv_heads = setting("num_key_value_heads", "num_kv_heads")
    value_size = setting("v_head_dim")
    shares_index = model.items("indexer_types")[index : index + 1] == ["shared"]
    index_size = 0 if shares_index else model.count("index_head_dim")
    if latent := model.count("kv_lora_rank"):
        rotary = model.count("qk_rope_head_dim")
        if not model.text("model_type").startswith(_LATENT):
            size = max(model.count("qk_nope_head_dim") + rotary, value_size)
            return Cache(heads, size, size, index_size=index_size)
        size = latent + rotary
        return Cache(max(1, outputs["kv_a_proj_with_mqa"] // size), size, index_size=index_size)

    block = Fields(next(iter(model.items("block_configs")[index:]), None)).section("attention")
    if group := block.count("n_heads_in_group"):
        kv_heads = heads // group
    if model.get("multi_query") is True and not model.get("new_decoder_architecture"):
        kv_heads = 1
    if keys := outputs["k_proj"]:
        size = (
            size or (keys // kv_heads if kv_heads else outputs["q_proj"] // max(1, heads)) or keys
        )
        kv_heads = max(kv_heads, -(-keys // size))
    size, kv_heads = size or model.count(*WIDTH) // max(1, heads), kv_heads or heads
    value_size = max(value_size or size, outputs["v_proj"] // max(1, kv_heads))
    return Cache(kv_heads, size, value_size, index_size=index_size)


def _projection_outputs(tensors: Mapping[str, Tensor]) -> dict[int, Counter[str]]:
    """How many numbers each layer's attention projections give for a token."""
    # A head for multi-token prediction or an encoder of sound has layers too, but far smaller.
    layers = {name: match for name in tensors if (match := LAYER.match(name))}
    stacks = Counter[str]()
    for name, layer in layers.items():
        stacks[name[: layer.start(1)]] += tensors[name].size_bytes
    main = max(stacks, key=stacks.__getitem__, default="")

    found: dict[int, dict[str, tuple[str, int]]] = defaultdict(dict)
    for name, layer in layers.items():
        if name.startswith(main) and (part := _PROJECTION.search(name)):
            shape = tensors[name].shape
            # GPTQ, AWQ and EXL2 store inputs by outputs, and bitsandbytes one flat column.
            if len(shape) == (1 if part[2] == "svh" else 2) and shape[-1] > 1:
                size = shape[0] if part[2] in ("weight", "weight_packed") else shape[-1]
                found[int(layer[1])][name[: part.end(1)]] = part[1], size
    outputs: dict[int, Counter[str]] = defaultdict(Counter)
    for index, projections in found.items():
        for kind, size in projections.values():
            outputs[index][kind] += size
    return outputs


def _state(config: Fields) -> Cache:
    """What a recurrent layer keeps, or nothing if the configuration describes none."""
    linear = config.section("linear_attn_config")
    kernel = config.count("linear_conv_kernel_dim") or linear.count("short_conv_kernel_size")
    if heads := linear.count("num_heads") or config.count("linear_num_heads"):
        size = linear.count("head_dim") or config.count("linear_head_dim")
        return mamba_cache(Recurrence.KDA, kernel, inner=heads * size, groups=heads, state=size)
    if heads := config.count("linear_num_value_heads"):
        return mamba_cache(
            Recurrence.DELTA_NET,
            kernel,
            inner=heads * config.count("linear_value_head_dim"),
            groups=config.count("linear_num_key_heads"),
            state=config.count("linear_key_head_dim"),
        )
    state = config.count("mamba_d_state", "ssm_state_size", "state_size")
    inner = config.count("mamba_num_heads") * config.count("mamba_head_dim")
    expanded = config.count(*WIDTH) * (config.count("mamba_expand", "expand") or 1)
    return mamba_cache(
        Recurrence.MAMBA if state else Recurrence.CONVOLUTION,
        config.count("mamba_d_conv", "conv_kernel", "conv_L_cache"),
        inner=config.count("mamba_d_ssm") or inner or expanded,
        groups=config.count("mamba_n_groups", "mamba_ngroups", "n_groups"),
        state=state,
    )
