"""What an engine prints: kept in a rotating log, and recently in memory."""

import logging
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import IO

log = logging.getLogger(__name__)

LOG_BYTES = 10 * 2**20
OLD_LOGS = 2
RECENT_BYTES = 512 * 2**10  # Ten times what llama-server or vLLM prints while it starts.
_LINE_BYTES = 2**16
_CAUSE_LINES = 40  # Not counting the indented ones of a traceback. Older errors are not the cause.

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# What vLLM and llama.cpp put before a message: the process, level, time and place in the source.
_PREAMBLE = re.compile(
    r"^(\(\w+ pid=\d+\) ?)?([A-Z]+ [\d-]+ [\d:]+ \[[^\]]*\] ?)?(\d+\.\d+\.\d+\.\d+ )?"
)
_ERROR = re.compile(
    r"^(E |[\w.]*(Error|Exception)\b)|\b(error|fatal|failed|unable to|out of memory)\b", re.I
)
# These follow every failure, and say only that there was one.
_GENERIC = re.compile(r"See root cause above|exiting due to|\[\.\.\.\]$")
# In the words of torch and C++, then of llama.cpp, vLLM and ExLlama.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfMemory|\bMemoryError|bad_alloc|(Cannot|can't) allocate memory"
    r"|cudaMalloc failed|(failed|unable) to allocate|OutOfDeviceMemory"
    r"|Free memory on device|No available memory for the cache|To serve at least one request"
    r"|Error in memory profiling|maximum number of tokens that can be stored in KV cache"
    r"|Available memory on node|Insufficient VRAM",
    re.I,
)

_STAMP = re.compile(rb"\d+\.\d\d\.\d{3}\.\d{3} ")
# llama-server's words, up to where it begins to quote.
_QUOTING = re.compile(
    rb'got exception: (\{.{0,40}"message":")?[a-zA-Z ]*'
    rb"|task id = \d+, error: Failed to parse|unparsed \S+ output"
)
_IDLE = b"all slots are idle"  # Its answer to every poll, which would bury the rest.


class Output:
    def __init__(self, log_file: Path) -> None:
        self.log_file = log_file
        self._recent = bytearray()
        self._in_a_gap = False

    def drain(self, pipe: IO[bytes]) -> None:
        """Read to the end. Blocks. An engine stalls if its pipe fills, so nothing may stop this."""
        redact, unfinished = Redactor(), b""
        with pipe:
            while data := os.read(pipe.fileno(), _LINE_BYTES):
                lines = (unfinished + data).splitlines(keepends=True)
                whole = data.endswith((b"\n", b"\r")) or len(lines[-1]) > _LINE_BYTES
                unfinished = b"" if whole else lines.pop()
                self.write(b"".join(map(redact, lines)))
        self.write(redact(unfinished))

    def write(self, data: bytes) -> None:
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
        """What it has printed lately, or since `forget`."""
        return _COLOUR.sub("", self._recent.decode(errors="replace"))

    def forget(self) -> None:
        self._recent.clear()

    def ran_out_of_memory(self) -> bool:
        return _OUT_OF_MEMORY.search(self.text()) is not None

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


def _privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


class Redactor:
    """Keeps prompts and answers out of the logs of engines that quote them in their errors."""

    def __init__(self) -> None:
        self._quoting = False

    def __call__(self, line: bytes) -> bytes:
        stamped = _STAMP.match(line) is not None
        if (self._quoting and not stamped) or _IDLE in line:
            return b""
        quote = _QUOTING.search(line)
        # A quotation may run over several lines; the next message is known by its time stamp.
        self._quoting = stamped and quote is not None
        return line[: quote.end()] + b" [...]\n" if quote else line
