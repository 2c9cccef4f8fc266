"""Is it time to load a better engine? Rent or buy: when staying has cost as much as switching.

Both sides are in request-seconds. Waiting until they are equal never costs more than twice what
knowing the future would, and a short burst never gets there.
"""

from dataclasses import dataclass

from engines.fit import Fit
from gateway.scheduling.effects import Reason, Why
from gateway.scheduling.eligibility import candidates
from gateway.scheduling.fleet import Fleet
from gateway.scheduling.forecast import pace_of
from gateway.scheduling.inputs import Role, VariantId
from gateway.scheduling.lifecycle import COMING
from gateway.scheduling.placement import Plan
from gateway.scheduling.pool import Pool
from gateway.scheduling.runner import Runner
from gateway.scheduling.views import State
from gateway.scheduling.wishes import Force, Wish

# A smaller gain could be an error of prediction, and would never repay a start.
LEAST_GAIN = 0.05
# Stopping a process and seeing its memory return.
STOP_SECONDS = 1.5
# While a model is idle its regrets halve this often, so bursts hours apart do not add up.
HALF_LIFE_SECONDS = 60.0
# An engine is not swapped out this soon after a request that only it could serve.
NEEDED_FOR_SECONDS = 30.0


@dataclass
class Regret:
    """What not running one variant has cost."""

    request_seconds: float = 0.0
    peak_load: int = 1


class Switcher:
    def __init__(self) -> None:
        self._regrets: dict[VariantId, Regret] = {}
        self._weighed_at = 0.0

    def weigh(self, fleet: Fleet, pool: Pool, seconds: float, now: float) -> None:
        """Add up the last `seconds`, and wish for the variant whose time has come."""
        pool.needed_at = {
            n: at for n, at in pool.needed_at.items() if now - at < NEEDED_FOR_SECONDS
        }
        gears = [gear for gear in pool.gearbox.engaged() if gear.variant.role is Role.AUTO]
        if not pool.demand.routable or not gears:
            return
        if any(runner.wish or runner.state in COMING for runner in pool.runners):
            return
        fading = 0.5 ** (max(0.0, now - self._weighed_at - seconds) / HALF_LIFE_SECONDS)
        self._weighed_at = now

        # Each device has its share of the load, and it is the best of them that must be beaten.
        load = -(-pool.demand.load // len(gears))
        current = min(gears, key=lambda gear: gear.forecast.delay(load))
        gains: dict[Runner, float] = {}
        for rival, fit in _rivals(fleet, pool, gears):
            forecast = rival.forecast if fit is rival.settings else None
            forecast = forecast or rival.forecast_with(fit, pool.demand.typical)
            gains[rival] = gain = 1 - forecast.delay(load) / current.forecast.delay(load)
            regret = self._regrets.setdefault(rival.id, Regret())
            lost = load * seconds * (gain if gain >= LEAST_GAIN else gain - LEAST_GAIN)
            regret.request_seconds = max(0.0, regret.request_seconds * fading + lost)
            regret.peak_load = max(regret.peak_load, load) if regret.request_seconds else 1
        self._regrets = {rival.id: self._regrets[rival.id] for rival in gains}

        for rival in sorted(gains, key=gains.__getitem__, reverse=True):
            regret = self._regrets[rival.id]
            if gains[rival] < LEAST_GAIN or regret.request_seconds < rival.return_seconds:
                continue
            text = (
                f"{1 / (1 - gains[rival]):.1f} times as fast as {current.name} at a load of {load}"
            )
            wish = Wish(Reason(Why.SWITCH, text), Force.SWAP, now, load)
            if _pays(fleet, pool, rival, current, wish, regret, now):
                rival.wish = wish
                if rival.prepared:
                    self._regrets.clear()
            # A lesser rival must not get in first merely because it starts sooner.
            return


def _rivals(fleet: Fleet, pool: Pool, gears: list[Runner]) -> list[tuple[Runner, Fit]]:
    """Variants that are not running, and running ones that could now have better settings."""
    rivals = []
    seen = {gear.name for gear in gears}
    for runner in pool.runners:
        if runner.variant.role is not Role.AUTO or runner.retired:
            continue
        if runner.state in (State.STOPPED, State.ASLEEP):
            if runner.name in seen or runner.speed.unknown:
                continue
            seen.add(runner.name)
        elif runner.state is not State.READY or not _improves(runner.ideal, runner.fit):
            continue
        fit = fleet.ledger.prospect(runner)
        if isinstance(fit, Fit) and (runner.state is not State.READY or _improves(fit, runner.fit)):
            rivals.append((runner, fit))
    return rivals


def _improves(fit: object, on: Fit | None) -> bool:
    if not isinstance(fit, Fit) or on is None:
        return False
    return pace_of(fit) > pace_of(on) or fit.slots > on.slots


def _pays(
    fleet: Fleet, pool: Pool, rival: Runner, current: Runner, wish: Wish, regret: Regret, now: float
) -> bool:
    plan, _ = fleet.plan(rival, wish, now)
    if not isinstance(plan, Plan):
        return False
    delay = rival.forecast_with(plan.fit, pool.demand.typical).delay(wish.load)
    if delay > current.forecast.delay(wish.load) * (1 - LEAST_GAIN):
        return False

    leaving = [*plan.victims, *([rival] if rival.state is State.READY else [])]
    kin = [runner for runner in leaving if runner.model == pool.model]
    # Whatever leaves may be wanted back, by one request at least.
    cost = rival.return_seconds + sum(
        (runner.wake_time if runner in plan.sleepers else runner.start_time).seconds
        for runner in plan.victims
    )
    if current in kin:
        # Everyone waits for the swap. A draining engine still works, so half of that time is lost.
        # The peak stands for the load, or the tail of a burst would make a swap look cheap.
        drain_seconds = current.forecast.latency(current.forecast.admitted(wish.load)) / 2
        outage_seconds = drain_seconds + STOP_SECONDS + rival.return_seconds
        cost += regret.peak_load * outage_seconds - rival.return_seconds
    if regret.request_seconds < cost * 2 ** min(rival.health.failures * rival.health.suspect, 8):
        return False

    staying = [runner for runner in pool.runners if runner is rival or runner.state is State.READY]
    staying = [runner for runner in staying if runner is rival or runner not in kin]
    return not kin or all(
        isinstance(candidates(pool.model, staying, need, fleet.ledger.prospect, now), list)
        for need in pool.needed_at
    )
