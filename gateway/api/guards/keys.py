"""Who is calling, and how much each key may ask for."""

import hashlib
import hmac
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gateway.config.schema import ApiKey
from gateway.errors import Code, GatewayError


@dataclass
class Client:
    """One key's holder, with counts that outlive a reload."""

    key: ApiKey
    name: str
    running: int = 0
    recent: deque[float] = field(default_factory=deque)  # when each request in the period began

    def enter(self, now: float) -> None:
        """Counts a request in, or refuses it. A refused request uses up nothing."""
        if self.key.concurrency is not None and self.running >= self.key.concurrency:
            raise self._over("concurrency", f"{self.key.concurrency} at once", retry_seconds=1)
        if rate := self.key.rate:
            while self.recent and self.recent[0] <= now - rate.seconds:
                self.recent.popleft()
            if len(self.recent) >= rate.requests:
                wait = self.recent[-rate.requests] + rate.seconds - now
                raise self._over("rate", f"{rate.requests} in {rate.seconds:g} s", wait)
            self.recent.append(now)
        self.running += 1

    def leave(self) -> None:
        self.running -= 1

    def _over(self, setting: str, limit: str, retry_seconds: float) -> GatewayError:
        return GatewayError(
            Code.RATE_LIMIT_EXCEEDED,
            f"The key '{self.name}' is at its limit of requests: {limit}. "
            f"Try again later, or raise its `{setting}` in server.api_keys.",
            retry_seconds=retry_seconds,
        )


class Keyring:
    def __init__(self) -> None:
        self._clients: dict[bytes, Client] = {}

    def update(self, keys: Sequence[ApiKey]) -> None:
        """Takes up new settings. A key that stays keeps its counts."""
        previous, self._clients = self._clients, {}
        for number, key in enumerate(keys, start=1):
            digest, name = _digest(key.key.encode()), key.name or f"key{number}"
            client = self._clients[digest] = previous.get(digest) or Client(key, name)
            client.key, client.name = key, name

    def identify(self, headers: Mapping[bytes, bytes]) -> Client:
        # Some Anthropic clients send both headers, one of them a placeholder: either may match.
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        bearer = token if scheme.lower() == b"bearer" else b""
        offered = [text for text in (bearer, headers.get(b"x-api-key", b"")) if text.strip()]
        for text in offered:
            if client := self._holder(text):
                return client
        raise GatewayError(
            Code.INVALID_API_KEY,
            "The API key is not one of this server's. Check it against server.api_keys."
            if offered
            else "An API key is needed. Send 'Authorization: Bearer KEY' or 'x-api-key: KEY'.",
        )

    def _holder(self, text: bytes) -> Client | None:
        # Digests are equally long and every one is compared, so timing tells nothing about a key.
        offered, holder = _digest(text), None
        for digest, client in self._clients.items():
            if hmac.compare_digest(digest, offered):
                holder = client
        return holder


def _digest(key: bytes) -> bytes:
    # A key read from a file often ends in a newline, which no header could carry.
    return hashlib.blake2s(key.strip()).digest()
