"""The log: one line an event on standard error, as text for people or JSON for machines."""

import asyncio
import json
import logging
import os
import sys
import time
from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

import msgspec

from gateway.runtime.events import Event
from gateway.telemetry.wording import describe, printable

_journal = logging.getLogger("gateway.journal")

_LEVELS = {"info": logging.INFO, "warning": logging.WARNING}
_DIM, _YELLOW, _RED = 2, 33, 31  # ANSI's codes
_COLOURS = {logging.WARNING: _YELLOW, logging.ERROR: _RED, logging.CRITICAL: _RED}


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


def log_event(event: Event) -> None:
    """A journal listener. One turn's entries share a write, which no reply has to wait for."""
    if not _handler.events:
        asyncio.get_running_loop().call_soon(_handler.flush)
    _handler.events.append(event)


class _Record(logging.LogRecord):
    """Only what the formatters read. A whole record looks up its thread, process and file."""

    name, args, exc_info = _journal.name, None, None

    def __init__(self, level: int, text: str, event: Event) -> None:
        self.levelno, self.levelname = level, logging.getLevelName(level)
        self.msg, self.event, self.created = text, event, time.time()


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up for each line, since progress bars replace it while they run."""

    def __init__(self) -> None:
        super().__init__()
        self.events: deque[Event] = deque()
        """From the journal, and not written yet."""

    def emit(self, record: logging.LogRecord) -> None:
        self.flush()
        self._write([record])

    def flush(self) -> None:
        records = []
        self.acquire()
        try:
            while self.events:
                name, text = describe(event := self.events.popleft())
                if _journal.isEnabledFor(level := _LEVELS[name]):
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
        line = f"{clock} {level} {printable(record.getMessage().rstrip())}"
        if record.exc_info:
            # Indented, so that nothing in an exception's text can pass for a line of the log.
            for part in self.formatException(record.exc_info).split("\n"):
                line += f"\n    {printable(part)}"
        return line


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": f"{_utc_time(int(record.created))}.{int(record.created % 1 * 1000):03d}Z",
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if event := getattr(record, "event", None):
            fields |= msgspec.to_builtins(event)
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        # Unlike msgspec, this escapes everything outside printable ASCII.
        return json.dumps(fields)


@lru_cache(maxsize=1)
def _local_time(second: int) -> str:
    return time.strftime("%H:%M:%S", time.localtime(second))


@lru_cache(maxsize=1)
def _utc_time(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))
