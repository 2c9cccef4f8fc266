"""All of the scheduler's state: the models, their replicas, and the ledger kept in step."""

import math
from collections.abc import Mapping

from gateway.scheduling.ledger import Ledger
from gateway.scheduling.load import ShareClock
from gateway.scheduling.model import ModelState
from gateway.scheduling.replica import ReplicaState
from gateway.scheduling.reports import restore
from gateway.scheduling.types import Effect, Forget, QueueLimits, ReplicaId, ReplicaSpec, State


class SchedulerState:
    def __init__(self, limits: QueueLimits) -> None:
        self.limits = limits
        self.replicas: dict[ReplicaId, ReplicaState] = {}
        self.models: dict[str, ModelState] = {}
        self.in_use: dict[str, ModelState] = {}
        """The models that time can change. Most of a library is at rest, and costs nothing."""
        self.ledger = Ledger(self.replicas.values())
        self.effects: list[Effect] = []
        self.last_start_at = -math.inf

    def add(self, spec: ReplicaSpec) -> None:
        if (model := self.models.get(spec.model)) is None:
            model = ModelState(spec.model, self.ledger.best_fit, self.effects)
            self.models[spec.model] = model
        replica = self.replicas[spec.id] = ReplicaState(spec, model.demand.typical, model.changed)
        restore(replica, spec.profile or {})
        model.set_replicas([*model.replicas, replica])
        self.refit(replica)
        self.use(spec.model)

    def use(self, name: str) -> None:
        """Comes before anything that could start one of the model's replicas, or queue for it."""
        if name not in self.in_use and name in self.models:
            self.in_use[name] = self.models[name]

    def set_aside_resting(self) -> None:
        for model in list(self.in_use.values()):
            if not (model.active or model.running) and all(map(_is_resting, model.replicas)):
                del self.in_use[model.name]

    def replicas_in_use(self) -> list[ReplicaState]:
        return [replica for model in self.in_use.values() for replica in model.replicas]

    def remove(self, replica: ReplicaState) -> None:
        del self.replicas[replica.id]
        model = self.models[replica.model]
        model.set_replicas([other for other in model.replicas if other is not replica])
        if not model.replicas:
            del self.models[replica.model]
            self.in_use.pop(replica.model, None)
        self.effects.append(Forget(replica.id))

    def refit(self, replica: ReplicaState) -> None:
        replica.refit(self.ledger.capacities())

    def busy_devices(self) -> set[str]:
        return {name for r in self.replicas.values() if r.holds_devices for name in r.devices}

    def started(
        self, replica: ReplicaState, measured: Mapping[str, int], context: int | None, now: float
    ) -> None:
        if replica.ready_at > -math.inf:
            for other in self.replicas.values():
                if other.held and other is not replica and other.devices & replica.devices:
                    other.note_swap()
        replica.finish_starting(measured, context, now)
        self.last_start_at = now
        account = self.ledger.accounts.get(min(replica.devices, default=""))
        replica.occupancy.move_to(account.compute if account else ShareClock(), now)
        self.ledger.settle(replica, replica.held, now)
        self.ledger.note_unseen(replica, measured)
        self.refit(replica)

    def slept(self, replica: ReplicaState, measured: Mapping[str, int], now: float) -> None:
        before = replica.held
        replica.finish_sleeping(measured, now)
        self.ledger.settle(replica, before, now)

    def stopped(self, replica: ReplicaState, now: float) -> None:
        before = replica.held
        replica.finish_stopping(now)
        self.ledger.settle(replica, before, now)
        self.refit(replica)

    def failed(self, replica: ReplicaState, cause: str, now: float, out_of_memory: bool) -> None:
        before, fit = replica.held, replica.fit
        was_starting = replica.fail(cause, now)
        self.ledger.settle(replica, before, now)
        self.refit(replica)
        room = self.ledger.limits(with_returning=True)
        if not was_starting:
            return
        if out_of_memory and fit and replica.sizer.shrink(fit, room):
            replica.try_again()
        else:
            replica.give_up(cause, now)


def _is_resting(replica: ReplicaState) -> bool:
    is_down = replica.state in (State.STOPPED, State.UNAVAILABLE)
    return is_down and not (replica.pending_start or replica.keep_warm)
