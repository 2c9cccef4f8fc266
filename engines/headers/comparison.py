"""Whether two sets of weights can be forms of one model."""

import math
import re
import struct
from dataclasses import replace

from engines.headers import files, read_model_info
from engines.weights import Weights

# Quantisers leave a decoder's last norm and an encoder's first as they are; training does not.
_LAST_NORM = re.compile(r"(output_norm|(model\.|language_model\.|backbone\.)+norm(_f)?)\.weight")
_FIRST_NORM = re.compile(r"(token_embd_norm|(\w+\.)?embeddings\.LayerNorm)\.weight")
_PADDING = 0.02  # Quantisers pad a vocabulary or a layer to a whole number of blocks.
_ROUNDING = 0.003  # More than rounding to bfloat16 loses, and less than one step of it.


def other_shape(one: Weights, other: Weights) -> str | None:
    """How they differ in task or shape, if they do."""
    a, b = read_model_info(one), read_model_info(other)
    if a.task is not b.task:
        return f"one is for {a.task}, and the other for {b.task}"
    for what, x, y, slack in (
        ("layers", len(a.layers), len(b.layers), 0),
        ("dimensions", a.width, b.width, 0),
        ("attention heads", a.heads, b.heads, 0),
        ("feed-forward units", a.feed_forward, b.feed_forward, _PADDING),
        ("tokens in their vocabularies", a.vocabulary, b.vocabulary, _PADDING),
    ):
        if x and y and not math.isclose(x, y, rel_tol=slack):
            return f"they have {x:,} and {y:,} {what}"
    return None


def trained_apart(one: Weights, other: Weights) -> bool:
    """True if weights of one shape are seen to be different models, such as two fine-tunes."""
    a, b = _norm(one), _norm(other)
    # Some formats store a norm's weight less one.
    return len(a) == len(b) > 0 and not any(
        all(
            math.isclose(x + shift, y, rel_tol=_ROUNDING, abs_tol=_ROUNDING * max(abs(x), 0.25))
            for x, y in zip(a, b, strict=True)
        )
        for shift in (0, 1, -1)
    )


def _norm(weights: Weights) -> tuple[float, ...]:
    """Empty if it has neither."""
    for file in reversed(list(weights.files)):  # The last norm is usually in the last shard.
        tensors = _tensors_in(weights, file)
        for name in (
            *filter(_LAST_NORM.fullmatch, tensors),
            *filter(_FIRST_NORM.fullmatch, tensors),
        ):
            kind, offset, size_bytes = tensors[name]
            with weights.open(file) as stream:
                stream.seek(offset)
                return _floats(stream.read(size_bytes), kind)
    return ()


def _tensors_in(weights: Weights, file: str) -> dict[str, tuple[str, int, int]]:
    """The type, offset and size of each."""
    shard = replace(weights, files={file: weights.files[file]})
    if weights.is_gguf:
        [header] = files.gguf_headers(shard)
        return {t.name: (t.type, t.offset, t.size_bytes) for t in header.tensors}
    found = files.safetensors_of(shard)
    return {name: (t.dtype, t.offset, t.size_bytes) for name, t in found.items()}


def _floats(data: bytes, kind: str) -> tuple[float, ...]:
    if kind not in ("F32", "F16", "BF16"):
        return ()
    if kind == "BF16":  # It is the upper half of a float32.
        data = b"".join(b"\0\0" + data[at : at + 2] for at in range(0, len(data), 2))
    return tuple(value for (value,) in struct.iter_unpack("<e" if kind == "F16" else "<f", data))
