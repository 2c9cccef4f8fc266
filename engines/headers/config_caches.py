"""Each layer's cache, from a Hugging Face config.json."""

from engines.headers.fields import Fields
from engines.headers.layers import mamba_state_size
from engines.model_info import Cache

WIDTH = ("hidden_size", "n_embd", "d_model", "dim")
HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")

# For configurations older than `layer_types`: one layer in so many sees the whole context.
_WINDOW_PERIODS = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4}
_RECURRENT = ("linear_attention", "mamba", "conv", "M")
_STATELESS = ("-", "E")  # in Nemotron-H's pattern, layers that only feed forward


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
