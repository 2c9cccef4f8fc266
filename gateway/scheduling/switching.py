"""Is it time to load a better engine? Rent or buy: when staying has cost as much as switching.

Waiting until the two are equal never costs more than twice what knowing the future would, and a
short burst never gets there. Switches that have paid make the next one come sooner.
"""

from collections import defaultdict

from engines.fit import Fit, NoFit
from gateway.scheduling.eligibility import candidates
from gateway.scheduling.fleet import Fleet
from gateway.scheduling.forecast import pace_of
from gateway.scheduling.lifecycle import COMING
from gateway.scheduling.placement import Plan
from gateway.scheduling.pool import Pool
from gateway.scheduling.regret import LEAST_GAIN, Purchase, Regret
from gateway.scheduling.runner import Runner
from gateway.scheduling.types import Reason, Role, State, Why
from gateway.scheduling.wishes import Force, Wish

# Stopping a process and seeing its memory return.
STOP_SECONDS = 1.5


class Switcher:
    def __init__(self, fleet: Fleet, pool: Pool) -> None:
        self._fleet, self._pool = fleet, pool
        self._regrets: defaultdict[str, Regret] = defaultdict(Regret)
        self._purchase: Purchase | None = None
        self._weighed_at = 0.0

    def weigh(self, seconds: float, now: float) -> None:
        """Add up the last `seconds`, and wish for the variant whose time has come."""
        pool = self._pool
        if not pool.demand.routable or any(r.wish or r.state in COMING for r in pool.runners):
            return
        if not (gears := pool.gearbox.automatic()):
            return
        idle_seconds, self._weighed_at = max(0.0, now - self._weighed_at - seconds), now

        # Each device has its share of the load, and it is the best of them that must be beaten.
        load = -(-pool.demand.load // len(gears))
        current = min(gears, key=lambda gear: gear.forecast.delay(load))
        gains = {rival: self._gain(rival, fit, current, load) for rival, fit in self._rivals(gears)}
        for rival, gain in gains.items():
            self._regrets[rival.name].add(gain, load, seconds, idle_seconds)
            if self._purchase and self._purchase.replaced == rival.name:
                self._purchase.add(gain, load * seconds / current.forecast.delay(load))

        # Only the best that can be had: a lesser rival must not get in because it starts sooner.
        for rival in sorted(gains, key=gains.__getitem__, reverse=True):
            if gains[rival] < LEAST_GAIN or not self._regrets[rival.name].outweighs(
                rival.return_seconds
            ):
                return
            text = (
                f"{1 / (1 - gains[rival]):.1f} times as fast as {current.name} for {load} at once"
            )
            wish = Wish(Reason(Why.SWITCH, text), Force.SWAP, now, load)
            if (cost := self._cost(rival, current, wish, now)) is not None:
                if self._regrets[rival.name].outweighs(cost):
                    self._buy(rival, current, wish, cost)
                return

    def _buy(self, rival: Runner, current: Runner, wish: Wish, cost: float) -> None:
        rival.wish = wish
        if not rival.prepared:
            return
        answers_lost = cost / rival.forecast.delay(wish.load)
        purchase = Purchase(self._regrets[rival.name], current.name, answers_lost)
        if self._purchase:
            self._purchase.judge(purchase, rival.name)
        self._purchase = purchase
        for regret in self._regrets.values():
            regret.clear()

    def _rivals(self, gears: list[Runner]) -> list[tuple[Runner, Fit]]:
        """Variants that are not running, and running ones that could now have better settings."""
        rivals: dict[str, tuple[Runner, Fit]] = {}
        running = {gear.name for gear in gears}
        for runner in self._pool.runners:
            if runner.variant.role is not Role.AUTO or runner.retired or runner.name in rivals:
                continue
            if runner.state in (State.STOPPED, State.ASLEEP):
                worth_a_look = runner.name not in running and not runner.speed.unknown
            else:
                worth_a_look = runner.state is State.READY and _improves(runner.ideal, runner)
            fit = self._fleet.ledger.prospect(runner) if worth_a_look else None
            if isinstance(fit, Fit) and (runner.state is not State.READY or _improves(fit, runner)):
                rivals[runner.name] = runner, fit
        return list(rivals.values())

    def _gain(self, rival: Runner, fit: Fit, current: Runner, load: int) -> float:
        forecast = rival.forecast_with(fit, self._pool.demand.typical)
        return 1 - forecast.delay(load) / current.forecast.delay(load)

    def _cost(self, rival: Runner, current: Runner, wish: Wish, now: float) -> float | None:
        """In request-seconds; `None` if it cannot be had, or not with settings that would gain."""
        plan, _ = self._fleet.plan(rival, wish, now)
        if (
            not isinstance(plan, Plan)
            or self._gain(rival, plan.fit, current, wish.load) < LEAST_GAIN
        ):
            return None
        if self._strands_a_need(rival, plan, now):
            return None
        outage = rival.return_seconds
        if current is rival or current in plan.victims:
            # Everyone waits for a swap. A draining engine still works, so half of that is lost.
            # The peak stands for the load, or the tail of a burst would make a swap look cheap.
            draining = current.forecast.latency(current.forecast.admitted(wish.load)) / 2
            outage = self._regrets[rival.name].peak_load * (draining + STOP_SECONDS + outage)
        # Whatever leaves may be wanted back, by one request at least.
        returns = sum(
            (victim.wake_time if victim in plan.sleepers else victim.start_time).seconds
            for victim in plan.victims
        )
        return (outage + returns) * (1 + rival.health.failures if rival.health.suspect else 1)

    def _strands_a_need(self, rival: Runner, plan: Plan, now: float) -> bool:
        """Whether requests have lately needed something that only the engines leaving can do."""
        pool, prospect = self._pool, self._fleet.ledger.prospect
        for need in pool.needed_at:
            able = candidates(pool.model, pool.runners, need, prospect, now)
            if isinstance(able, list) and rival not in able:
                ready = [runner for runner in able if runner.state is State.READY]
                if ready and all(runner in plan.victims for runner in ready):
                    return True
        return False


def _improves(fit: Fit | NoFit, runner: Runner) -> bool:
    if isinstance(fit, NoFit) or runner.fit is None:
        return False
    return pace_of(fit) > pace_of(runner.fit) or fit.slots > runner.fit.slots
