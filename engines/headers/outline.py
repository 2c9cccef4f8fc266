"""`ModelInfo` from a config.json with no weights, so that a model can be planned before it is had.

The cache needs nothing more. The weights are estimated from the sizes of a usual transformer.
"""

import json
from pathlib import Path

from engines.errors import BadWeights
from engines.headers import folder_info
from engines.headers.fields import Damaged, Fields
from engines.headers.folder_cache import HEADS, WIDTH
from engines.headers.safetensors import Tensor
from engines.model_info import Cache, ModelInfo

_WEIGHTS = (".safetensors", ".gguf", ".bin", ".pt", ".pth")
_MOST_BYTES = 16 * 2**20
_SCALE_BITS = 0.25  # for each weight of under 8 bits: a 16-bit scale and a zero for 64 to 128


def lone_config(source: str) -> Path | None:
    """The JSON file that `source` names, or the config.json in it, if no weights lie beside it."""
    file = Path(source) / "config.json" if Path(source).is_dir() else Path(source)
    if file.suffix != ".json" or not file.is_file() or file.stat().st_size > _MOST_BYTES:
        return None
    is_models = file.name == "config.json" and any(
        path.suffix in _WEIGHTS for path in file.parent.iterdir()
    )
    return None if is_models else file


def outline_of(file: Path) -> ModelInfo:
    try:
        documents = {"config.json": json.loads(file.read_bytes())}
        config = folder_info.text_config(Fields(documents["config.json"]), {})
        bare = folder_info.info_of(str(file), documents, {"": Tensor("BF16", 0, 0)})
        return folder_info.info_of(str(file), documents, _tensors(documents, config, bare))
    except (Damaged, OSError, ValueError, RecursionError) as error:
        raise BadWeights(f"{file} cannot be used as a model's configuration: {error}.") from None


def _tensors(documents: object, config: Fields, info: ModelInfo) -> dict[str, Tensor]:
    outer = Fields(documents).section("config.json")
    bits = info.layer_bits + _SCALE_BITS * (info.layer_bits < 8)
    # Quantisers list what they leave at 16 bits.
    settings = str(outer.get("quantization_config") or config.get("quantization_config"))
    attention_bits = 16 if "self_attn" in settings else bits
    table = Tensor("BF16", 2 * info.vocabulary * info.width, 0)
    tensors = {"model.embed_tokens.weight": table}
    if not (outer.get("tie_word_embeddings") or config.get("tie_word_embeddings")):
        tensors["lm_head.weight"] = table

    vision = outer.section("vision_config")
    depth, width = vision.count("num_hidden_layers", "depth"), vision.count("hidden_size")
    tensors["vision_tower.weight"] = Tensor("BF16", 2 * 12 * depth * width**2, 0)

    experts = config.count(*folder_info.EXPERTS)
    expert_bits = 4 + _SCALE_BITS if config.text("expert_dtype") == "fp4" else bits
    expert_inputs = config.count("moe_latent_size", "routed_expert_hidden_size") or info.width
    matrices = 2 if config.get("mlp_hidden_act") == "relu2" else 3
    # Where some layers only feed forward, the others do not, unless each block is described.
    one_job = Cache() in info.caches and any(cache.state_size for cache in info.caches)
    blocks = [Fields(block).section("ffn") for block in config.items("block_configs")]
    for index, layer in enumerate(info.layers):
        parts = {"mixer": _mixer_weights(config, layer.cache) * attention_bits}
        if one_job and layer.cache != Cache():
            pass
        elif experts and index >= config.count("first_k_dense_replace"):
            parts["experts"] = matrices * experts * expert_inputs * info.expert_width * expert_bits
            parts["shared"] = matrices * info.width * info.expert_width * bits
        elif index < len(blocks):
            parts["mlp"] = 2 * info.width**2 * (blocks[index].number("ffn_mult") or 0) * bits
        else:
            parts["mlp"] = matrices * info.width * info.feed_forward * bits
        for name, size in parts.items():
            tensors[f"model.layers.{index}.{name}.weight"] = Tensor("BF16", int(size / 8), 0)
    return tensors


def _mixer_weights(config: Fields, cache: Cache) -> int:
    """Of attention or recurrence: into keys, values and queries, and out again."""
    width, heads = config.count(*WIDTH), config.count(*HEADS)
    stored = cache.heads * (cache.key_size + cache.value_size)
    queries = heads * (cache.value_size or config.count("v_head_dim") or 128) if cache.heads else 0
    # The convolution keeps three inputs, and a gate and the output are each about 3/4 as wide.
    recurrent = cache.conv_size // 3 * 5 // 2
    return width * (stored + 2 * queries + recurrent)
