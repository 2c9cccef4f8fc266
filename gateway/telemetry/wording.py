"""The journal in plain words, for the log and the status page."""

from typing import Literal, TypeAlias

from gateway.runtime.events import Changed, Event, FailedOver, Notice, Served, Shifted

Level: TypeAlias = Literal["info", "warning"]

_VERBS = {"starting": "is starting", "waking": "is waking", "slept": "fell asleep"}


def describe(event: Event) -> tuple[Level, str]:
    """How much an entry matters, and one line that tells it."""
    match event:
        case Served():
            return "info" if event.outcome in ("ok", "cancelled") else "warning", _request(event)
        case Changed():
            took = "" if event.seconds is None else f" in {duration(event.seconds)}"
            verb = _VERBS.get(event.what, event.what)
            return (
                "warning" if event.what in ("failed", "died") else "info",
                f"{event.model}: {event.variant} ({event.engine}) {verb}{took}: "
                f"{event.reason.text}",
            )
        case Shifted():
            return (
                "info",
                f"{event.model}: shifted from {event.source} to {event.target}: "
                f"{event.reason.text}",
            )
        case FailedOver():
            remedy = "continuing its answer" if event.continued else "sending it again"
            return (
                "warning",
                f"{event.model}: {event.variant} ({event.engine}) failed request {event.id}, "
                f"{remedy}: {event.cause}",
            )
        case Notice():
            return event.level, event.message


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
