"""The holders of API keys: what each may do, and what it has used."""

import asyncio
import hashlib
import hmac
import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from math import ceil

from msgspec.structs import asdict, replace

from gateway.config.schema import ApiKey, Config
from gateway.errors import Code, GatewayError, suggest
from gateway.library.records import untagged
from gateway.runtime.events import Event, EventBus, Served
from gateway.runtime.key_store import Counts, KeyStore, KeyUsage, Spent
from gateway.runtime.quota import Quota
from gateway.runtime.status import KeyStatus, QuotaStatus
from gateway.runtime.tasks import in_thread

_STORED_RUNS = 100  # so a restart brings a `rate` at most 1% nearer its limit


class ApiClient:
    """The holder of one API key."""

    def __init__(self, key: ApiKey, name: str, spent: Spent) -> None:
        self.running = 0
        self.recent = deque(began for began, count in spent.requests for _ in range(count))
        """When each request in the period of its `rate` began."""
        self.quota: Quota | None = None
        self._spent = spent
        self.configure(key, name)

    def configure(self, key: ApiKey, name: str) -> None:
        self.key, self.name = key, name
        if key.tokens and self.quota:  # Running requests hold it, and get the new limit too.
            self.quota.name, self.quota.limit = name, key.tokens
        else:
            self.quota = Quota(name, key.tokens, self._spent) if key.tokens else None
        self._granted: tuple[Mapping[str, str], Mapping[str, str]] | None = None

    def names(self, config: Config) -> Mapping[str, str]:
        """The part of `config.names` that it may use. A model brings its other names with it."""
        if self.key.models is None:
            return config.names
        if not self._granted or self._granted[0] is not config.names:
            allows = _pattern(self.key.models).fullmatch
            granted = {n: model for n, model in config.names.items() if allows(n) or allows(model)}
            self._granted = config.names, granted
        return self._granted[1]

    def enter(self, now: float) -> None:
        """Counts a new request, or refuses it. A refused request uses up nothing."""
        if self.key.concurrency is not None and self.running >= self.key.concurrency:
            raise self._over("concurrency", f"{self.key.concurrency} at once", retry_seconds=1)
        if rate := self.key.rate:
            # One is in the future if the clock has been put back.
            while self.recent and not now - rate.seconds < self.recent[0] <= now:
                self.recent.popleft()
            if len(self.recent) >= rate.requests:
                wait = self.recent[-rate.requests] + rate.seconds - now
                raise self._over("rate", f"{rate.requests} in {rate.seconds:g} s", wait)
            self.recent.append(now)
        self.running += 1

    def leave(self) -> None:
        self.running -= 1

    def spent(self) -> Spent:
        """A copy, to store."""
        total = len(self.recent)
        step = ceil(total / _STORED_RUNS) or 1
        runs = [(self.recent[end - 1], min(step, end)) for end in range(total, 0, -step)]
        return Spent(self._spent.since, self._spent.tokens, runs[::-1])

    def _over(self, setting: str, limit: str, retry_seconds: float) -> GatewayError:
        return GatewayError(
            Code.RATE_LIMIT_EXCEEDED,
            f"The key '{self.name}' is at its limit of requests: {limit}. "
            f"Try again later, or raise its `{setting}` in server.api_keys.",
            retry_seconds=retry_seconds,
        )


