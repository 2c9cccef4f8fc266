"""Reserves in Ray the GPUs that our engines use, and finds those that other jobs hold.

Ray grants some GPU, not a chosen one, and tells how many are free, not which. So both a
reservation and a survey ask for all that may be free, see which came, and give back the rest.
"""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from engines.errors import Fault, StartFailed
from engines.fit import Device
from gateway.cluster import ray_api

log = logging.getLogger(__name__)

GRANT_SECONDS = 30.0  # each grant starts a Python process
# In a change of gear one engine stops before the next starts, and no other job may take the GPU.
LINGER_SECONDS = 5.0
SETTLE_SECONDS = 2.0  # Ray's count lags behind a change
# One job may have left a GPU as another took its neighbour, which no count shows.
RESURVEY_SECONDS = 60.0


class GpuHolder:
    """An actor that only holds a GPU."""

    def gpu(self) -> str:
        return ray_api.gpu_held()

    def gpus_of_ray(self, count: int) -> list[str]:
        ray_api.restore_environment()
        return ray_api.gpus_of_ray(count)


@dataclass
class _Claim:
    users: set[object] = field(default_factory=set)
    handed_to: object = None
    """The user that reserves it in Ray by itself, so that we need no holder."""
    holder: Any = None
    released_at: float = 0.0


class Reservations:
    def __init__(self, member: ray_api.Member) -> None:
        self.names: Mapping[str, str | None] = {}
        """The device that each of Ray's GPUs is. One that Ray does not know needs no reserving."""
        self.member = member
        self._claims: dict[str, _Claim] = {}
        self._taken: set[str] = set()
        self._count: tuple[float, frozenset[str]] | None = None
        self._survey_at = -math.inf
        self._lock = asyncio.Lock()

    @property
    def taken(self) -> set[str]:
        """The devices that other jobs hold."""
        return {name for gpu in self._taken if (name := self.names.get(gpu))}

    async def hold(self, devices: Collection[str], user: object) -> None:
        """Reserve these until `release`, which must follow even if this raises `StartFailed`."""
        wanted = {gpu for gpu, name in self.names.items() if name in devices}
        if missed := await self._claim(wanted, user):
            names = " and ".join(sorted(str(self.names[gpu]) for gpu in missed))
            raise StartFailed(f"Another Ray job holds {names}.")

    async def hold_all_free(self, user: object) -> None:
        await self._claim(self.names.keys() - self._taken, user)

    async def hand_over(self, devices: Collection[str], user: object) -> None:
        """Free these in Ray, for a user that holds them and will ask Ray for them itself."""
        async with self._lock:
            claims = {self.names[gpu]: claim for gpu, claim in self._claims.items()}
            for device in devices:
                if (claim := claims.get(device)) is None:
                    raise StartFailed(f"Ray does not count {device}. Raise its node's --num-gpus.")
                if claim.handed_to:
                    raise StartFailed(f"Another engine that spans nodes has {device}.")
                holder, claim.holder, claim.handed_to = claim.holder, None, user
                await ray_api.kill(holder)

    def release(self, user: object) -> None:
        for claim in self._claims.values():
            if user in claim.users:
                claim.users.remove(user)
                claim.released_at = monotonic()
                if claim.handed_to is user:
                    claim.handed_to = None

    async def reconcile(self, free_gpus: float) -> None:
        """Give back unused GPUs, and find those that others hold. `free_gpus` is Ray's count."""
        if self._lock.locked():
            return
        async with self._lock:
            for gpu, claim in list(self._claims.items()):
                if not claim.users and monotonic() - claim.released_at > LINGER_SECONDS:
                    del self._claims[gpu]
                    if claim.holder:
                        await ray_api.kill(claim.holder)
            await self._acquire({gpu for gpu, claim in self._claims.items() if claim.users})

            count = (free_gpus, frozenset(self._claims))
            if self._count not in (None, count):
                self._survey_at = monotonic() + SETTLE_SECONDS
            self._count = count
            if monotonic() >= self._survey_at:
                known = self.taken
                await self._survey(int(free_gpus))
                for name in sorted(self.taken - known):
                    log.info("Another Ray job holds %s, so it is not on offer.", name)
                self._survey_at = monotonic() + RESURVEY_SECONDS

    async def close(self) -> None:
        claims, self._claims = self._claims, {}
        await asyncio.gather(*(ray_api.kill(c.holder) for c in claims.values() if c.holder))

    async def _claim(self, gpus: set[str], user: object) -> set[str]:
        async with self._lock:
            for gpu in gpus:
                self._claims.setdefault(gpu, _Claim()).users.add(user)
            return await self._acquire(gpus)

    async def _acquire(self, gpus: set[str]) -> set[str]:
        """Get a holder for each of these claims. Drops and returns those that got none."""
        held = {gpu for gpu, claim in self._claims.items() if claim.holder or claim.handed_to}
        if not (wanted := gpus - held):
            return set()
        holders = await self._request(len(self.names.keys() - held), wanted)
        for gpu, holder in holders.items():
            self._claims[gpu].holder = holder
        missed = wanted - holders.keys()
        for gpu in missed:
            del self._claims[gpu]
        self._taken = (self._taken - wanted) | missed
        return missed

    async def _survey(self, free_gpus: int) -> None:
        others = self.names.keys() - self._claims.keys()
        if 0 < free_gpus < len(others):
            holders = await self._request(free_gpus, others)
            await asyncio.gather(*map(ray_api.kill, holders.values()))
            self._taken = others - holders.keys()
        else:
            self._taken = set() if free_gpus else others

    async def _request(self, count: int, wanted: set[str]) -> dict[str, Any]:
        """Ask for `count` GPUs, and keep the holders of those wanted."""
        asked: list[Any] = []
        kept: dict[str, Any] = {}
        answers: list[asyncio.Task[None]] = []

        async def note(holder: Any) -> None:
            with suppress(Fault):
                if (gpu := await ray_api.call(holder.gpu)) in wanted:
                    kept[gpu] = holder

        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(GRANT_SECONDS):
                    for _ in range(count):
                        asked.append(await ray_api.spawn(GpuHolder, self.member, gpus=1))
                        answers.append(asyncio.create_task(note(asked[-1])))
                    for answer in asyncio.as_completed(answers):
                        await answer
                        if kept.keys() == wanted:
                            break
        finally:
            for task in answers:
                task.cancel()
            spare = [holder for holder in asked if all(holder is not k for k in kept.values())]
            await asyncio.gather(*map(ray_api.kill, spare))
        return kept


@asynccontextmanager
async def reserve(
    by_node: Mapping[str, Reservations], devices: Sequence[Device], until: ExitStack
) -> AsyncIterator[None]:
    """Start the engine within the block. Its GPUs stay reserved until `until` closes.

    An engine that spans nodes asks Ray for GPUs itself, and takes whichever it is given. So its
    own are freed for it, and while it starts we hold every other.
    """
    user, others = object(), object()
    shares: dict[Reservations, list[str]] = {}
    for device in devices:
        if device.node not in by_node:
            raise StartFailed(f"The node {device.node} has left the cluster.")
        shares.setdefault(by_node[device.node], []).append(device.name)
    for reservations, names in shares.items():
        until.callback(reservations.release, user)
        await reservations.hold(names, user)
    try:
        if len(shares) > 1:
            await asyncio.gather(
                *(reservations.hold_all_free(others) for reservations in by_node.values())
            )
            for reservations, names in shares.items():
                await reservations.hand_over(names, user)
        yield
    finally:
        for reservations in by_node.values():
            reservations.release(others)
