"""What a request deals with on its way: the runtime's shared parts, and its turn on an engine."""

from dataclasses import dataclass

from gateway.runtime.dispatcher import Dispatcher
from gateway.runtime.events import EventBus
from gateway.runtime.health import HealthMonitor, Watch
from gateway.runtime.quarantine import Quarantine
from gateway.runtime.registry import ModelRegistry
from gateway.runtime.replica import EngineRun, Replica
from gateway.scheduling.types import Dispatch


@dataclass(frozen=True)
class Desk:
    """What every passage shares."""

    registry: ModelRegistry
    dispatcher: Dispatcher
    health: HealthMonitor
    events: EventBus
    quarantine: Quarantine


@dataclass(slots=True)
class Turn:
    """A slot on an engine."""

    replica: Replica
    run: EngineRun
    dispatch: Dispatch
    watch: Watch
    began: float
    first_event: float | None = None