class Keyring:
    def __init__(self, events: EventBus) -> None:
        self._events = events
        self._store = KeyStore()
        self._saved = self._store.load()
        self._saving = asyncio.Lock()
        self._counts = deepcopy(self._saved.counts)
        self._keys: Sequence[ApiKey] = ()
        self._clients: dict[bytes, ApiClient] = {}
        self._ever: dict[bytes, ApiClient] = {}
        """Withdrawn keys too, since their answers finish, and they may come back."""
        events.subscribe(self._count)

    def update(self, keys: Sequence[ApiKey]) -> None:
        """Applies the settings, if they are new."""
        if keys is self._keys:
            return
        self._keys, self._clients = keys, {}
        for number, key in enumerate(keys, start=1):
            digest, name = _digest(key.key.encode()), key.name or f"key{number}"
            if digest in self._ever:
                self._ever[digest].configure(key, name)
            else:
                spent = deepcopy(self._saved.spent.get(_stored_as(digest), Spent()))
                self._ever[digest] = ApiClient(key, name, spent)
            self._clients[digest] = self._ever[digest]
            self._counts.setdefault(name, Counts())

    def holder(self, key: bytes) -> ApiClient | None:
        # Digests are equally long and every one is compared, so timing tells nothing about a key.
        offered, holder = _digest(key), None
        for digest, client in self._clients.items():
            if hmac.compare_digest(digest, offered):
                holder = client
        return holder

    def warn_of_unknown_models(self, config: Config) -> None:
        """It is no mistake to refuse, since the model may yet come to the library."""
        self.update(config.server.api_keys)
        for client in self._clients.values():
            for wanted in client.key.models or ():
                if not any(map(_pattern([wanted]).fullmatch, config.names)):
                    self._events.warn(
                        f"The key '{client.name}' has `{wanted}` in its `models`, and there is no "
                        f"such model; {suggest(wanted, config.names)}"
                    )

    def statuses(self, config: Config) -> list[KeyStatus]:
        self.update(config.server.api_keys)
        by_name: dict[str, list[ApiClient]] = {}
        for client in self._clients.values():
            by_name.setdefault(client.name, []).append(client)
        return [
            KeyStatus(
                name=name,
                running=sum(client.running for client in clients),
                quotas=[_quota_status(client.quota) for client in clients if client.quota],
                **asdict(_copy(self._counts[name])),
            )
            for name, clients in by_name.items()
        ]

    @property
    def problems(self) -> list[str]:
        return [self._store.problem] if self._store.problem and self._keys else []

    async def save(self, *, last: bool = False) -> None:
        """Writes only if something has changed. The `last` save also restores a lost file."""
        async with self._saving:
            saved, changed = self._saved, KeyUsage()
            for name, counts in self._counts.items():
                if counts != saved.counts.get(name, Counts()):
                    changed.counts[name] = _copy(counts)
            for digest, client in self._ever.items():
                if (spent := client.spent()) != saved.spent.get(_stored_as(digest), Spent()):
                    changed.spent[_stored_as(digest)] = spent
            is_due = changed != KeyUsage() or (last and self._ever and saved != KeyUsage())
            if is_due and await in_thread(self._store.save, saved, changed):
                saved.counts |= changed.counts
                saved.spent |= changed.spent

    def _count(self, event: Event) -> None:
        if type(event) is not Served or (counts := self._counts.get(event.client)) is None:
            return
        outcome = str(event.outcome)
        counts.requests[outcome] = counts.requests.get(outcome, 0) + 1
        if event.ran:
            counts.prompt_tokens += event.prompt_tokens
            counts.cached_tokens += event.cached_tokens
            counts.output_tokens += event.output_tokens


def _copy(counts: Counts) -> Counts:
    return replace(counts, requests=dict(counts.requests))


def _quota_status(quota: Quota) -> QuotaStatus:
    return QuotaStatus(
        tokens=quota.limit.tokens,
        period=quota.limit.period,
        used_tokens=quota.used_tokens,
        renews_at=quota.renews_at,
    )


def _pattern(models: Iterable[str]) -> re.Pattern[str]:
    """Only `*` is a wildcard. As in a request, `:latest` makes no difference."""
    names = (re.escape(untagged(name)) for name in models)
    either = "|".join(names).replace(r"\*", ".*")
    return re.compile(f"(?:{either})(?::latest)?")


def _digest(key: bytes) -> bytes:
    # A key read from a file often ends in a newline, which no header could carry.
    return hashlib.blake2s(key.strip(), person=b"api key").digest()


def _stored_as(digest: bytes) -> str:
    return digest[:8].hex()
