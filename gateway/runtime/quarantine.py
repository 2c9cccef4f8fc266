"""Keeps one poisonous request from bringing down every engine in turn.

When an engine dies, every request aboard is a suspect. Suspects go back one at a time, each
until its first token, so that a second death points at one of them. What is known of a request
outlasts it for a while, because the client's SDK is about to send it again.
"""

import asyncio
import hashlib
from collections.abc import Hashable
from time import monotonic
from typing import NamedTuple
from weakref import WeakValueDictionary

import msgspec

from gateway.errors import Code, GatewayError

QUARANTINE_SECONDS = 600.0


class Record(NamedTuple):
    deaths: int
    guilty: bool
    until: float


class Quarantine:
    def __init__(self) -> None:
        self._turnstiles: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()
        self._records: dict[bytes, Record] = {}

    async def line_up(self, line: Hashable, patience_seconds: float) -> asyncio.Lock | None:
        """Wait behind the suspects in this line. Gives the lock to release, if it came in time."""
        turnstile = self._turnstiles.setdefault(line, asyncio.Lock())
        try:
            async with asyncio.timeout(patience_seconds):
                await turnstile.acquire()
        except TimeoutError:
            return None
        return turnstile

    def remember(self, model: str, content: object, deaths: int, *, guilty: bool) -> None:
        until = monotonic() + QUARANTINE_SECONDS
        self._records[_fingerprint(model, content)] = Record(deaths, guilty, until)

    def check(self, model: str, content: object) -> int:
        """Refuse a culprit. For any other request, the deaths that it is known to have seen."""
        if not self._records:
            return 0
        now = monotonic()
        self._records = {key: each for key, each in self._records.items() if each.until > now}
        record = self._records.get(_fingerprint(model, content))
        if record and record.guilty:
            raise GatewayError(
                Code.ENGINE_UNAVAILABLE,
                f"Engines keep dying on this very request, so it is refused for another "
                f"{record.until - now:.0f} s. The cause is in the engine's log.",
            )
        return record.deaths if record else 0


def _fingerprint(model: str, content: object) -> bytes:
    return hashlib.sha256(msgspec.json.encode([model, content])).digest()
