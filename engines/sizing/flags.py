"""The user's own flags for an engine. They are never changed, so an estimate must follow them."""

import re
from collections.abc import Sequence

_SUFFIXED = re.compile(r"(\d+(?:\.\d+)?)([kmgtKMGT])")


class Flags:
    def __init__(self, args: Sequence[str]) -> None:
        self._values: dict[str, str] = {}
        for word, following in zip(args, [*args[1:], ""], strict=False):
            if word.startswith("-"):
                name, equals, value = word.partition("=")
                # llama.cpp and vLLM both take underscores for dashes.
                self._values[name.replace("_", "-")] = value if equals else following

    def has(self, *spellings: str) -> bool:
        return any(name in self._values for name in spellings)

    def text(self, *spellings: str) -> str | None:
        return next((self._values[n].lower() for n in spellings if n in self._values), None)

    def count(self, *spellings: str) -> int | None:
        """`None` also for words and negative numbers, which leave the choice to the engine."""
        text = self.text(*spellings) or ""
        return int(text) if text.isdecimal() else None

    def size(self, name: str) -> int | None:
        """A count that may have one of vLLM's suffixes: 32k is 32,000, and 32K is 32,768."""
        if not (match := _SUFFIXED.fullmatch(self._values.get(name, ""))):
            return self.count(name)
        number, suffix = match.groups()
        base = 1024 if suffix.isupper() else 1000
        return int(float(number) * base ** (1 + "kmgt".index(suffix.lower())))

    def number(self, *spellings: str) -> float | None:
        text = self.text(*spellings) or ""
        return float(text) if text.replace(".", "", 1).isdecimal() else None
