"""Why a variant should come up or go down, kept until the devices allow it."""

from dataclasses import dataclass
from enum import IntEnum

from gateway.scheduling.types import Reason, ReplicaId


class Force(IntEnum):
    """Whose memory a wish may take. Each includes those before it."""

    SPARE = 0
    """Nobody's."""
    IDLE = 1
    """That of other models' idle engines."""
    SWAP = 2
    """That of its own model's engines, at once."""
    TURN = 3
    """Any engine's, its own model's included, once that engine has had its turn."""
    NOW = 4
    """Any engine's, at once."""


@dataclass(frozen=True)
class Wish:
    reason: Reason
    force: Force
    since: float
    load: int = 1
    """It should have slots for this many, if any settings give them."""
    context: int = 0
    """It is of no use with less."""
    away_from: frozenset[str] = frozenset()
    """Devices on which it would add nothing."""


@dataclass(frozen=True)
class Departure:
    reason: Reason
    sleep: bool = False
    for_variant: ReplicaId | None = None
    """It is making room for this one, and stays after all if that is no longer wanted."""
