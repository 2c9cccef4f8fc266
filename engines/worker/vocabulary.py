"""A model's tokens."""

from collections.abc import Callable
from dataclasses import dataclass

from llguidance import LLTokenizer


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    encode: Callable[[str], list[int]]
    """Reads special tokens as such, and adds none. Safe to call beside the generating thread."""
    pieces: LLTokenizer
    """Each token's exact bytes, in the form that grammars are matched against."""
    control: frozenset[int]
    """Tokens that are markup, not text."""
    end: frozenset[int]
    """Tokens that end a turn."""
    bos: int | None
    eos: int | None
    adds_bos: bool

    def __len__(self) -> int:
        return self.pieces.vocab_size

    def bytes_of(self, token: int) -> bytes:
        # A model's output layer can be wider than its vocabulary.
        return self.pieces.decode_bytes([token]) if token < len(self) else b""

    def text_of(self, token: int | None) -> str:
        return "" if token is None else self.bytes_of(token).decode(errors="replace")

    def special(self, text: str) -> int | None:
        """The special token that is spelt this way, if there is one."""
        tokens = self.encode(text)
        return tokens[0] if len(tokens) == 1 and self.pieces.is_special_token(tokens[0]) else None
