"""The user's own flags for an engine. They are never changed, so an estimate must follow them."""

from collections.abc import Sequence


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

    def number(self, *spellings: str) -> float | None:
        text = self.text(*spellings) or ""
        return float(text) if text.replace(".", "", 1).isdecimal() else None
