"""A whole Llama with random weights, made with no network. It reads bytes and writes letters."""

import json
import string
import zlib

import numpy as np

SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
END_OF_TEXT, END_OF_TURN = 256, 258
# ExLlamaV3's kernels want sizes in multiples of 128.
WIDTH, FEED_FORWARD, VOCABULARY, HEADS, KV_HEADS = 256, 512, 384, 4, 2

# Brief, since a byte is a token.
TEMPLATE = (
    "{% for tool in tools or [] %}<tool_call>{{ tool.function.name }}{% endfor %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}"
    "<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tiny_llama(folder, layers=2):
    """One with fewer layers shares the first ones, so as a draft it is right some of the time."""
    folder.mkdir(parents=True, exist_ok=True)
    documents = {
        "config.json": {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "torch_dtype": "float16",
            "hidden_act": "silu",
            "hidden_size": WIDTH,
            "intermediate_size": FEED_FORWARD,
            "num_hidden_layers": layers,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "vocab_size": VOCABULARY,
            "max_position_embeddings": 2048,
            "rms_norm_eps": 1e-5,
            "rope_theta": 10000.0,
            "tie_word_embeddings": False,
            "bos_token_id": END_OF_TEXT,
            "eos_token_id": END_OF_TEXT,
        },
        # As in Llama 3, only this file knows the token that ends a turn.
        "generation_config.json": {"eos_token_id": [END_OF_TEXT, END_OF_TURN]},
        "tokenizer_config.json": {"chat_template": TEMPLATE, "eos_token": SPECIALS[0]},
        "tokenizer.json": _tokenizer(),
    }
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))
    _save(folder / "model.safetensors", _weights(layers))
    return folder


def _tokenizer():
    # GPT-2's alphabet: printable bytes stand for themselves, and the rest follow on from 256.
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    alphabet = {chr(b): b for b in printable} | {chr(256 + n): b for n, b in enumerate(others)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": token, "content": text, "special": True, **flags}
            for token, text in enumerate(SPECIALS, 256)
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": alphabet, "merges": []},
    }


def _weights(layers):
    kv_width = WIDTH // HEADS * KV_HEADS
    shapes = {"model.embed_tokens": (VOCABULARY, WIDTH), "lm_head": (VOCABULARY, WIDTH)}
    norms = ["model.norm"]
    for layer in (f"model.layers.{n}" for n in range(layers)):
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
        shapes |= {
            f"{layer}.self_attn.q_proj": (WIDTH, WIDTH),
            f"{layer}.self_attn.k_proj": (kv_width, WIDTH),
            f"{layer}.self_attn.v_proj": (kv_width, WIDTH),
            f"{layer}.self_attn.o_proj": (WIDTH, WIDTH),
            f"{layer}.mlp.gate_proj": (FEED_FORWARD, WIDTH),
            f"{layer}.mlp.up_proj": (FEED_FORWARD, WIDTH),
            f"{layer}.mlp.down_proj": (WIDTH, FEED_FORWARD),
        }
    weights = {
        # Large enough for attention to be sharp, so that every token of a history matters.
        name: np.random.default_rng(zlib.crc32(name.encode())).normal(0, 0.15, shape)
        for name, shape in shapes.items()
    }
    weights["lm_head"][
        np.isin(range(VOCABULARY), list(string.ascii_letters.encode()), invert=True)
    ] = 0
    return weights | {name: np.ones(WIDTH) for name in norms}


def _save(path, weights):
    header, data = {}, b""
    for name, values in weights.items():
        start, data = len(data), data + values.astype("<f2").tobytes()
        entry = {"dtype": "F16", "shape": values.shape, "data_offsets": [start, len(data)]}
        header[f"{name}.weight"] = entry
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
