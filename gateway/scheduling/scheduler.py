"""The scheduler's one door: an event and the time go in, and effects come out."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from engines.fit import NoFit
from engines.messages import EngineMetrics
from engines.spec import Feature
from gateway.errors import Code, GatewayError
from gateway.scheduling import upkeep
from gateway.scheduling.admission import Admission
from gateway.scheduling.eligibility import Need, capable_of
from gateway.scheduling.fleet import Fleet
from gateway.scheduling.lifecycle import DOWN, UP, Move
from gateway.scheduling.pool import Pool
from gateway.scheduling.provisioning import provision
from gateway.scheduling.scaling import Scaler
from gateway.scheduling.switching import Switcher
from gateway.scheduling.types import (
    DeviceView,
    Effect,
    MemoryReading,
    QueueLimits,
    Reason,
    ReplicaId,
    ReplicaSpec,
    ReplicaView,
    Request,
    RequestId,
    Sample,
    State,
    Why,
)
from gateway.scheduling.wishes import Departure, Force, Wish

# Starts take seconds, so weighing them more often than this would only cost CPU.
WEIGH_EVERY_SECONDS = 1.0

PRELOAD = Reason(Why.PRELOAD, "preloaded")
RESIDENT = Reason(Why.SCALE, "one of the copies that always run")
LOAD = Reason(Why.ADMIN, "loaded on request")
UNLOAD = Reason(Why.ADMIN, "unloaded on request")


class Scheduler:
    def __init__(self, limits: QueueLimits) -> None:
        self._fleet = Fleet(limits)
        self._admission = Admission(self._fleet)
        self._planners: dict[Pool, tuple[Switcher, Scaler]] = {}
        self._ticked_at = self._weighed_at = -math.inf

    @property
    def limits(self) -> QueueLimits:
        return self._fleet.limits

    @limits.setter
    def limits(self, limits: QueueLimits) -> None:
        self._fleet.limits = limits

    # The configuration, and the administrator.

    def add(self, variants: Sequence[ReplicaSpec], now: float) -> list[Effect]:
        fleet = self._fleet
        for variant in variants:
            runner = fleet.add(variant)
            runner.standing = PRELOAD if variant.preload else RESIDENT if variant.resident else None
        self._planners = {
            pool: self._planners.get(pool) or (Switcher(fleet, pool), Scaler(fleet, pool))
            for pool in fleet.pools.values()
        }
        return self._settle(now)

    def retire(self, ids: Sequence[ReplicaId], now: float) -> list[Effect]:
        """For a reload, add the new variants first: each takes over from its namesake."""
        for id in ids:
            runner = self._fleet.runners[id]
            runner.retired = True
            self._fleet.pools[runner.model].changed()
        # One retired earlier may still be serving, and have just lost the heir that it awaited.
        for runner in self._fleet.runners.values():
            heir = upkeep.successor(self._fleet, runner) if runner.retired else None
            if runner.state in UP and heir and heir.state in (State.STOPPED, State.PREPARING):
                heir.wish = Wish(upkeep.RETIRED, Force.SWAP, now)
        return self._settle(now)

    def load(self, id: ReplicaId, now: float) -> list[Effect]:
        runner = self._fleet.runners[id]
        if runner.unavailable:
            raise GatewayError(Code.ENGINE_UNAVAILABLE, runner.unavailable)
        if runner.state in UP:
            runner.departure = None
            return []
        wish = Wish(LOAD, Force.NOW, now)
        plan, _ = self._fleet.plan(runner, wish, now)
        if isinstance(plan, NoFit) and runner.state is not State.ASLEEP:
            message = f"`{runner.label}` does not fit in memory. {plan.reason}"
            raise GatewayError(Code.INSUFFICIENT_MEMORY, message)
        if runner.state is State.FAILED:
            runner.move(Move.RECOVER, LOAD.text, now)
        runner.wish, runner.health.retry_at = wish, now
        return self._settle(now)

    def unload(self, id: ReplicaId, now: float) -> list[Effect]:
        """It stays down until it is loaded, or until requests call for it."""
        runner = self._fleet.runners[id]
        runner.wish = runner.standing = None
        if runner.state not in DOWN and runner.state is not State.STOPPING:
            self._fleet.dismiss(runner, Departure(UNLOAD), now)
        return self._settle(now)

    # Requests. These two are on the path of every request, and seldom need to settle.

    def submit(self, request: Request, now: float) -> list[Effect]:
        if self._admission.admit(request, now):
            self._settle_in_place(now)
        self._admission.enforce_limits(request, now)
        return self._effects()

    def release(self, request_id: RequestId, sample: Sample | None, now: float) -> list[Effect]:
        """It has finished or been cancelled, whether it was waiting or running."""
        if self._admission.release(request_id, sample, now):
            self._settle_in_place(now)
        return self._effects()

    # What became of an effect.

    def prepared(self, id: ReplicaId, now: float) -> list[Effect]:
        runner = self._fleet.runners[id]
        runner.prepared = True
        runner.move(Move.FINISH_PREPARING, "waiting for memory, or for a need", now)
        if runner.wish and runner.wish.reason.why is Why.SWITCH:
            # A download can outlast the crowd that called for it, so the switch is weighed again.
            runner.wish = None
        self._fleet.reconsider(runner)
        return self._settle(now)

    def can_sleep(self, id: ReplicaId, now: float) -> list[Effect]:
        self._fleet.runners[id].can_sleep = True
        return []

    def started(
        self, id: ReplicaId, measured: Mapping[str, int], context: int | None, now: float
    ) -> list[Effect]:
        self._fleet.started(self._fleet.runners[id], measured, context, now)
        return self._settle(now)

    def failed(
        self, id: ReplicaId, cause: str, now: float, *, out_of_memory: bool = False
    ) -> list[Effect]:
        """An order has failed, and left nothing running."""
        if self.state(id) is State.STOPPING:
            return self.stopped(id, now)
        self._fleet.failed(self._fleet.runners[id], cause, now, out_of_memory=out_of_memory)
        return self._settle(now)

    def crashed(self, id: ReplicaId, cause: str, now: float) -> list[Effect]:
        """Only the first report counts. A death during an order is told by that order's failing."""
        runner = self._fleet.runners.get(id)
        if runner is None or runner.state not in Move.CRASH.sources:
            return []
        self._fleet.crashed(runner, cause, now)
        return self._settle(now)

    def stopped(self, id: ReplicaId, now: float) -> list[Effect]:
        self._fleet.stopped(self._fleet.runners[id], now)
        return self._settle(now)

    def slept(self, id: ReplicaId, held: Mapping[str, int], now: float) -> list[Effect]:
        self._fleet.slept(self._fleet.runners[id], held, now)
        return self._settle(now)

    # The world outside.

    def observe_devices(self, readings: Mapping[str, MemoryReading], now: float) -> list[Effect]:
        fleet = self._fleet
        capacities = fleet.ledger.capacities()
        if fleet.ledger.observe(readings, now):
            for pool in fleet.pools.values():
                pool.forget_options()
        if resized := capacities != fleet.ledger.capacities():
            for runner in fleet.runners.values():
                fleet.reconsider(runner)
        return self._settle(now) if upkeep.give_way(fleet, now) or resized else []

    def observe_metrics(
        self, id: ReplicaId, metrics: EngineMetrics | None, now: float
    ) -> list[Effect]:
        runner = self._fleet.runners.get(id)
        if runner and runner.state is State.READY:
            runner.occupancy.observe(metrics, now)
            self._fleet.pools[runner.model].count_foreign()
        return []

    def tick(self, now: float) -> list[Effect]:
        fleet = self._fleet
        seconds, self._ticked_at = min(now - self._ticked_at, WEIGH_EVERY_SECONDS), now
        for pool in fleet.pools.values():
            if pool.active:
                pool.tick(seconds, now)
        self._admission.expire(now)
        unsettled = upkeep.tend(fleet, now)
        if weighing := now - self._weighed_at >= WEIGH_EVERY_SECONDS:
            seconds, self._weighed_at = min(now - self._weighed_at, 2 * WEIGH_EVERY_SECONDS), now
            for switcher, scaler in self._planners.values():
                switcher.weigh(seconds, now)
                scaler.weigh(now)
        for runner in fleet.runners.values():
            if runner.wish:
                # A new wish may only be waiting for an engine to count as idle, which is soon.
                unsettled |= weighing or now - runner.wish.since < WEIGH_EVERY_SECONDS
            elif weighing and runner.state not in UP:
                unsettled |= bool(runner.standing) or self._admission.is_stuck(runner.model, now)
        return self._settle(now) if unsettled else self._effects()

    # Questions.

    def state(self, id: ReplicaId) -> State:
        return self._fleet.runners[id].state

    def eligible(
        self,
        model: str,
        features: frozenset[Feature],
        *,
        adapter: str | None = None,
        pin: str | None = None,
        min_context: int = 0,
    ) -> list[ReplicaId]:
        """The replicas that could serve such a request, whether or not they are running."""
        pool = self._fleet.pools.get(model)
        need = Need(features, adapter, pin, min_context)
        found = capable_of(model, pool.runners if pool else (), need)
        return [] if isinstance(found, GatewayError) else [runner.id for runner in found]

    def context(self, id: ReplicaId) -> int | None:
        """Tokens per request: what it runs with, else the most that it could. `None` if unknown."""
        runner = self._fleet.runners[id]
        return int(runner.context) if runner.settings and runner.context < math.inf else None

    def view(self, id: ReplicaId) -> ReplicaView:
        runner = self._fleet.runners[id]
        return runner.view(chosen=runner in self._fleet.pools[runner.model].gearbox.engaged())

    def device_view(self, name: str) -> DeviceView:
        return self._fleet.ledger.view(name)

    def queued(self, model: str) -> int:
        pool = self._fleet.pools.get(model)
        return pool.queue.length if pool else 0

    def profile(self, id: ReplicaId) -> dict[str, Any]:
        """All that has been measured of it, as JSON for `ReplicaSpec.profile` in a later run."""
        runner = self._fleet.runners[id]
        self._fleet.pools[runner.model].learn()
        return runner.profile()

    def _settle(self, now: float) -> list[Effect]:
        self._settle_in_place(now)
        return self._effects()

    def _settle_in_place(self, now: float) -> None:
        """Do all that the present state calls for."""
        self._admission.review(now)
        upkeep.see_off_retired(self._fleet, now)
        provision(self._fleet, now)
        self._admission.review(now)

    def _effects(self) -> list[Effect]:
        effects = self._fleet.effects.copy()
        self._fleet.effects.clear()
        return effects
