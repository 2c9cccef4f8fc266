"""Keeps one poisonous request from bringing down every engine in turn.

When an engine dies, every request aboard is a suspect. Suspects go back one at a time, each
until its first token, so that a second death points at one of them. That one is then refused
for a while, because the client's SDK is about to send it again.
"""

import asyncio
import hashlib
from collections import defaultdict
from time import monotonic

import msgspec

from gateway.errors import Code, GatewayError

QUARANTINE_SECONDS = 600.0


class Quarantine:
    def __init__(self) -> None:
        self._turnstiles: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._until: dict[bytes, float] = {}

    async def line_up(self, model: str, patience_seconds: float) -> asyncio.Lock | None:
        """Wait behind the model's other suspects. Gives the lock to release, if it came in time."""
        turnstile = self._turnstiles[model]
        try:
            async with asyncio.timeout(patience_seconds):
                await turnstile.acquire()
        except TimeoutError:
            return None
        return turnstile

    def add(self, model: str, content: object) -> None:
        self._until[_fingerprint(model, content)] = monotonic() + QUARANTINE_SECONDS

    def check(self, model: str, content: object) -> None:
        if not self._until:
            return
        now = monotonic()
        self._until = {key: until for key, until in self._until.items() if until > now}
        if until := self._until.get(_fingerprint(model, content)):
            raise GatewayError(
                Code.ENGINE_UNAVAILABLE,
                f"Engines keep dying on this very request, so it is refused for another "
                f"{until - now:.0f} s. The cause is in the engine's log.",
            )


def _fingerprint(model: str, content: object) -> bytes:
    return hashlib.sha256(msgspec.json.encode([model, content])).digest()
