"""What should go down with nobody asking for its room? The idle, the replaced, the squeezed."""

from engines.fit import NoFit
from gateway.scheduling.eviction import worth
from gateway.scheduling.fleet import RESTART, Fleet
from gateway.scheduling.lifecycle import DOWN, GOING, Move
from gateway.scheduling.runner import Runner
from gateway.scheduling.types import Forget, Reason, State, Why
from gateway.scheduling.wishes import Departure

# Three readings in a row, so that a passing allocation restarts nothing.
SQUEEZE_SECONDS = 2.0
# A failing variant that was not preloaded is retried only while its model has had traffic lately.
RETRY_WHILE_USED_SECONDS = 300.0

RETIRED = Reason(Why.RETIRED, "the configuration has changed")


def tend(fleet: Fleet, now: float) -> bool:
    """Act on the passing of time. Returns whether anything changed."""
    changed = False
    for runner in fleet.runners.values():
        if runner.state is State.FAILED and now >= runner.health.retry_at:
            quiet_seconds = now - fleet.pools[runner.model].demand.quiet_since
            if runner.standing is RESTART and quiet_seconds > RETRY_WHILE_USED_SECONDS:
                runner.standing = None
            runner.move(Move.RECOVER, runner.detail, now)
            changed = True
        elif _has_timed_out(runner, now):
            runner.standing = None
            text = f"unused for {runner.variant.idle_seconds:g} s"
            fleet.dismiss(runner, Departure(Reason(Why.IDLE, text)), now)
            changed = True
    return changed


def _has_timed_out(runner: Runner, now: float) -> bool:
    timeout = runner.variant.idle_seconds
    return (
        timeout is not None
        and now - runner.occupancy.used_at >= timeout
        and runner.state in (State.READY, State.ASLEEP)
        and not (runner.occupancy.running or runner.departure or runner.wish)
        and not runner.variant.resident
    )


def give_way(fleet: Fleet, now: float) -> bool:
    """Leave a device that has gone, or that another program is filling. Returns whether any does.

    RAM is left to the operating system: its readings are noisy, and it can page.
    """
    accounts, changed = fleet.ledger.accounts, False
    staying = [r for r in fleet.runners.values() if r.fit and not r.departure]
    for runner in staying:
        if runner.state not in GOING and (lost := runner.devices - accounts.keys()):
            fleet.dismiss(runner, Departure(Reason(Why.FAULT, f"{min(lost)} has gone")), now)
            changed = True
    for name, account in accounts.items():
        if now - account.squeezed_since < SQUEEZE_SECONDS:
            continue
        there = [runner for runner in fleet.runners.values() if name in runner.gpus]
        if there and all(r.state in (State.READY, State.ASLEEP) and not r.departure for r in there):
            reason = Reason(Why.MEMORY, f"another program needs the memory of {name}")
            fleet.dismiss(min(there, key=lambda r: worth(r, now)), Departure(reason), now)
            changed = True
    return changed


def see_off_retired(fleet: Fleet, now: float) -> None:
    """A retired variant serves on until its successor is ready, or is known never to be."""
    for runner in [runner for runner in fleet.runners.values() if runner.retired]:
        runner.wish = runner.standing = None
        if runner.state in DOWN:
            if runner.state is not State.PREPARING and not runner.occupancy.running:
                fleet.remove(runner)
                fleet.effects.append(Forget(runner.id))
        elif not runner.departure and runner.state is not State.STOPPING:
            heir = successor(fleet, runner)
            if runner.state is not State.READY or heir is None or heir.state is State.READY:
                fleet.dismiss(runner, Departure(RETIRED), now)


def successor(fleet: Fleet, runner: Runner) -> Runner | None:
    for other in fleet.pools[runner.model].runners:
        same = (other.name, other.variant.index) == (runner.name, runner.variant.index)
        if same and not other.retired and not isinstance(other.ideal, NoFit):
            return other
    return None
