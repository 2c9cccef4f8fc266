"""Which ready replica gets a request: the gear of a device, or where its prompt is cached.

Engines on one device share it, so splitting the load between them adds nothing, and choosing for
each request alone sticks to the single-user engine. Each device group therefore has one gear: the
best replica for its whole load, with hysteresis.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from operator import itemgetter

from msgspec import Struct

from gateway.scheduling.eligibility import Need
from gateway.scheduling.fitting import band_of
from gateway.scheduling.latency_model import Work
from gateway.scheduling.replica import ReplicaState
from gateway.scheduling.types import Reason, ReplicaId, Role, Shift, State, Why

# A rival must be this much faster. It is above the noise of a prediction, and well below the
# 10% within which the gateway should match the best engine.
MARGIN = 0.04
# A shift that leaves answers behind splits the device until they end, and users who pause can
# cause one every few requests. So each such shift up makes the next shift down harder, as routers
# damp a flapping route. The first is free, they fade over about 50 answers, and an engine that is
# far better for the lower load gets it regardless. Chosen in simulation.
FREE_FLAPS = 1.2
MARGIN_PER_FLAP = 0.3
FLAP_FADING = 0.98
MAX_MARGIN = 0.25
# An engine with no prior is ranked as if it were this many standard deviations faster than it
# seems. So it takes a load, from the first request on, until it is shown to be slower there.
# Chosen in simulation: less leaves a better engine untried, and more tries worse ones for longer.
OPTIMISM = 0.9
# It may never run at that load, if its cache is full or the others are pinned elsewhere. Its
# uncertainty would then never fall, so optimism ends after this many rounds of requests.
OPTIMISTIC_ROUNDS = 8
# A measurement says something about concurrencies up to this many times as high.
MAX_EXTRAPOLATION = 2

RankKey = tuple[bool, bool, bool, float]

# Replicas predicted within this ratio of the best differ only by noise, so their counts decide.
ALIKE = 1.5
# A free slot may be this much slower than a wait, since the length of a wait is only a guess.
FREE_SLOT_MARGIN = 1.25

PINNED = Reason(Why.PINNED, "named in the request")
FAILOVER = Reason(Why.FAILOVER, "sent again after an engine failed it")
FALLBACK = Reason(Why.FALLBACK, "no other variant can serve it")
ONLY = Reason(Why.ONLY, "the only variant that can serve it")
LOADED = Reason(Why.LOADED, "the only variant loaded")
OVERFLOW = Reason(Why.OVERFLOW, "sooner here than on the busier device")
SIDE_TASK = Reason(Why.SIDE_TASK, "a side task uses what is loaded")
AFFINITY = Reason(Why.AFFINITY, "the conversation's prompt is cached here")
EXPLORE = Reason(Why.EXPLORE, "checking whether this variant is faster")
CALIBRATE = Reason(Why.EXPLORE, "measuring a variant whose speed is unknown")

# More conversations than any engine's cache holds, in about a megabyte.
MAX_CONVERSATIONS = 4096


class Gearbox:
    def __init__(self) -> None:
        self.groups: list[list[ReplicaState]] = []
        """Ready replicas, grouped by the devices that they share, best first."""
        self.has_choice = False
        """More than one is ready, so the load may change where a request goes."""
        self.load = 1
        """The load for which they were ranked."""
        self.optimistic: dict[ReplicaState, int] = {}
        """Gears that lead only through optimism, and the load for which they do."""
        self._engaged: dict[str, ReplicaState] = {}
        """By device. An entry stays after its replica stops, so that a swap counts as a shift."""
        self._shifted_at_load = 0
        self._flaps = 0.0
        self._optimistic_answers: Counter[tuple[ReplicaId, int]] = Counter()

    def regroup(self, replicas: Sequence[ReplicaState]) -> None:
        groups: list[tuple[frozenset[str], list[ReplicaState]]] = []
        for replica in replicas:
            if replica.state is State.READY and replica.spec.role is not Role.PINNED:
                devices = replica.devices
                joined = [group for group in groups if group[0] & devices]
                groups = [group for group in groups if not group[0] & devices]
                members = [member for group in joined for member in group[1]]
                groups.append((devices.union(*(g[0] for g in joined)), [*members, replica]))
        self.groups = [members for _, members in groups]
        self.has_choice = sum(map(len, self.groups)) > 1

    def rank(self, load: int) -> list[Shift]:
        rose, self.load = load > self.load, max(1, load)
        shifts = []
        self.optimistic.clear()
        for group, share in zip(self.groups, self._loads(), strict=True):
            device = min(group[0].devices, default="")
            engaged = self._engaged.get(device)
            if len(group) > 1:
                self._sort(group, share, engaged)
            if (best := group[0]) is not engaged and device:
                self._engaged.update(dict.fromkeys(best.devices, best))
                if engaged and engaged.name != best.name and not engaged.retired:
                    ranked = CALIBRATE if best in self.optimistic else fastest(share)
                    reason = ranked if engaged in group else _takeover_reason(best, engaged)
                    shifts.append(Shift(engaged.id, best.id, reason))
                    self._shifted_at_load = self.load
                    self._flaps += rose and engaged.occupancy.running > 0
        return shifts

    def answered(self) -> None:
        self._flaps *= FLAP_FADING
        for gear, load in self.optimistic.items():
            self._optimistic_answers[gear.id, band_of(load)] += 1

    def gears(self, among: Collection[ReplicaState]) -> list[ReplicaState]:
        """The best of these in each device group."""
        allowed = set(among)
        firsts = (next((r for r in group if r in allowed), None) for group in self.groups)
        return [replica for replica in firsts if replica]

    def would_shift_from(self, gear: ReplicaState) -> bool:
        """True if the gear's device group is busy, and more load would shift to an idle replica."""
        group = next((group for group in self.groups if group[0] is gear), ())
        if not any(replica.occupancy.running for replica in group):
            return False
        most = max(replica.forecast.slots for replica in group)
        top = min(group, key=lambda r: self._optimistic_key(r, most, MARGIN if r is gear else 0))
        return top is not gear and not top.occupancy.running

    def engaged(self) -> list[ReplicaState]:
        """Where an ordinary request goes."""
        return self.automatic() or [group[0] for group in self.groups]

    def automatic(self) -> list[ReplicaState]:
        return [group[0] for group in self.groups if group[0].spec.role is Role.AUTO]

    def _sort(self, group: list[ReplicaState], load: int, engaged: ReplicaState | None) -> None:
        margins = {r: self._margin(r) if r is engaged else 0.0 for r in group}
        group.sort(key=lambda r: _key(r, load, margins[r]))
        if not all(replica.spec.prior.speed for replica in group):
            gear = min(group, key=lambda r: self._optimistic_key(r, load, margins[r]))
            if gear is not group[0]:
                group.insert(0, group.pop(group.index(gear)))
                self.optimistic[gear] = load

    def _optimistic_key(self, replica: ReplicaState, load: int, margin: float) -> RankKey:
        """Its sort key, taking it to be faster than predicted if it has no prior."""
        spent = self._optimistic_answers[replica.id, band_of(load)] >= OPTIMISTIC_ROUNDS * load
        if replica.spec.prior.speed or spent:
            return _key(replica, load, margin)
        forecast = replica.forecast
        factor = math.exp(-OPTIMISM * forecast.stddev(load))
        known, running = replica.latency_model.max_concurrency, forecast.admitted(load)
        if running > MAX_EXTRAPOLATION * known:
            # The engines that batch best are often the slowest alone. This far above what has been
            # measured, assume that the further requests cost it nothing.
            factor = min(factor, forecast.latency(known) / forecast.latency(running))
        return _key(replica, load, 1 - (1 - margin) * factor)

    def _margin(self, gear: ReplicaState) -> float:
        flaps = max(0.0, self._flaps - FREE_FLAPS)
        if self.load < self._shifted_at_load:
            return min(MAX_MARGIN, MARGIN + MARGIN_PER_FLAP * flaps)
        if flaps and self.load == 2 and not gear.spec.prior.stated:
            # A second user who comes and goes never stays long enough for a trial. So the gear
            # keeps both users until its speed for two has been measured.
            return min(MAX_MARGIN, max(MARGIN, gear.forecast.stddev(2)))
        return MARGIN

    def _loads(self) -> list[int]:
        """The load, divided among the device groups by their throughput."""
        if len(self.groups) == 1 or all(len(group) == 1 for group in self.groups):
            return [self.load] * len(self.groups)
        rates = [
            (group[0].spec.role is Role.AUTO) / min(r.forecast.delay(self.load) for r in group)
            for group in self.groups
        ]
        total = sum(rates)
        return [max(1, round(self.load * rate / total)) if total else self.load for rate in rates]


