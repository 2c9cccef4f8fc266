"""What should be loaded? Turn waiting requests into wishes, and grant wishes as devices allow."""

from dataclasses import replace

from engines.fit import Fit, NoFit
from gateway.scheduling.eligibility import Need
from gateway.scheduling.fleet import RESTART, Fleet
from gateway.scheduling.forecast import pace_of
from gateway.scheduling.lifecycle import COMING, UP, Move
from gateway.scheduling.placement import SAME_PACE, Plan
from gateway.scheduling.pool import Pool
from gateway.scheduling.routing import Options
from gateway.scheduling.runner import Runner, devices_of
from gateway.scheduling.types import Reason, Role, State, Why
from gateway.scheduling.wishes import Departure, Force, Wish

# With nothing loaded, a start is weighed against this many rounds of requests: a short session.
EXPECTED_ROUNDS = 50

DEMAND = Reason(Why.DEMAND, "requests are waiting for it")


def provision(fleet: Fleet, now: float) -> None:
    for pool in fleet.pools.values():
        _wish_for_waiting(fleet, pool, now)
    _call_off_evictions(fleet, now)
    _finish_departures(fleet, now)

    # Oldest first, and a wish that is being granted keeps its devices: so nobody is starved.
    wishes = [(r, r.wish) for r in fleet.runners.values() if r.wish]
    wishes.sort(key=lambda item: item[1].since)
    claimed: set[str] = set()
    for runner, wish in wishes:
        claimed |= _pursue(fleet, runner, wish, claimed, now)
    for pool in fleet.pools.values():
        _restore_standing(fleet, pool, claimed, now)
    _finish_departures(fleet, now)


def _wish_for_waiting(fleet: Fleet, pool: Pool, now: float) -> None:
    """See that something is on its way for every line that has no engine."""
    awaited: set[Runner] = set()
    for need, line in pool.queue.lines.items():
        options = pool.options(need, now)
        if not isinstance(options, Options) or options.gears:
            continue
        usable = [r for r in options.candidates if r.state is not State.FAILED and not r.retired]
        if any(r.state in COMING and r.context >= need.min_context for r in usable):
            continue
        load, since = max(pool.demand.level, len(line.tickets)), line.oldest().arrived_at
        wish = Wish(DEMAND, Force.TURN, since, load, need.min_context)
        if promised := [r for r in usable if r in awaited or _under_way(fleet, r)]:
            awaited.add(promised[0])
            if earlier := promised[0].wish:
                promised[0].wish = replace(earlier, context=max(earlier.context, need.min_context))
        elif runner := _best_to_start(fleet, usable, need, wish, now):
            awaited.add(runner)
            runner.wish = wish
    for runner in pool.runners:
        if runner.wish and runner.wish.reason is DEMAND and runner not in awaited:
            runner.wish = None


def _under_way(fleet: Fleet, runner: Runner) -> bool:
    """Once a download or an eviction has begun for a wish, changing our mind would waste it."""
    if runner.wish is None:
        return False
    return (
        runner.wish.reason is not DEMAND
        or runner.state is State.PREPARING
        or any(r.departure and r.departure.for_variant == runner.id for r in fleet.runners.values())
    )


def _best_to_start(
    fleet: Fleet, runners: list[Runner], need: Need, wish: Wish, now: float
) -> Runner | None:
    """One that can start now, before one that must wait for a busy engine's turn to end."""
    ranked: dict[str, tuple[tuple[bool, bool, float], Runner]] = {}
    for runner in sorted(runners, key=lambda r: r.return_seconds):
        if runner.name in ranked:
            continue
        plan, due = fleet.plan(runner, wish, now)
        if isinstance(plan, Plan):
            delay = runner.forecast_with(plan.fit, runner.forecast.typical).delay(wish.load)
            seconds = runner.return_seconds + EXPECTED_ROUNDS * delay
            # With nothing to go by, the order of the configuration decides.
            unknown = runner.speed.unknown
            ranked[runner.name] = (not due, unknown, runner.id if unknown else seconds), runner
        elif runner.state is State.ASLEEP:
            ranked[runner.name] = (True, True, float("inf")), runner
    return min(ranked.values(), key=lambda entry: entry[0])[1] if ranked else None


