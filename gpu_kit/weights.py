"""Llamas with random weights and SmolLM2's tokenizer, which every converter knows.

The large model is made and quantised with one layer, which is then repeated. That takes a
converter a minute and not an hour, and leaves the memory and the speed of the whole model.
"""

import json
import re
import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpu_kit.results import Result
from gpu_kit.workspace import Workspace

# SmolLM2's own template has no tools.
_TEMPLATE = "models/templates/Qwen-Qwen2.5-7B-Instruct.jinja"
_START, _END = "<|im_start|>", "<|im_end|>"
_WORD = re.compile(r"Ġ[a-z]{3,}")  # Ġ is how a byte-level vocabulary writes a space.


@dataclass(frozen=True, kw_only=True)
class Shape:
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int


# ExLlamaV3's kernels want sizes in multiples of 128.
TINY = Shape(layers=2, width=256, feed_forward=512, heads=4, kv_heads=2)
LLAMA_3_8B = Shape(layers=32, width=4096, feed_forward=14336, heads=32, kv_heads=8)
_REHEARSED = Shape(layers=4, width=128, feed_forward=256, heads=2, kv_heads=1)


def large_shape(workspace: Workspace) -> Shape:
    return _REHEARSED if workspace.rehearsing else LLAMA_3_8B


def original(workspace: Workspace, size: str) -> Path:
    """What the converters read: 16-bit safetensors, with one layer if `size` is "large"."""
    return workspace.weights / f"{size}-original"


def make(workspace: Workspace, result: Result) -> None:
    template = (workspace.llamacpp_source / _TEMPLATE).read_text()
    tokenizer, large = workspace.kit / "tokenizer.json", large_shape(workspace)
    write_llama(original(workspace, "tiny"), TINY, TINY.layers, tokenizer, template)
    write_llama(original(workspace, "large"), large, 1, tokenizer, template)
    for size, shape in (("tiny", TINY), ("large", large)):
        result.row(["Model", "Layers", "Width", "Feed-forward"], size, *_figures(shape))
    if workspace.rehearsing:
        result.stand_in("The large model is small too. On a GPU it has the layers of Llama 3 8B.")


def write_llama(folder: Path, shape: Shape, layers: int, tokenizer: Path, template: str) -> None:
    from safetensors.numpy import save_file

    vocabulary: dict[str, int] = json.loads(tokenizer.read_text())["model"]["vocab"]
    documents = {
        "config.json": {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "torch_dtype": "float16",
            "hidden_act": "silu",
            "hidden_size": shape.width,
            "intermediate_size": shape.feed_forward,
            "num_hidden_layers": layers,
            "num_attention_heads": shape.heads,
            "num_key_value_heads": shape.kv_heads,
            "vocab_size": len(vocabulary),
            "max_position_embeddings": 32768,
            "rms_norm_eps": 1e-5,
            "rope_theta": 500000.0,
            "tie_word_embeddings": False,
            "bos_token_id": vocabulary[_START],
            "eos_token_id": vocabulary[_END],
        },
        "tokenizer_config.json": {
            "tokenizer_class": "GPT2Tokenizer",
            "chat_template": template,
            "bos_token": _START,
            "eos_token": _END,
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))
    shutil.copy(tokenizer, folder)
    save_file(tensors(shape, layers, vocabulary), folder / "model.safetensors", {"format": "pt"})


def tensors(shape: Shape, layers: int, vocabulary: dict[str, int]) -> dict[str, np.ndarray]:
    width, kv_width = shape.width, shape.width // shape.heads * shape.kv_heads
    sizes = dict.fromkeys(("model.embed_tokens", "lm_head"), (len(vocabulary), width))
    norms = ["model.norm"]
    for layer in (f"model.layers.{n}" for n in range(layers)):
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
        sizes |= {
            f"{layer}.self_attn.q_proj": (width, width),
            f"{layer}.self_attn.k_proj": (kv_width, width),
            f"{layer}.self_attn.v_proj": (kv_width, width),
            f"{layer}.self_attn.o_proj": (width, width),
            f"{layer}.mlp.gate_proj": (shape.feed_forward, width),
            f"{layer}.mlp.up_proj": (shape.feed_forward, width),
            f"{layer}.mlp.down_proj": (width, shape.feed_forward),
        }
    # At this scale each product keeps the size of its input, so nothing overflows 16 bits.
    values = {
        name: np.random.default_rng(zlib.crc32(name.encode())).standard_normal(size, np.float32)
        * size[1] ** -0.5
        for name, size in sizes.items()
    }
    values["model.embed_tokens"] *= width**0.5
    # It writes whole words: never half a character, and never an end that cuts a trial short.
    values["lm_head"][[token for text, token in vocabulary.items() if _WORD.fullmatch(text)]] *= 4
    values |= {name: np.ones(width, np.float32) for name in norms}
    return {f"{name}.weight": array.astype(np.float16) for name, array in values.items()}


def _figures(shape: Shape) -> tuple[int, int, int]:
    return shape.layers, shape.width, shape.feed_forward
