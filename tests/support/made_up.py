"""Weights with made-up headers of the true shape and size. The files are sparse: all else is holes.

gguf(tmp_path / "70b.gguf", LLAMA_70B, "Q4_K_M")
folder(tmp_path / "8b-awq", LLAMA_8B, "awq")
"""

import json
import math
import struct
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

# ggml's id, weights in a block, bytes in a block.
TYPES = {
    "F32": (0, 1, 4), "F16": (1, 1, 2), "Q4_0": (2, 32, 18), "Q8_0": (8, 32, 34),
    "Q2_K": (10, 256, 84), "Q4_K": (12, 256, 144), "Q5_K": (13, 256, 176), "Q6_K": (14, 256, 210),
    "IQ2_XS": (17, 256, 74), "IQ4_XS": (23, 256, 136), "FUTURE": (250, 32, 20),
}  # fmt: skip
FILE_TYPES = {"F16": 1, "Q4_0": 2, "Q8_0": 7, "Q4_K_M": 15, "IQ2_XS": 20, "IQ4_XS": 30}
_HF_NAMES = {
    "attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj", "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj", "ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Model:
    architecture: str = "llama"
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int = 128
    feed_forward: int
    vocabulary: int
    context: int
    experts: int = 0
    experts_used: int = 0
    tied: bool = False
    metadata: dict = field(default_factory=dict)
    """Further GGUF keys, without the architecture's prefix."""

    def matrices(self):
        """Those of one layer, each as (inputs, outputs)."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return {
            "attn_q": (self.width, queries),
            "attn_k": (self.width, keys),
            "attn_v": (self.width, keys),
            "attn_output": (queries, self.width),
            "ffn_gate": (self.width, self.feed_forward),
            "ffn_up": (self.width, self.feed_forward),
            "ffn_down": (self.feed_forward, self.width),
        }


TINY = Model(
    layers=2, width=256, heads=2, kv_heads=1, feed_forward=512, vocabulary=64, context=4096
)
LLAMA_3B = Model(
    layers=28, width=3072, heads=24, kv_heads=8, feed_forward=8192, vocabulary=128256,
    context=131072, tied=True,
)  # fmt: skip
LLAMA_8B = Model(
    layers=32, width=4096, heads=32, kv_heads=8, feed_forward=14336, vocabulary=128256,
    context=131072,
)  # fmt: skip
LLAMA_70B = Model(
    layers=80, width=8192, heads=64, kv_heads=8, feed_forward=28672, vocabulary=128256,
    context=131072,
)  # fmt: skip
QWEN3_30B_A3B = Model(
    architecture="qwen3moe", layers=48, width=2048, heads=32, kv_heads=4, feed_forward=768,
    vocabulary=151936, context=40960, experts=128, experts_used=8,
)  # fmt: skip


def gguf(path, model, quant="Q4_K_M", general=None):
    own = {
        "block_count": model.layers,
        "context_length": model.context,
        "embedding_length": model.width,
        "feed_forward_length": model.feed_forward,
        "attention.head_count": model.heads,
        "attention.head_count_kv": model.kv_heads,
        "attention.key_length": model.head_size,
        "attention.value_length": model.head_size,
        "expert_count": model.experts,
        "expert_used_count": model.experts_used,
        "expert_feed_forward_length": model.feed_forward * bool(model.experts),
        **model.metadata,
    }
    metadata = {
        "general.architecture": model.architecture,
        "general.file_type": FILE_TYPES.get(quant),
        **{f"{model.architecture}.{key}": value for key, value in own.items()},
        "tokenizer.ggml.tokens": range(model.vocabulary),
        "tokenizer.ggml.token_type": [1] * model.vocabulary,
        "tokenizer.ggml.merges": range(model.vocabulary * 2),
        **(general or {}),
    }
    tensors = {"token_embd.weight": ((model.width, model.vocabulary), _type(quant, "token_embd"))}
    for layer in range(model.layers):
        for name in ("attn_norm", "ffn_norm"):
            tensors[f"blk.{layer}.{name}.weight"] = ((model.width,), "F32")
        for name, sides in model.matrices().items():
            kind = _type(quant, name, layer, model.layers)
            if model.experts and name.startswith("ffn"):
                name, sides = f"{name}_exps", (*sides, model.experts)
            tensors[f"blk.{layer}.{name}.weight"] = (sides, kind)
    tensors["output_norm.weight"] = ((model.width,), "F32")
    if not model.tied:
        tensors["output.weight"] = ((model.width, model.vocabulary), _type(quant, "output"))
    return write_gguf(path, metadata, tensors)


def _type(quant, name, layer=0, layers=0):
    """llama.cpp's own mixes, as far as Llama needs them."""
    if quant == "Q4_K_M":
        eighth = layers // 8
        favoured = layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2
        if name == "output" or (favoured and name in ("attn_v", "ffn_down")):
            return "Q6_K"
        return "Q5_K" if name == "attn_v" and layers == 80 else "Q4_K"
    if quant == "IQ2_XS":
        early_down = name == "ffn_down" and layer < layers // 8
        special = {"token_embd": "Q2_K", "output": "Q5_K", "attn_v": "Q4_K"}
        return "Q2_K" if early_down else special.get(name, quant)
    return "Q6_K" if name == "output" and quant in ("Q4_0", "IQ4_XS") else quant


def write_gguf(path, metadata, tensors):
    """`tensors` maps names to (dimensions, type). A range stands for so many strings."""
    metadata = {key: value for key, value in metadata.items() if value is not None}
    parts = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(metadata))]
    parts += [_string(key) + _value(value) for key, value in metadata.items()]
    offset = 0
    for name, (sides, kind) in tensors.items():
        type_id, block, block_bytes = TYPES[kind]
        entry = struct.pack(f"<I{len(sides)}QIQ", len(sides), *sides, type_id, offset)
        parts += [_string(name), entry]
        offset += math.prod(sides) // block * block_bytes
        offset += -offset % 32
    header = b"".join(parts)
    return _sparse(path, header + bytes(-len(header) % 32), offset)


