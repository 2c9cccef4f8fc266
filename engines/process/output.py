"""What an engine prints: kept in a rotating log, and recently in memory."""

import logging
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import IO

from engines import redaction

log = logging.getLogger(__name__)

LOG_BYTES = 10 * 2**20
OLD_LOGS = 2
RECENT_BYTES = 512 * 2**10  # Ten times what llama-server or vLLM prints while it starts.
_LINE_BYTES = 2**16
_CAUSE_LINES = 40  # Not counting the indented ones of a traceback. Older errors are not the cause.

# ECMA-48: control sequences such as colours, strings such as links, shorter escapes, and controls.
_TERMINAL_CODE = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*|\x1b[ -/]*[0-~]|[\x00-\x08\x0e-\x1f\x7f]"
)
# What vLLM and llama.cpp put before a message: the process, level, time and place in the source.
_PREAMBLE = re.compile(
    r"^(\(\w+ pid=\d+\) ?)?([A-Z]+ [\d-]+ [\d:]+ \[[^\]]*\] ?)?(\d+\.\d+\.\d+\.\d+ )?"
)
_ERROR = re.compile(
    r"^(E |[\w.]*(Error|Exception)\b)|\b(error|fatal|failed|unable to|out of memory)\b", re.I
)
# These follow every failure, and say only that there was one.
_GENERIC = re.compile(r"See root cause above|exiting due to|\[\.\.\.\]$")
_IDLE = b"all slots are idle"  # Its answer to every poll, which would bury the rest.
_NOTICE = (
    "Gearshift: it now serves requests, which its output may quote. So only known signs of "
    f"trouble are kept from here on, unless {redaction.SWITCH}=off.\n"
)


class Output:
    def __init__(self, log_file: Path) -> None:
        self.log_file = log_file
        self.lines = 0
        """How many it has printed, apart from those that log a health check."""
        self._recent = bytearray()
        self._in_a_gap = False
        self._redacts = False

    def drain(self, pipe: IO[bytes]) -> None:
        """Read to the end. Blocks. An engine stalls if its pipe fills, so nothing may stop this."""
        unfinished = b""
        with pipe:
            while data := os.read(pipe.fileno(), _LINE_BYTES):
                lines = (unfinished + data).splitlines(keepends=True)
                whole = data.endswith((b"\n", b"\r")) or len(lines[-1]) > _LINE_BYTES
                unfinished = b"" if whole else lines.pop()
                self.lines += sum(b"GET /" not in line for line in lines)
                self.write(b"".join(line for line in lines if _IDLE not in line))
        self.write(unfinished)

    def begin_serving(self) -> None:
        """Call before the first client's request. Only later output can explain a later death."""
        if redaction.is_on():
            self.write(_NOTICE.encode())
            self._redacts = True
        self._recent.clear()

    def write(self, data: bytes) -> None:
        if self._redacts:
            data = _signs_in(data)
        if not data:
            return
        self._recent += data
        del self._recent[:-RECENT_BYTES]
        try:
            self._append(data)
        except OSError as error:
            if not self._in_a_gap:
                log.warning(
                    "Cannot write %s: %s. The engine goes on, and its log will have a gap.",
                    self.log_file,
                    error.strerror,
                )
            self._in_a_gap = True
        else:
            self._in_a_gap = False

    def text(self) -> str:
        """What it has printed lately, or since `begin_serving`."""
        return _TERMINAL_CODE.sub("", self._recent.decode(errors="replace"))

    def ran_out_of_memory(self) -> bool:
        return redaction.OUT_OF_MEMORY.search(self.text()) is not None

    def cause(self) -> str:
        """The few lines that most likely say why it failed."""
        # The first error is the root of those that follow.
        chosen = self.errors()[:3] or self._last_lines()[-2:]
        return " | ".join(line.removeprefix("E ")[:400] for line in chosen)

    def errors(self) -> list[str]:
        lines = dict.fromkeys(self._last_lines())
        return [line for line in lines if _ERROR.search(line) and not _GENERIC.search(line)]

    def _last_lines(self) -> list[str]:
        lines = [_PREAMBLE.sub("", line).rstrip() for line in self.text().splitlines()]
        return [line for line in lines if line and not line[0].isspace()][-_CAUSE_LINES:]

    def _append(self, data: bytes) -> None:
        # Opening it each time survives the file's deletion, and another writer's rotation.
        self.log_file.parent.mkdir(parents=True, exist_ok=True)
        with open(self.log_file, "ab", opener=_privately) as file:
            file.write(data)
            full = file.tell() >= LOG_BYTES
        if full:
            names = [self.log_file, *(Path(f"{self.log_file}.{n + 1}") for n in range(OLD_LOGS))]
            for age in reversed(range(OLD_LOGS)):
                with suppress(FileNotFoundError):
                    names[age].replace(names[age + 1])


def as_plain_text(output: str) -> str:
    """As a terminal would leave it: without its codes, and each progress bar as last drawn."""
    lines = _TERMINAL_CODE.sub("", output).split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)


def _signs_in(data: bytes) -> bytes:
    found = map(redaction.signs, data.decode(errors="replace").splitlines())
    return "".join(f"{', '.join(signs)}\n" for signs in found if signs).encode()


def _privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
