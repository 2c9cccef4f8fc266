"""Keeps prompts and answers out of the logs of engines that quote them in their errors."""

import re

_STAMP = re.compile(rb"\d+\.\d\d\.\d{3}\.\d{3} ")
# llama-server's words, up to where it begins to quote.
_QUOTING = re.compile(
    rb'got exception: (\{.{0,40}"message":")?[a-zA-Z ]*'
    rb"|task id = \d+, error: Failed to parse|unparsed \S+ output"
)
_IDLE = b"all slots are idle"  # Its answer to every poll, which would bury the rest.


class Redactor:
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
