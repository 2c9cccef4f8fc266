"""What is told of a replica outside the scheduler: its view, and its profile for a later run."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from engines.fit import NoFit
from gateway.scheduling.replica import ReplicaState
from gateway.scheduling.types import ReplicaView, State

PROFILE_VERSION = 1


def view_of(replica: ReplicaState, *, chosen: bool) -> ReplicaView:
    fitted, slots, pace = replica.latency_model, replica.forecast.slots, replica.forecast.pace
    steps = [] if fitted.unknown else [*(2**i for i in range(9) if 2**i < slots), slots]
    misfit = replica.ideal if replica.state is State.STOPPED else None
    return ReplicaView(
        state=State.UNAVAILABLE if replica.unavailable else replica.state,
        detail=misfit.reason if isinstance(misfit, NoFit) else replica.detail,
        fit=replica.settings,
        held=replica.held,
        running=replica.occupancy.running,
        chosen=chosen,
        speed={n: fitted.tokens_per_second(n) * pace for n in steps},
        samples=fitted.samples,
        start_seconds=replica.start_time.seconds,
    )


def profile_of(replica: ReplicaState) -> dict[str, Any]:
    return {
        "version": PROFILE_VERSION,
        "start_seconds": replica.start_time.measured_seconds,
        "wake_seconds": replica.wake_time.measured_seconds,
        **replica.latency_model.store(),
    }


def restore(replica: ReplicaState, profile: Mapping[str, Any]) -> None:
    """An invalid profile is ignored, and the replica is measured again."""
    durations = {"start_seconds": replica.start_time, "wake_seconds": replica.wake_time}
    with suppress(AttributeError, ArithmeticError, LookupError, TypeError, ValueError):
        if profile["version"] != PROFILE_VERSION:
            return
        replica.latency_model.restore(profile)
        for key, duration in durations.items():
            if profile[key] is not None and 0 <= profile[key] < math.inf:
                duration.observe(profile[key])
