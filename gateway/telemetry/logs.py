"""Events for people to read: the log on standard error, and the console's recent history."""

import asyncio
import json
import logging
import os
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, TypeAlias

import msgspec

from engines import redaction
from gateway.runtime.events import (
    Changed,
    Event,
    FailedOver,
    Notice,
    Paused,
    Resumed,
    Served,
    Shifted,
)

_event_log = logging.getLogger("gateway.journal")  # JSON logs show this name

_LEVELS = {"info": logging.INFO, "warning": logging.WARNING}
_DIM, _YELLOW, _RED = 2, 33, 31  # ANSI's codes
_COLOURS = {logging.WARNING: _YELLOW, logging.ERROR: _RED, logging.CRITICAL: _RED}

Level: TypeAlias = Literal["info", "warning"]

# Our own messages quote no request, and these libraries never see one's body.
_TRUSTED_LOGGERS = {"gateway", "engines", "uvicorn", "huggingface_hub", "filelock"}

_VERBS = {"starting": "is starting", "waking": "is waking", "slept": "fell asleep"}


def configure(level: str, format: Literal["text", "json"]) -> None:
    """Send every logger's records to standard error. Calling it again replaces the settings."""
    colour = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    _handler.setFormatter(_Json() if format == "json" else _Text(colour))
    threshold = logging.getLevelNamesMapping()[level.upper()]
    # Below `warning`, libraries log URLs, headers and bodies, which hold keys and prompts.
    logging.root.setLevel(max(threshold, logging.WARNING))
    logging.root.addHandler(_handler)
    for package in ("gateway", "engines"):
        logging.getLogger(package).setLevel(threshold)
    logging.captureWarnings(True)
    threading.excepthook = _log_uncaught


def log_event(event: Event) -> None:
    """Events are written together on the loop's next iteration, so no reply waits for them."""
    if not _handler.events:
        asyncio.get_running_loop().call_soon(_handler.flush)
    _handler.events.append(event)


def _log_uncaught(failure: threading.ExceptHookArgs) -> None:
    logging.getLogger(__name__).error("A thread failed", exc_info=failure.exc_value)


def _message(record: logging.LogRecord) -> str:
    if record.name.partition(".")[0] in _TRUSTED_LOGGERS:
        return record.getMessage()
    place = f"{record.name}, at {record.filename}:{record.lineno}, reported a problem"
    return redaction.redacted(place, record.getMessage())


def _traceback(error: BaseException | None) -> str:
    """As Python prints it, but each exception's message is redacted."""
    lines: list[str] = []
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        summary = redaction.redacted(type(error).__name__, str(error))
        frames = traceback.format_tb(error.__traceback__)
        heading = ["Traceback (most recent call last):\n"] if frames else []
        lines[:0] = [*heading, *frames, f"{summary}\n"]
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else [None]
        error = members[0] or error.__cause__ or error.__context__
    return "".join(lines).rstrip()


class _Record(logging.LogRecord):
    """Only what the formatters read. A whole record looks up its thread, process and file."""

    name, args, exc_info = _event_log.name, None, None

    def __init__(self, level: int, text: str, event: Event) -> None:
        self.levelno, self.levelname = level, logging.getLevelName(level)
        self.msg, self.event, self.created = text, event, time.time()


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up for each line, since progress bars replace it while they run."""

    def __init__(self) -> None:
        super().__init__()
        self.events: deque[Event] = deque()
        """Not written yet."""

    def emit(self, record: logging.LogRecord) -> None:
        self.flush()
        self._write([record])

    def flush(self) -> None:
        records = []
        self.acquire()
        try:
            while self.events:
                name, text = describe(event := self.events.popleft())
                if _event_log.isEnabledFor(level := _LEVELS[name]):
                    records.append(_Record(level, text, event))
            if records:
                self._write(records)
        finally:
            self.release()

    def _write(self, records: Sequence[logging.LogRecord]) -> None:
        try:
            sys.stderr.write("\n".join(map(self.format, records)) + "\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(records[0])


_handler = _Stderr()


class _Text(logging.Formatter):
    def __init__(self, colour: bool) -> None:
        super().__init__()
        self._colour = colour

    def format(self, record: logging.LogRecord) -> str:
        clock, level = _local_time(int(record.created)), f"{record.levelname.lower():<7}"
        if self._colour:
            clock = f"\x1b[{_DIM}m{clock}\x1b[0m"
            level = f"\x1b[{_COLOURS.get(record.levelno, _DIM)}m{level}\x1b[0m"
        line = f"{clock} {level} {printable(_message(record).rstrip())}"
        if record.exc_info:
            # Indented, so that nothing in an exception's text can pass for a line of the log.
            for part in _traceback(record.exc_info[1]).split("\n"):
                line += f"\n    {printable(part)}"
        return line


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": f"{_utc_time(int(record.created))}.{int(record.created % 1 * 1000):03d}Z",
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": _message(record),
        }
        if event := getattr(record, "event", None):
            fields |= msgspec.to_builtins(event)
        if record.exc_info:
            fields["exception"] = _traceback(record.exc_info[1])
        # Unlike msgspec, this escapes everything outside printable ASCII.
        return json.dumps(fields)


@lru_cache(maxsize=1)
def _local_time(second: int) -> str:
    return time.strftime("%H:%M:%S", time.localtime(second))


@lru_cache(maxsize=1)
def _utc_time(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


def describe(event: Event) -> tuple[Level, str]:
    """An event's log level, and one line that describes it."""
    match event:
        case Served():
            return "info" if event.outcome in ("ok", "cancelled") else "warning", _request(event)
        case Changed():
            took = "" if event.seconds is None else f" in {duration(event.seconds)}"
            text = f"{_variant(event)} {_VERBS.get(event.what, event.what)}{took}"
            failed = event.what in ("failed", "died")
            return "warning" if failed else "info", f"{text}: {event.reason.text}"
        case Shifted():
            text = f"{event.model}: shifted from {event.source} to {event.target}"
            return "info", f"{text}: {event.reason.text}"
        case FailedOver():
            remedy = "continuing its answer" if event.continued else "sending it again"
            text = f"{_variant(event)} failed request {event.id}"
            return "warning", f"{text}, {remedy}: {event.cause}"
        case Paused():
            text = f"{_variant(event)} paused request {event.id} after {event.output_tokens} tokens"
            return "info", f"{text}: {event.reason.text}"
        case Resumed():
            text = f"{_variant(event)} resumed request {event.id} after {duration(event.seconds)}"
            moved = "" if event.source == event.variant else f", moved from {event.source}"
            return "info", text + moved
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


def _variant(event: Changed | FailedOver | Paused | Resumed) -> str:
    return f"{event.model}: {event.variant} ({event.engine})"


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
    if served.trace_id:
        line += f" | trace {served.trace_id}"
    if served.cause:
        line += f" | {served.cause}"
    return line