def _string(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


@cache
def _strings(count):
    return struct.pack("<IIQ", 9, 8, count) + (_string("a") + _string("token piece")) * (count // 2)


def _value(value):
    if isinstance(value, str):
        return struct.pack("<I", 8) + _string(value)
    if isinstance(value, range):
        return _strings(len(value))
    first = value[0] if isinstance(value, list) else value
    kind, code = {bool: (7, "?"), int: (5, "i"), float: (6, "f")}[type(first)]
    if isinstance(value, list):
        return struct.pack(f"<IIQ{len(value)}{code}", 9, kind, len(value), *value)
    return struct.pack(f"<I{code}", kind, value)


def folder(path, model, form="bf16", config=None, shards=1):
    """`form` is bf16, f32, fp8, awq, gptq, exl2 or exl3; the last four at 4 bits."""
    dtype, size = ("F32", 4) if form == "f32" else ("BF16" if form in ("bf16", "fp8") else "F16", 2)
    table = (dtype, size * model.width * model.vocabulary)
    tensors = {"model.embed_tokens.weight": table} | (
        {} if model.tied else {"lm_head.weight": table}
    )
    for layer in range(model.layers):
        for name, sides in model.matrices().items():
            stem, weights = f"model.layers.{layer}.{_HF_NAMES[name]}", math.prod(sides)
            if model.experts and name.startswith("ffn"):
                stem, weights = stem.replace("mlp", "mlp.experts"), weights * model.experts
            parts = {
                "fp8": {"weight": ("F8_E4M3", weights)},
                "exl2": {"q_weight": ("I32", weights // 2), "q_invperm": ("I32", 4 * sides[0])},
                "exl3": {"trellis": ("I16", weights // 2), "suh": ("F16", 2 * sides[0])},
            }.get(form, {"weight": (dtype, size * weights)})
            if form in ("awq", "gptq"):
                parts = {"qweight": ("I32", weights // 2), "scales": ("F16", weights // 64)}
                parts["qzeros"] = ("I32", weights // 256)
            tensors |= {f"{stem}.{part}": tensor for part, tensor in parts.items()}
    settings = {
        "architectures": [f"{model.architecture.title()}ForCausalLM"],
        "model_type": model.architecture,
        "num_hidden_layers": model.layers,
        "hidden_size": model.width,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_size,
        "intermediate_size": model.feed_forward,
        "vocab_size": model.vocabulary,
        "max_position_embeddings": model.context,
        "num_experts": model.experts,
        "num_experts_per_tok": model.experts_used,
    }
    if form not in ("bf16", "f32"):
        settings["quantization_config"] = {"quant_method": form, "bits": 8 if form == "fp8" else 4}
    path = Path(path)
    for shard in range(shards):
        name = "model" if shards == 1 else f"model-{shard + 1:05}-of-{shards:05}"
        write_safetensors(path / f"{name}.safetensors", dict([*tensors.items()][shard::shards]))
    (path / "config.json").write_text(json.dumps(settings | (config or {})))
    (path / "tokenizer_config.json").write_text(json.dumps({"chat_template": "{{ messages }}"}))
    return path


def write_safetensors(path, tensors):
    """`tensors` maps names to (dtype, bytes)."""
    entries, offset = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, size) in tensors.items():
        entries[name] = {"dtype": dtype, "shape": [size], "data_offsets": [offset, offset + size]}
        offset += size
    header = json.dumps(entries).encode()
    return _sparse(path, struct.pack("<Q", len(header)) + header, offset)


def _sparse(path, header, data_bytes):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(header)
        file.truncate(len(header) + data_bytes)
    return path
