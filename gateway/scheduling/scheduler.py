"""The scheduler's interface: each method takes an event and the time, and returns effects."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from engines.fit import NoFit
from engines.messages import EngineMetrics
from engines.spec import Feature
from gateway.errors import Code, GatewayError
from gateway.scheduling.admission import Admission
from gateway.scheduling.eligibility import Need, capable_of
from gateway.scheduling.lifecycle import (
    DOWN,
    UP,
    Preemption,
    StartRequest,
    StopRequest,
    Transition,
    Trigger,
)
from gateway.scheduling.model import ModelState
from gateway.scheduling.placement import Placement
from gateway.scheduling.preemption import preempt
from gateway.scheduling.reconcile import expire_timers, reconcile, start_successors, vacate_devices
from gateway.scheduling.reports import profile_of, view_of
from gateway.scheduling.savings import Saving
from gateway.scheduling.scaling import Scaler
from gateway.scheduling.state import SchedulerState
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

# Starts take seconds, so evaluating switches and scaling more often would only cost CPU.
EVALUATE_EVERY_SECONDS = 1.0

UNLOAD = Reason(Why.ADMIN, "unloaded on request")


class Scheduler:
    def __init__(self, limits: QueueLimits) -> None:
        self._state = SchedulerState(limits)
        self._replicas, self._models = self._state.replicas, self._state.models
        self._admission = Admission(self._state)
        self._planners: dict[ModelState, tuple[Switcher, Scaler]] = {}
        self._evaluated_at = -math.inf

    @property
    def limits(self) -> QueueLimits:
        return self._state.limits

    @limits.setter
    def limits(self, limits: QueueLimits) -> None:
        self._state.limits = limits

    # The configuration, and the administrator.

    def add(self, specs: Sequence[ReplicaSpec], now: float) -> list[Effect]:
        state = self._state
        for spec in specs:
            state.add(spec)
        self._planners = {
            model: self._planners.get(model) or (Switcher(state, model), Scaler(state, model))
            for model in self._models.values()
        }
        return self._reconcile(now)

    def retire(self, ids: Sequence[ReplicaId], now: float) -> list[Effect]:
        """For a reload, add the new replicas first: each replaces the old one of its name."""
        for id in ids:
            self._replicas[id].retire()
        start_successors(self._state, now)
        return self._reconcile(now)

    def reinstate(self, ids: Sequence[ReplicaId], now: float) -> None:
        """Undo `retire`, for replicas not yet forgotten. Retire their successors next."""
        for id in ids:
            self._state.use(self._replicas[id].model)
            self._replicas[id].reinstate(now)

    def abort_hung(self, now: float) -> list[Effect]:
        """End the starts and preparations that show no sign of work. Requests bring a new try."""
        for replica in self._replicas.values():
            if replica.hung or (replica.inactive and replica.state is State.PREPARING):
                replica.request_stop(StopRequest(Reason(Why.ADMIN, "it had hung")), now)
        return self._reconcile(now)

    def load(self, id: ReplicaId, now: float) -> list[Effect]:
        replica = self._replicas[id]
        if replica.state in UP and not replica.aborted:
            replica.cancel_stop(now)
            return []
        self.evictions(id, now)  # It raises if the replica cannot start.
        self._state.use(replica.model)
        replica.load(_admin_start(now), now)
        return self._reconcile(now)

    def unload(self, id: ReplicaId, now: float) -> list[Effect]:
        """The replica stays down until it is loaded, or until requests need it."""
        replica = self._replicas[id]
        if replica.is_late(now) and not replica.retired:
            self._admission.reject_waiting_for(replica, now)  # They would only start it again.
        replica.unload(UNLOAD, now)
        return self._reconcile(now)

    def keep_alive(self, id: ReplicaId, seconds: float) -> None:
        """Change its idle timeout, until it next goes down."""
        self._replicas[id].keep_alive(seconds)

    # Requests. These two run for every request, and seldom need to reconcile.

    def submit(self, request: Request, now: float) -> list[Effect]:
        self._state.use(request.model)
        effects = self._reconcile(now) if self._admission.admit(request, now) else []
        self._admission.enforce_limits(request, now)
        return effects + self._take_effects()

    def release(self, request_id: RequestId, sample: Sample | None, now: float) -> list[Effect]:
        """The request has finished or been cancelled, whether it was waiting or running."""
        drained = self._admission.release(request_id, sample, now)
        return self._reconcile(now) if drained else self._take_effects()

    # The outcomes of effects.

    def paused(self, request_id: RequestId, sample: Sample | None, now: float) -> list[Effect]:
        """It waits for another `Dispatch`. `sample` is of what this engine wrote, if anything."""
        self._admission.paused(request_id, sample, now)
        return self._reconcile(now)

    def cannot_continue(self, request_id: RequestId, *, begins_again: bool) -> None:
        """It keeps its slot, and ends any pause. With `begins_again`, it may yet be paused."""
        self._admission.cannot_continue(request_id, begins_again)

    def prepared(self, id: ReplicaId, now: float) -> list[Effect]:
        self._replicas[id].finish_preparing(now)
        self._state.refit(self._replicas[id])
        return self._reconcile(now)

    def saves_prompts(self, id: ReplicaId, saves: bool) -> None:
        self._replicas[id].note_saving(saves)

    def can_sleep(self, id: ReplicaId, now: float) -> list[Effect]:
        self._replicas[id].allow_sleep()
        return []

    def started(
        self, id: ReplicaId, measured: Mapping[str, int], context: int | None, now: float
    ) -> list[Effect]:
        self._state.started(self._replicas[id], measured, context, now)
        return self._reconcile(now)

    def failed(
        self, id: ReplicaId, cause: str, now: float, *, out_of_memory: bool = False
    ) -> list[Effect]:
        """An effect has failed, and left nothing running."""
        if self.state(id) is State.STOPPING:
            return self.stopped(id, now)
        self._state.failed(self._replicas[id], cause, now, out_of_memory)
        return self._reconcile(now)

    def crashed(self, id: ReplicaId, cause: str, now: float) -> list[Effect]:
        """Only the first report counts. A crash during an effect is reported through `failed`."""
        replica = self._replicas.get(id)
        if replica is None or replica.state not in Transition.CRASH.sources:
            return []
        self._state.effects.append(replica.crash(cause, now))
        return self._reconcile(now)

    def stopped(self, id: ReplicaId, now: float) -> list[Effect]:
        self._state.stopped(self._replicas[id], now)
        return self._reconcile(now)

    def slept(self, id: ReplicaId, held: Mapping[str, int], now: float) -> list[Effect]:
        self._state.slept(self._replicas[id], held, now)
        return self._reconcile(now)

    # Observations, and the passing of time.

    def observe_devices(self, readings: Mapping[str, MemoryReading], now: float) -> list[Effect]:
        ledger = self._state.ledger
        capacities = ledger.capacities()
        if ledger.observe(readings, now):
            for model in self._models.values():
                model.forget_options()
        if resized := capacities != ledger.capacities():
            for replica in self._replicas.values():
                self._state.refit(replica)
        return self._reconcile(now) if vacate_devices(self._state, now) or resized else []

    def observe_metrics(
        self, id: ReplicaId, metrics: EngineMetrics | None, now: float
    ) -> list[Effect]:
        replica = self._replicas.get(id)
        if replica and replica.state is State.READY:
            replica.occupancy.observe(metrics, now)
            self._models[replica.model].count_foreign()
        return []

    def observe_inactivity(self, id: ReplicaId, seconds: float, now: float) -> list[Effect]:
        """Its start or its preparation has shown no sign of work for this long."""
        replica = self._replicas[id]
        replica.note_inactivity(seconds)
        return self._reconcile(now) if replica.inactive else []

    def tick(self, now: float) -> list[Effect]:
        period = EVALUATE_EVERY_SECONDS
        for model in self._state.in_use.values():
            if model.active:
                model.tick(now)
        self._admission.expire(now)
        due = expire_timers(self._state, now)
        if evaluating := now - self._evaluated_at >= period:
            self._evaluated_at = now
            self._state.set_aside_resting()
            for switcher, scaler in map(self._planners.__getitem__, self._state.in_use.values()):
                switcher.evaluate(now)
                scaler.evaluate(now)
        for replica in self._state.replicas_in_use():
            if replica.pending_start:
                # A new start may only be waiting for a replica to count as idle, which is soon.
                due |= evaluating or now - replica.pending_start.since < period
            elif evaluating and replica.state not in UP:
                due |= bool(replica.keep_warm) or self._admission.is_stuck(replica.model, now)
        effects = self._reconcile(now) if due else []
        preempt(self._state, now)
        return effects + self._take_effects()

    # Questions.

    def state(self, id: ReplicaId) -> State:
        return self._replicas[id].state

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
        replicas = self._models[model].replicas if model in self._models else []
        found = capable_of(model, replicas, Need(features, adapter, pin, min_context))
        return [] if isinstance(found, GatewayError) else [replica.id for replica in found]

    def evictions(self, id: ReplicaId, now: float) -> list[ReplicaId]:
        """The replicas that `load` would stop, or put to sleep, to make room for this one."""
        replica = self._replicas[id]
        if replica.unavailable:
            raise GatewayError(Code.ENGINE_UNAVAILABLE, replica.unavailable)
        if replica.state in UP:
            return []
        plan = Placement(self._state, replica, _admin_start(now)).plan(now)
        if not isinstance(plan, NoFit):
            return [victim.id for victim in plan.victims]
        if replica.state is State.ASLEEP:  # It will be stopped, and planned for anew.
            return []
        message = f"`{replica.label}` does not fit in memory. {plan.reason}"
        raise GatewayError(Code.INSUFFICIENT_MEMORY, message)

    def is_wanted(self, id: ReplicaId) -> bool:
        """True while its start waits for its files or for memory."""
        return self._replicas[id].pending_start is not None

    def failure(self, id: ReplicaId) -> str:
        """Why it keeps failing, until it has started again. This outlasts the back-off."""
        backoff = self._replicas[id].backoff
        return backoff.cause if backoff.suspect else ""

    def rest_mark(self, model: str) -> object:
        """Equal for as long as the model's views are. `None` unless it is down and unwanted."""
        state = self._models.get(model)
        if not state or state.queue.length:
            return None
        if any(r.state not in DOWN or r.pending_start for r in state.replicas):
            return None
        return [(r.since, r.detail, r.ideal, r.latency_model.samples) for r in state.replicas]

    def context(self, id: ReplicaId) -> int | None:
        """Tokens per request: what it runs with, else the most that it could. `None` if unknown."""
        replica = self._replicas[id]
        return int(replica.context) if replica.settings and replica.context < math.inf else None

    def max_context(self, id: ReplicaId) -> int | None:
        """Like `context`, but counts what a restart with more memory would give."""
        return int(self._replicas[id].max_context) if self.context(id) else None

    def can_shrink(self, id: ReplicaId) -> bool:
        """True if its start, should it run out of memory, will be made again with less."""
        replica, room = self._replicas[id], self._state.ledger.limits(with_returning=True)
        return replica.fit is not None and replica.sizer.can_shrink(replica.fit, room)

    def view(self, id: ReplicaId) -> ReplicaView:
        replica = self._replicas[id]
        return view_of(replica, chosen=replica in self._models[replica.model].gearbox.engaged())

    def expires_at(self, id: ReplicaId, now: float) -> float:
        """When it will be unloaded, if no other request comes and those that it has end now."""
        replica = self._replicas[id]
        if replica.leaving:
            return now
        busy_seconds = now - replica.occupancy.used_at if replica.occupancy.running else 0.0
        return replica.expires_at + busy_seconds

    def device_view(self, name: str) -> DeviceView:
        return self._state.ledger.view(name)

    def queued(self, model: str) -> int:
        return self._models[model].queue.length if model in self._models else 0

    def queued_paused(self, model: str) -> int:
        return self._models[model].queue.paused if model in self._models else 0

    def saving(self, model: str) -> Saving | None:
        """An estimate. `None` unless it has several variants, and has served on one device."""
        return self._models[model].savings.over_the_best if model in self._models else None

    def profile(self, id: ReplicaId) -> dict[str, Any]:
        """All that has been measured of it, as JSON for `ReplicaSpec.profile` in a later run."""
        replica = self._replicas[id]
        self._models[replica.model].learn()
        return profile_of(replica)

    def _reconcile(self, now: float) -> list[Effect]:
        self._admission.review(now)
        reconcile(self._state, now)
        self._admission.review(now)
        return self._take_effects()

    def _take_effects(self) -> list[Effect]:
        effects = self._state.effects.copy()
        self._state.effects.clear()
        return effects


def _admin_start(now: float) -> StartRequest:
    return StartRequest(Trigger.ADMIN, Preemption.ANY, now)