def _pursue(fleet: Fleet, runner: Runner, wish: Wish, claimed: set[str], now: float) -> set[str]:
    """Take the next step towards a wish. Returns the devices that later wishes must leave alone."""
    plan, due = fleet.plan(runner, wish, now)
    if isinstance(plan, NoFit):
        if runner.state is State.ASLEEP and wish.force >= Force.TURN:
            reason = Reason(Why.MEMORY, "there is no room to wake it, so it restarts smaller")
            fleet.dismiss(runner, Departure(reason), now)
        else:
            runner.wish = None
        return set()
    if not runner.prepared:
        if runner.state is State.STOPPED:
            fleet.prepare(runner, now)
        return set()

    devices = set(devices_of(plan.fit))
    if not due or devices & claimed:
        return set()
    if runner.state is State.READY:
        fleet.dismiss(runner, Departure(wish.reason, for_variant=runner.id), now)
    for victim in plan.victims:
        why = wish.reason.why if victim.model == runner.model else Why.EVICTED
        reason = Reason(
            Why.EVICTED if why is Why.DEMAND else why, f"making room for {runner.label}"
        )
        fleet.dismiss(victim, Departure(reason, victim in plan.sleepers, runner.id), now)
    if runner.state in (State.STOPPED, State.ASLEEP) and not (plan.victims or runner.departure):
        fit = fleet.placement(runner, wish).fit_now(plan.fit)
        if fit and not devices_of(fit) & (claimed | fleet.busy_devices()):
            fleet.bring_up(runner, fit, wish.reason, now)
            return set()
    return devices


def _restore_standing(fleet: Fleet, pool: Pool, claimed: set[str], now: float) -> None:
    """Bring up what is preloaded, resident or recovering: the best for one user first."""
    waiting = [
        runner
        for runner in pool.runners
        if runner.standing
        and not (runner.wish or runner.departure)
        and runner.state in (State.STOPPED, State.PREPARING, State.ASLEEP)
    ]
    waiting.sort(key=lambda r: (r.variant.role is not Role.AUTO, _delay_alone(r)))
    held_back: set[str] = set()
    for runner in waiting:
        assert runner.standing
        served = any(r.state in UP and r.variant.role is Role.AUTO for r in pool.runners)
        urgent = runner.standing is RESTART and pool.demand.level and not served
        wish = Wish(runner.standing, Force.IDLE if urgent else Force.SPARE, now)
        plan, _ = fleet.plan(runner, wish, now)
        # Only a model's first start may settle for weights in RAM just to be up.
        first = not served and runner.ready_at == float("-inf")
        if isinstance(plan, Plan) and (first or runner.caps or _at_full_pace(runner, plan.fit)):
            claimed |= _pursue(fleet, runner, wish, claimed | held_back, now)
            if runner.state is State.PREPARING:
                held_back |= devices_of(plan.fit)
            elif plan.victims:
                runner.wish = wish
        elif isinstance(plan, NoFit) and runner.state is State.STOPPED and first:
            runner.detail = plan.reason


def _delay_alone(runner: Runner) -> float:
    return float("inf") if runner.speed.unknown else runner.forecast.delay(1)


def _at_full_pace(runner: Runner, fit: Fit) -> bool:
    return isinstance(runner.ideal, Fit) and pace_of(fit) >= pace_of(runner.ideal) * SAME_PACE


def _call_off_evictions(fleet: Fleet, now: float) -> None:
    for runner in fleet.runners.values():
        if runner.departure and runner.departure.for_variant is not None:
            newcomer = fleet.runners.get(runner.departure.for_variant)
            if newcomer is None or newcomer.wish is None:
                runner.departure = None
                if runner.state is State.DRAINING:
                    runner.move(Move.RESUME, "its memory was not needed after all", now)


def _finish_departures(fleet: Fleet, now: float) -> None:
    for runner in fleet.runners.values():
        if (
            runner.departure
            and runner.state in (State.DRAINING, State.ASLEEP)
            and not runner.occupancy.running
            and not runner.devices & fleet.busy_devices()
        ):
            fleet.bring_down(runner, runner.departure, now)
