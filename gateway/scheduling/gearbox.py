"""Which loaded engine should each device run? The best for the whole load, with hysteresis.

Engines on one device share it, so splitting a crowd between them adds nothing, and choosing for
each request alone sticks to the single-user engine. Each set of devices therefore has one gear.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence

from gateway.scheduling.runner import Runner
from gateway.scheduling.slowdown import band_of
from gateway.scheduling.types import Reason, ReplicaId, Role, Shift, State, Why

# A challenger must be this much faster. It is above the noise of a prediction, and well below the
# 10% within which the gateway should match the best engine.
MARGIN = 0.04
# A shift that leaves answers behind splits the device until they end, and users who pause can
# cause one every few requests. So each such shift up makes the next shift down harder, as routers
# damp a flapping route. The first is free, they fade over about 50 answers, and an engine that is
# far better for the lower load gets it regardless. Chosen in simulation.
FREE_FLAPS = 1.2
MARGIN_PER_FLAP = 0.3
FLAP_FADING = 0.98
MOST_MARGIN = 0.25
# An engine with no prior is ranked as if it were this many standard deviations faster than it
# seems. So it takes a load, from the first request on, until it is shown to be slower there.
# Chosen in simulation: less leaves a better engine untried, and more tries worse ones for longer.
OPTIMISM = 0.9
# It may never run at that load, if its cache is full or the others are pinned elsewhere. Its doubt
# would then never fall, so the benefit ends after this many rounds of requests.
HOPEFUL_ROUNDS = 8
# A measurement says something of crowds up to this many times as large.
REACH = 2

Standing = tuple[bool, bool, bool, float]

CALIBRATE = Reason(Why.EXPLORE, "measuring a variant whose speed is unknown")


class Gearbox:
    def __init__(self) -> None:
        self.lanes: list[list[Runner]] = []
        """Ready engines, grouped by the devices that they share, best first."""
        self.has_choice = False
        """More than one is ready, so the load may change where a request goes."""
        self.level = 1
        """The load for which they were ranked."""
        self.on_hope: dict[Runner, int] = {}
        """Gears that lead only by the benefit of the doubt, and the load for which they do."""
        self._engaged: dict[str, Runner] = {}
        """By device. It outlasts the engine, so that a swap is seen as a shift too."""
        self._shifted_at_level = 0
        self._flaps = 0.0
        self._answers_on_hope: Counter[tuple[ReplicaId, int]] = Counter()

    def regroup(self, runners: Sequence[Runner]) -> None:
        groups: list[tuple[frozenset[str], list[Runner]]] = []
        for runner in runners:
            if runner.state is State.READY and runner.variant.role is not Role.PINNED:
                devices = runner.devices
                joined = [group for group in groups if group[0] & devices]
                groups = [group for group in groups if not group[0] & devices]
                members = [member for group in joined for member in group[1]]
                groups.append((devices.union(*(g[0] for g in joined)), [*members, runner]))
        self.lanes = [members for _, members in groups]
        self.has_choice = sum(map(len, self.lanes)) > 1

    def rank(self, level: int) -> list[Shift]:
        rose, self.level = level > self.level, max(1, level)
        shifts = []
        self.on_hope.clear()
        for lane, load in zip(self.lanes, self._loads(), strict=True):
            device = min(lane[0].devices, default="")
            engaged = self._engaged.get(device)
            if len(lane) > 1:
                self._sort(lane, load, engaged)
            if (best := lane[0]) is not engaged and device:
                self._engaged.update(dict.fromkeys(best.devices, best))
                if engaged and engaged.name != best.name and not engaged.retired:
                    ranked = CALIBRATE if best in self.on_hope else fastest(load)
                    reason = ranked if engaged in lane else _took_over(best, engaged)
                    shifts.append(Shift(engaged.id, best.id, reason))
                    self._shifted_at_level = self.level
                    self._flaps += rose and engaged.occupancy.running > 0
        return shifts

    def answered(self) -> None:
        self._flaps *= FLAP_FADING
        for gear, load in self.on_hope.items():
            self._answers_on_hope[gear.id, band_of(load)] += 1

    def gears(self, among: Collection[Runner]) -> list[Runner]:
        """The best of these on each set of devices."""
        allowed = set(among)
        firsts = (next((r for r in lane if r in allowed), None) for lane in self.lanes)
        return [runner for runner in firsts if runner]

    def is_passing(self, gear: Runner) -> bool:
        """Whether a higher load would leave it, and a busy engine, for one that is idle."""
        lane = next((lane for lane in self.lanes if lane[0] is gear), ())
        if not any(runner.occupancy.running for runner in lane):
            return False
        most = max(runner.forecast.slots for runner in lane)
        top = min(lane, key=lambda r: self._hopeful(r, most, MARGIN if r is gear else 0))
        return top is not gear and not top.occupancy.running

    def engaged(self) -> list[Runner]:
        """Where an ordinary request goes."""
        return self.automatic() or [lane[0] for lane in self.lanes]

    def automatic(self) -> list[Runner]:
        return [lane[0] for lane in self.lanes if lane[0].variant.role is Role.AUTO]

    def _sort(self, lane: list[Runner], load: int, engaged: Runner | None) -> None:
        margin = self._margin(engaged) if engaged in lane else 0.0
        lane.sort(key=lambda r: _standing(r, load, margin if r is engaged else 0))
        if not all(runner.speed.prior.speed for runner in lane):
            gear = min(lane, key=lambda r: self._hopeful(r, load, margin if r is engaged else 0))
            if gear is not lane[0]:
                lane.insert(0, lane.pop(lane.index(gear)))
                self.on_hope[gear] = load

    def _hopeful(self, runner: Runner, load: int, margin: float) -> Standing:
        """Its standing, with the benefit of the doubt if it has no prior."""
        spent = self._answers_on_hope[runner.id, band_of(load)] >= HOPEFUL_ROUNDS * load
        if runner.speed.prior.speed or spent:
            return _standing(runner, load, margin)
        forecast = runner.forecast
        hope = math.exp(-OPTIMISM * forecast.doubt(load))
        known, running = runner.speed.largest_crowd, forecast.admitted(load)
        if running > REACH * known:
            # The engines that batch best are often the slowest alone. So far beyond what has been
            # measured, the further requests might cost it nothing.
            hope = min(hope, forecast.latency(known) / forecast.latency(running))
        return _standing(runner, load, 1 - (1 - margin) * hope)

    def _margin(self, gear: Runner) -> float:
        flaps = max(0.0, self._flaps - FREE_FLAPS)
        if self.level < self._shifted_at_level:
            return min(MOST_MARGIN, MARGIN + MARGIN_PER_FLAP * flaps)
        if flaps and self.level == 2 and not gear.speed.prior.stated:
            # A second user who comes and goes never stays long enough for a trial. So the gear is
            # measured by keeping them, rather than left each time on a guess.
            return min(MOST_MARGIN, max(MARGIN, gear.forecast.doubt(2)))
        return MARGIN

    def _loads(self) -> list[int]:
        """The level, divided among the lanes by how much each can do."""
        if len(self.lanes) == 1 or all(len(lane) == 1 for lane in self.lanes):
            return [self.level] * len(self.lanes)
        rates = [
            (lane[0].variant.role is Role.AUTO) / min(r.forecast.delay(self.level) for r in lane)
            for lane in self.lanes
        ]
        total = sum(rates)
        return [max(1, round(self.level * rate / total)) if total else self.level for rate in rates]


def fastest(load: int) -> Reason:
    crowd = "one request at a time" if load == 1 else f"{load} requests at once"
    return Reason(Why.FASTEST, f"fastest for {crowd}")


def _took_over(runner: Runner, gone: Runner) -> Reason:
    if runner.started_for and runner.ready_at >= gone.since:
        return runner.started_for
    return Reason(Why.LOADED, f"{gone.name} is no longer serving")


def _standing(runner: Runner, load: int, margin: float) -> Standing:
    delay = runner.forecast.delay(load) * (1 - margin)
    return runner.variant.role is Role.FALLBACK, runner.retired, runner.speed.unknown, delay
