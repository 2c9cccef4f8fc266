"""The engines as a whole, and the commands that move one from state to state."""

import math
from collections.abc import Mapping

from engines.fit import Fit, NoFit
from gateway.scheduling.eviction import evictable
from gateway.scheduling.ledger import Ledger, offer
from gateway.scheduling.lifecycle import CHANGING, Move
from gateway.scheduling.occupancy import Shared
from gateway.scheduling.placement import Placement, Plan, sleeping_footprint
from gateway.scheduling.pool import Pool
from gateway.scheduling.runner import Runner
from gateway.scheduling.types import (
    Effect,
    Prepare,
    QueueLimits,
    Reason,
    ReplicaId,
    ReplicaSpec,
    Sleep,
    Start,
    State,
    Stop,
    Wake,
    Why,
)
from gateway.scheduling.wishes import Departure, Wish

# After running out of memory, an engine is offered this share of what it asked for, a few times:
# estimates are meant to be within 10%.
SHRINK = 0.85
SHRINKS = 3

RESTART = Reason(Why.FAULT, "restarting after a failure")


class Fleet:
    def __init__(self, limits: QueueLimits) -> None:
        self.limits = limits
        self.runners: dict[ReplicaId, Runner] = {}
        self.pools: dict[str, Pool] = {}
        self.ledger = Ledger(self.runners.values())
        self.effects: list[Effect] = []
        self.last_start_at = -math.inf
        self._shrinks: dict[ReplicaId, int] = {}

    def add(self, variant: ReplicaSpec) -> Runner:
        if (pool := self.pools.get(variant.model)) is None:
            pool = Pool(variant.model, self.ledger.prospect, self.effects)
            self.pools[variant.model] = pool
        runner = self.runners[variant.id] = Runner(variant, pool.demand.typical, pool.changed)
        pool.runners.append(runner)
        self._introduce(pool)
        self.reconsider(runner)
        return runner

    def remove(self, runner: Runner) -> None:
        pool = self.pools[runner.model]
        pool.runners.remove(runner)
        del self.runners[runner.id]
        self._introduce(pool)
        if not pool.runners:
            del self.pools[runner.model]

    def reconsider(self, runner: Runner) -> None:
        """The devices, or what is known of its footprint, have changed."""
        if runner.state is not State.UNAVAILABLE:
            runner.reconsider(runner.variant.fit(self.ledger.capacities()))
        self.pools[runner.model].changed()

    def placement(self, runner: Runner, wish: Wish) -> Placement:
        return Placement(runner, wish, self.pools[runner.model].runners, self.ledger)

    def plan(self, runner: Runner, wish: Wish, now: float) -> tuple[Plan | NoFit, bool]:
        """How to grant the wish, and whether all who must leave for it may do so now."""
        residents, max_wait = self.runners.values(), self.limits.max_wait_seconds
        may_leave = evictable(runner, wish, residents, self.pools, max_wait, now)
        plan = self.placement(runner, wish).plan(residents, list(may_leave))
        return plan, isinstance(plan, Plan) and all(may_leave[victim] for victim in plan.victims)

    def busy_devices(self) -> set[str]:
        return {name for r in self.runners.values() if r.state in CHANGING for name in r.devices}

    def prepare(self, runner: Runner, now: float) -> None:
        runner.move(Move.PREPARE, "fetching what it needs", now)
        self.effects.append(Prepare(runner.id))

    def bring_up(self, runner: Runner, fit: Fit, reason: Reason, now: float) -> None:
        runner.wish, runner.started_for = None, reason
        if runner.state is State.ASLEEP:
            runner.held = {
                name: max(held, runner.held_awake.get(name, 0))
                for name, held in {**runner.held_awake, **runner.held}.items()
            }
            runner.move(Move.WAKE, reason.text, now)
            self.effects.append(Wake(runner.id, reason))
        else:
            runner.use(fit)
            runner.held = runner.held_awake = fit.footprint
            runner.move(Move.START, reason.text, now)
            self.effects.append(Start(runner.id, fit, reason, probe=runner.health.suspect))

    def dismiss(self, runner: Runner, departure: Departure, now: float) -> None:
        """It takes no more requests, and goes down once it has none."""
        runner.departure = departure
        if runner.state is State.READY:
            runner.move(Move.DRAIN, departure.reason.text, now)

    def bring_down(self, runner: Runner, departure: Departure, now: float) -> None:
        runner.departure, reason = None, departure.reason
        if departure.sleep and runner.state is State.DRAINING:
            asleep = sleeping_footprint(runner)
            runner.held = {
                name: max(held, runner.held.get(name, 0)) for name, held in asleep.items()
            }
            runner.move(Move.SLEEP, reason.text, now)
            self.effects.append(Sleep(runner.id, reason))
        else:
            runner.move(Move.STOP, reason.text, now)
            self.effects.append(Stop(runner.id, reason))

    def started(
        self, runner: Runner, measured: Mapping[str, int], context: int | None, now: float
    ) -> None:
        timing = runner.wake_time if runner.state is State.WAKING else runner.start_time
        timing.observe(now - runner.since)
        held = {**runner.held_awake, **measured}
        for name in held.keys() - runner.gpus:
            # RAM is taken as it is touched, so a new engine shows less than it will use.
            held[name] = max(held[name], runner.held_awake.get(name, 0))
        runner.held = runner.held_awake = held
        runner.context = context or runner.context
        runner.ready_at = runner.occupancy.used_at = self.last_start_at = now
        account = self.ledger.accounts.get(min(runner.devices, default=""))
        runner.occupancy.move_to(account.compute if account else Shared(), now)
        runner.health.started()
        self._shrinks.pop(runner.id, None)
        if runner.standing is RESTART:
            runner.standing = None
        runner.move(Move.FINISH_STARTING, runner.detail, now)
        self.ledger.settle(runner, runner.held, now)
        self.ledger.note_unseen(runner, measured)
        self.reconsider(runner)
        if runner.departure:
            self.dismiss(runner, runner.departure, now)

    def slept(self, runner: Runner, held: Mapping[str, int], now: float) -> None:
        before, runner.held = runner.held, {**sleeping_footprint(runner), **held}
        runner.move(Move.FINISH_SLEEPING, runner.detail, now)
        runner.occupancy.observe(None, now)
        self.ledger.settle(runner, before, now)

    def failed(self, runner: Runner, cause: str, now: float, *, out_of_memory: bool) -> None:
        was, fit = runner.state, runner.fit
        self._went_down(runner, Move.FAIL, cause, now)
        if was in (State.WAKING, State.FALLING_ASLEEP):
            runner.health.crashed(cause, now - runner.ready_at, now)
        elif out_of_memory and fit and self._shrink(runner, fit):
            return
        else:
            runner.wish = None
            runner.health.failed_to_start(cause, now)
        self._back_off(runner, now)

    def crashed(self, runner: Runner, cause: str, now: float) -> None:
        """A dead engine's memory is going already, so its stop does not wait for the device."""
        runner.health.crashed(cause, now - runner.ready_at, now)
        if runner.state is State.READY:
            runner.standing = runner.standing or RESTART
        runner.move(Move.CRASH, cause, now)
        self.effects.append(Stop(runner.id, Reason(Why.FAULT, cause)))

    def stopped(self, runner: Runner, now: float) -> None:
        self._went_down(runner, Move.FINISH_STOPPING, runner.detail, now)
        runner.caps = {}
        self._back_off(runner, now)

    def _went_down(self, runner: Runner, move: Move, detail: str, now: float) -> None:
        before, runner.departure = runner.held, None
        runner.move(move, detail, now)
        runner.occupancy.observe(None, now)
        self.ledger.settle(runner, before, now)
        self.reconsider(runner)

    def _back_off(self, runner: Runner, now: float) -> None:
        if runner.health.retry_at > now:
            runner.wish, runner.standing = None, runner.standing or RESTART
            runner.move(Move.BACK_OFF, runner.health.cause, now)

    def _shrink(self, runner: Runner, fit: Fit) -> bool:
        """Wish for it again with less memory, if it has smaller settings."""
        tries = self._shrinks[runner.id] = self._shrinks.get(runner.id, 0) + 1
        runner.caps = {d.name: int(fit.footprint.get(d.name, 0) * SHRINK) for d in fit.devices}
        smaller = runner.variant.fit(offer(runner, self.ledger.limits(hopeful=True)))
        if tries <= SHRINKS and isinstance(smaller, Fit) and smaller != fit:
            runner.standing = runner.standing or RESTART
            return True
        runner.caps = {}
        del self._shrinks[runner.id]
        return False

    @staticmethod
    def _introduce(pool: Pool) -> None:
        peers = [runner.speed for runner in pool.runners]
        for speed in peers:
            speed.peers = peers
        pool.changed()