def fastest(load: int) -> Reason:
    requests = "one request at a time" if load == 1 else f"{load} requests at once"
    return Reason(Why.FASTEST, f"fastest for {requests}")


def _takeover_reason(replica: ReplicaState, gone: ReplicaState) -> Reason:
    if replica.last_start and replica.ready_at >= gone.since:
        return replica.last_start.reason
    return Reason(Why.LOADED, f"{gone.name} is no longer serving")


def _key(replica: ReplicaState, load: int, margin: float) -> RankKey:
    delay = replica.forecast.delay(load) * (1 - margin)
    return replica.spec.role is Role.FALLBACK, replica.retired, replica.latency_model.unknown, delay


@dataclass(slots=True)
class RouteOptions:
    """Where one need can go. Valid until a replica changes state or the gears are ranked again."""

    candidates: list[ReplicaState]
    ready: frozenset[ReplicaState]
    gears: list[ReplicaState]
    reason: Reason
    by_speed: bool = False
    """Several variants are ready, so their ranking decides."""


def options_for(need: Need, candidates: list[ReplicaState], gearbox: Gearbox) -> RouteOptions:
    ready = [r for r in candidates if r.state is State.READY and r.context >= need.min_context]
    if need.pin is not None:
        return RouteOptions(candidates, frozenset(ready), ready, PINNED)
    by_speed = False
    if need.avoid:
        reason = FAILOVER
    elif candidates[0].spec.role is Role.FALLBACK:
        reason = FALLBACK
    elif len({replica.name for replica in candidates}) == 1:
        reason = ONLY
    elif len({replica.name for replica in ready}) == 1:
        reason = LOADED
    else:
        reason, by_speed = fastest(gearbox.load), True
    return RouteOptions(candidates, frozenset(ready), gearbox.gears(ready), reason, by_speed)


