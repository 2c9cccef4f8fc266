"""The journal in plain words, for the log and the status page."""

from typing import Literal, TypeAlias

from gateway.runtime.journal import Changed, Entry, FailedOver, Notice, Served, Shifted

Level: TypeAlias = Literal["info", "warning"]

_VERBS = {"starting": "is starting", "waking": "is waking", "slept": "fell asleep"}


def describe(entry: Entry) -> tuple[Level, str]:
    """How much an entry matters, and one line that tells it."""
    match entry:
        case Served():
            return "info" if entry.outcome in ("ok", "cancelled") else "warning", _request(entry)
        case Changed():
            took = "" if entry.seconds is None else f" in {duration(entry.seconds)}"
            verb = _VERBS.get(entry.what, entry.what)
            return (
                "warning" if entry.what in ("failed", "died") else "info",
                f"{entry.model}: {entry.variant} ({entry.engine}) {verb}{took}: "
                f"{entry.reason.text}",
            )
        case Shifted():
            return (
                "info",
                f"{entry.model}: shifted from {entry.source} to {entry.target}: "
                f"{entry.reason.text}",
            )
        case FailedOver():
            remedy = "continuing its answer" if entry.continued else "sending it again"
            return (
                "warning",
                f"{entry.model}: {entry.variant} ({entry.engine}) failed request {entry.id}, "
                f"{remedy}: {entry.cause}",
            )
        case Notice():
            return entry.level, entry.message


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 600:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} h"


def printable(text: str) -> str:
    """Escape whatever could end a line, move a terminal's cursor or reorder the text."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _request(served: Served) -> str:
    line = f"{served.id} {served.outcome}"
    if served.model:
        line += f" {served.model}"
    if served.variant:
        line += f" on {served.variant} ({served.engine})"
    if served.reason:
        line += f", {served.reason.text}"
    line += f" | wait {duration(served.wait_seconds)}"
    if served.first_token_seconds is not None:
        line += f", first token {duration(served.first_token_seconds)}"
    line += f", total {duration(served.total_seconds)}"
    if served.prompt_tokens or served.output_tokens:
        cached = f" ({served.cached_tokens} cached)" if served.cached_tokens else ""
        line += f" | {served.prompt_tokens} in{cached}, {served.output_tokens} out"
    if served.tools_dropped:
        line += " | tools dropped"
    if served.client:
        line += f" | key {served.client}"
    if served.cause:
        line += f" | {served.cause}"
    return line
