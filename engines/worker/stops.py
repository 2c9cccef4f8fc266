"""Stop strings, found in text that arrives in pieces."""

from collections.abc import Iterable


def _undecided(text: str, marker: str) -> int:
    """How many characters at the end of `text` could be the start of `marker`."""
    start = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) - start if start >= 0 else 0


class Stops:
    """Passes text on until a stop string, holding back only what might become one."""

    def __init__(self, stops: Iterable[str]) -> None:
        self.strings = [stop for stop in stops if stop]
        self._held = ""
        self.found: str | None = None

    def feed(self, text: str, *, last: bool = False) -> str:
        if self.found is not None:
            return ""
        text = self._held + text
        # The string that is complete first wins, as it would if text came a character at a time.
        matches = [(at + len(s), at, s) for s in self.strings if (at := text.find(s)) >= 0]
        if matches:
            _, start, self.found = min(matches)
            return text[:start]
        held = 0 if last else max((_undecided(text, stop) for stop in self.strings), default=0)
        safe = len(text) - held
        self._held = text[safe:]
        return text[:safe]
