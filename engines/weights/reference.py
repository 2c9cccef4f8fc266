"""The syntax of `owner/repo[@revision][:QUANT]`."""

import re
from dataclasses import dataclass
from typing import Self

# The hub's own rule for names. Git allows no colon in a revision, and no "..".
_NAME = r"\w[\w.-]{0,95}"
_REFERENCE = re.compile(
    r"(?!.*\.\.)(?:(?:https://)?(?:huggingface|hf)\.co/|hf://)?"  # as browsers and Ollama give it
    rf"(?P<repo>{_NAME}/{_NAME})(?:@(?P<revision>\w[^\s:@]*))?(?::(?P<quant>[^:]+))?",
    re.ASCII,
)


@dataclass(frozen=True)
class Reference:
    repo: str
    revision: str | None = None
    quant: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match = _REFERENCE.fullmatch(text)
        # "models/llama.gguf" is a mistyped path: asking the hub about it would only mislead.
        if match is None or (text.endswith((".gguf", ".safetensors")) and not match["quant"]):
            return None
        return cls(**match.groupdict())

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return self.repo + revision + (f":{self.quant}" if self.quant else "")


def is_hub_reference(text: str) -> bool:
    """By syntax alone: a relative path can look the same."""
    return Reference.parse(text) is not None
