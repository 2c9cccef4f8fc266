"""Reads the headers of many files at once, since on the hub each costs round trips."""

import json
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, TypeVar

from engines.errors import BadWeights
from engines.headers import gguf, safetensors
from engines.headers.fields import Damaged
from engines.infill_formats import SIGNS
from engines.weights import Weights

T = TypeVar("T")

_READERS = 8
_MOST_DOCUMENT_BYTES = 16 * 2**20  # a tokenizer_config.json with many added tokens has 1 or 2 MiB
_ADDED_TOKENS_BYTES = 2**18  # room for a thousand; the vocabulary after them has megabytes


def gguf_headers(weights: Weights) -> list[gguf.Header]:
    return _read_each(weights, weights.files, gguf.read_header)


def safetensors_of(weights: Weights) -> dict[str, safetensors.Tensor]:
    names = [name for name in weights.files if name.endswith(".safetensors")]
    headers = _read_each(weights, names, safetensors.read_header)
    return {name: tensor for header in headers for name, tensor in header.items()}


def tensor_bytes(weights: Weights) -> int:
    if weights.is_gguf:
        return sum(t.size_bytes for header in gguf_headers(weights) for t in header.tensors)
    return sum(tensor.size_bytes for tensor in safetensors_of(weights).values())


def documents(weights: Weights, wanted: Iterable[str]) -> dict[str, object]:
    """The wanted files that exist: JSON parsed, and anything else as text."""
    found: dict[str, object] = {}
    names = [name for name in wanted if name in weights.files]
    for name, text in zip(names, _read_each(weights, names, _text), strict=True):
        try:
            # Not msgspec: transformers writes Infinity into some configurations.
            found[name] = json.loads(text) if name.endswith(".json") else text
        except (ValueError, RecursionError) as error:
            raise _unreadable(weights, name, f"it is not valid JSON ({error})") from None
    return found


def has_infill_tokens(weights: Weights) -> bool:
    """A folder's added tokens are at the start of its tokenizer.json."""

    def has(file: BinaryIO, _: int) -> bool:
        start = file.read(_ADDED_TOKENS_BYTES).decode(errors="replace")
        return any(f'"{sign}"' in start or json.dumps(sign) in start for sign in SIGNS)

    names = [name for name in ("tokenizer.json", "tokenizer_config.json") if name in weights.files]
    return any(_read_each(weights, names[:1], has))


def _text(file: BinaryIO, file_bytes: int) -> str:
    if file_bytes > _MOST_DOCUMENT_BYTES:
        raise Damaged(f"it is over the limit of {_MOST_DOCUMENT_BYTES >> 20} MiB")
    return file.read(file_bytes).decode("utf-8-sig", errors="replace").replace("\r\n", "\n")


def _read_each(
    weights: Weights, names: Iterable[str], read: Callable[[BinaryIO, int], T]
) -> list[T]:
    def read_one(name: str) -> T:
        try:
            with weights.open(name) as file:
                return read(file, weights.files[name])
        except Damaged as error:
            raise _unreadable(weights, name, str(error)) from None
        except OSError as error:
            raise BadWeights(f"{_place(weights, name)} cannot be read: {error}.") from error

    with ThreadPoolExecutor(_READERS) as readers:
        return list(readers.map(read_one, names))


def _unreadable(weights: Weights, name: str, cause: str) -> BadWeights:
    return BadWeights(f"{_place(weights, name)} cannot be read: {cause}. Download it again.")


def _place(weights: Weights, name: str) -> str:
    return weights.source if weights.source.endswith(name) else f"{name} in {weights.source}"
