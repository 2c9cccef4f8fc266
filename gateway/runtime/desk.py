"""What a request deals with on its way: the runtime's shared parts, and its turn on an engine."""

from dataclasses import dataclass

from gateway.runtime.catalog import Catalog
from gateway.runtime.dispatcher import Dispatcher
from gateway.runtime.health import Health
from gateway.runtime.journal import Journal
from gateway.runtime.quarantine import Quarantine
from gateway.runtime.stalls import Attempt
from gateway.runtime.unit import Run, Unit
from gateway.scheduling.effects import Dispatch


@dataclass(frozen=True)
class Desk:
    """What every passage shares."""

    catalog: Catalog
    dispatcher: Dispatcher
    health: Health
    journal: Journal
    quarantine: Quarantine


@dataclass(slots=True)
class Turn:
    """A slot on an engine."""

    unit: Unit
    run: Run
    dispatch: Dispatch
    attempt: Attempt
    began: float
    first_event: float | None = None
