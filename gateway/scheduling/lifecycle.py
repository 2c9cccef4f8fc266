"""The states of a variant's engine, and the only ways between them."""

from enum import Enum

from gateway.scheduling.types import State


class Move(Enum):
    """Each is the state that it leads to, and those that it may come from."""

    PREPARE = State.PREPARING, {State.STOPPED}
    FINISH_PREPARING = State.STOPPED, {State.PREPARING}
    START = State.STARTING, {State.STOPPED}
    WAKE = State.WAKING, {State.ASLEEP}
    FINISH_STARTING = State.READY, {State.STARTING, State.WAKING}
    DRAIN = State.DRAINING, {State.READY}
    RESUME = State.READY, {State.DRAINING}
    SLEEP = State.FALLING_ASLEEP, {State.DRAINING}
    FINISH_SLEEPING = State.ASLEEP, {State.FALLING_ASLEEP}
    STOP = State.STOPPING, {State.DRAINING, State.ASLEEP}
    CRASH = State.STOPPING, {State.READY, State.DRAINING, State.ASLEEP}
    FINISH_STOPPING = State.STOPPED, {State.STOPPING}
    FAIL = State.STOPPED, {State.PREPARING, State.STARTING, State.WAKING, State.FALLING_ASLEEP}
    BACK_OFF = State.FAILED, {State.STOPPED}
    RECOVER = State.STOPPED, {State.FAILED}

    def __init__(self, target: State, sources: set[State]) -> None:
        self.target, self.sources = target, sources


DOWN = frozenset({State.UNAVAILABLE, State.STOPPED, State.PREPARING, State.FAILED})
"""No process, and no memory."""
COMING = frozenset({State.STARTING, State.WAKING})
UP = COMING | {State.READY}
GOING = frozenset({State.DRAINING, State.STOPPING, State.FALLING_ASLEEP})
CHANGING = COMING | {State.STOPPING, State.FALLING_ASLEEP}
"""Its memory is in flux. vLLM aborts a start if free memory moves, hence one of these a device."""
