"""A GGUF whose weights are all zero, so that each token is a throw of fair dice.

It is the hardest test of a grammar, and takes a fraction of a millisecond a token. Its tokens are
the 256 bytes, ChatML's markers and whole phrases, any of which `logit_bias` can make it say.
"""

import struct

WIDTH = 32
_CONTROL = ["<|im_start|>", "<|im_end|>", "<|endoftext|>"]
END_OF_TEXT = 258
FIRST_PHRASE = 259
_U32, _F32, _STRING, _ARRAY, _I32 = 4, 6, 8, 9, 5


def dice_gguf(path, phrases=()):
    """`phrases` are bytes, and are numbered from `FIRST_PHRASE`."""
    # GPT-2's alphabet: printable bytes stand for themselves, and the rest follow on from 256.
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    letter = {b: chr(b) for b in printable} | {b: chr(256 + n) for n, b in enumerate(others)}
    spelt = ["".join(map(letter.get, phrase)) for phrase in phrases]
    tokens = [*map(letter.get, range(256)), *_CONTROL, *spelt]
    metadata = {
        "general.architecture": "llama",
        "llama.block_count": 1,
        "llama.context_length": 8192,
        "llama.embedding_length": WIDTH,
        "llama.feed_forward_length": WIDTH,
        "llama.attention.head_count": 1,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in _CONTROL else 1 for token in tokens],
        "tokenizer.ggml.merges": [f"{letter[0]} {letter[1]}"],
        "tokenizer.ggml.bos_token_id": END_OF_TEXT,
        "tokenizer.ggml.eos_token_id": END_OF_TEXT,
    }
    squares = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    tensors = {"token_embd": (WIDTH, len(tokens))}
    tensors |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), (WIDTH,))
    tensors |= {f"blk.0.{name}": (WIDTH, WIDTH) for name in squares}

    header, offset = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata)), 0
    header += b"".join(_string(key) + _value(value) for key, value in metadata.items())
    for name, shape in tensors.items():
        layout = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, 0, offset)
        header += _string(f"{name}.weight") + layout
        offset += 4 * WIDTH * (shape[1] if shape[1:] else 1)
    path.write_bytes(header + bytes(-len(header) % 32 + offset))
    return path


def _string(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _value(value):
    match value:
        case str():
            return struct.pack("<I", _STRING) + _string(value)
        case [str(), *_]:
            return struct.pack("<IIQ", _ARRAY, _STRING, len(value)) + b"".join(map(_string, value))
        case list():
            return struct.pack(f"<IIQ{len(value)}i", _ARRAY, _I32, len(value), *value)
    return (
        struct.pack("<If", _F32, value) if type(value) is float else struct.pack("<II", _U32, value)
    )