def has_slot(replica: ReplicaState, *, pinned: bool) -> bool:
    """A pinned request may fill every slot, which is how `bench` measures past the useful limit."""
    running = replica.occupancy.running
    if pinned:
        return running < replica.forecast.slots
    if running and replica.occupancy.cache_full:
        return False
    return running < replica.forecast.admitted(running + 1)


def soonest(gears: Sequence[ReplicaState], waiting: int, *, pinned: bool) -> ReplicaState | None:
    """The gear that would finish a request soonest, or `None` if the request should wait.

    Taking a slow device's slot shortens the whole queue, so it is weighed against the wait of the
    last request in the queue and not of the first.
    """
    if len(gears) == 1:
        return gears[0] if has_slot(gears[0], pinned=pinned) else None
    free: list[tuple[float, int, ReplicaState]] = []
    full_rate, full_latency = 0.0, math.inf
    for gear in gears:
        load = gear.occupancy.in_flight
        if has_slot(gear, pinned=pinned):
            free.append((gear.forecast.latency(load + 1), load, gear))
        else:
            latency = gear.forecast.latency(load)
            full_rate += gear.occupancy.running / latency
            full_latency = min(full_latency, latency)
    if not free:
        return None
    seconds, _, best = min(free, key=itemgetter(0))
    if full_rate and seconds > FREE_SLOT_MARGIN * full_latency + max(1, waiting) / full_rate:
        return None
    alike = [entry for entry in free if entry[0] <= seconds * ALIKE and entry[2].name == best.name]
    if len(alike) == 1:
        return best
    return min(alike, key=lambda entry: (entry[1], entry[2].occupancy.used_at))[2]


def is_overflow(replica: ReplicaState, gears: Sequence[ReplicaState]) -> bool:
    """True if a variant that is faster for a lone request is busy."""
    alone = replica.forecast.latency(1)
    return any(
        gear.name != replica.name and gear.occupancy.running and gear.forecast.latency(1) < alone
        for gear in gears
    )


class CachedPrompt(Struct):
    """Where a conversation's prompt is cached."""

    replica: ReplicaState
    ready_at: float
    """Identifies the run of the engine, since a later run has an empty cache."""
    tokens: int
    lost_seconds: float = 0.0
    """What staying has cost so far. Without it, a long prompt would pin a chat for good."""


class Affinity:
    def __init__(self) -> None:
        self._prompts: OrderedDict[int, CachedPrompt] = OrderedDict()

    def get(self, conversation: int | None) -> CachedPrompt | None:
        cached = None if conversation is None else self._prompts.get(conversation)
        return cached if cached and cached.ready_at == cached.replica.ready_at else None

    def remember(self, conversation: int, replica: ReplicaState, tokens: int) -> None:
        cached = self.get(conversation)
        if cached and cached.replica is replica:
            cached.tokens = tokens
        else:
            self._prompts[conversation] = CachedPrompt(replica, replica.ready_at, tokens)
        self._prompts.move_to_end(conversation)
        if len(self._prompts) > MAX_CONVERSATIONS:
            self._prompts.popitem(last=False)


def worth_staying(cached: CachedPrompt, gear: ReplicaState, work: Work, load: int) -> bool:
    """Rent or buy: moving costs one prefill, and staying costs a little on every turn."""
    warm = Work(work.prompt, work.output, min(cached.tokens, work.prompt))
    here = cached.replica.occupancy.running + 1
    staying = cached.replica.forecast.seconds(warm, here)
    if cached.replica.devices & gear.devices:
        # Time on a shared device is taken from everyone on it, so compare device time.
        there = gear.forecast.admitted(load)
        lost = staying / here - gear.forecast.seconds(warm, there) / there
    else:
        lost = staying - gear.forecast.seconds(warm, gear.occupancy.running + 1)
    saved = gear.forecast.first_token_seconds(work) - gear.forecast.first_token_seconds(warm)
    cached.lost_seconds = max(0.0, cached.lost_seconds + lost)
    return cached.lost_seconds < saved
