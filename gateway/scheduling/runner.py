"""All that the scheduler knows of one variant."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from engines.fit import DeviceKind, Fit, NoFit
from gateway.scheduling.forecast import Forecast, pace_of
from gateway.scheduling.formula import Work
from gateway.scheduling.health import Health
from gateway.scheduling.lifecycle import DOWN, Move
from gateway.scheduling.occupancy import Occupancy
from gateway.scheduling.speed import Speed
from gateway.scheduling.types import Reason, ReplicaSpec, ReplicaView, State
from gateway.scheduling.wishes import Departure, Wish

PROFILE_VERSION = 1
# vLLM's sleep mode moves the weights from RAM instead of reading and compiling them again.
WAKE_SHARE_OF_START = 0.1


@dataclass
class Timing:
    """How long something takes: a prior until it has been measured."""

    prior_seconds: float
    measured_seconds: float | None = None

    @property
    def seconds(self) -> float:
        return self.prior_seconds if self.measured_seconds is None else self.measured_seconds

    def observe(self, seconds: float) -> None:
        """The latest counts for half, since a first start is often far slower than the rest."""
        known = self.measured_seconds
        self.measured_seconds = seconds if known is None else (known + seconds) / 2


class Runner:
    def __init__(self, variant: ReplicaSpec, typical: Work, on_move: Callable[[], None]) -> None:
        self.variant = variant
        self.id, self.name, self.model = variant.id, variant.name, variant.model
        self.state = State.UNAVAILABLE if variant.unavailable else State.STOPPED
        self.detail = variant.unavailable or "not needed yet"
        self.since = 0.0
        """When it entered its state."""
        self.ready_at = -math.inf
        self.prepared = self.can_sleep = self.retired = False

        self.wish: Wish | None = None
        self.standing: Reason | None = None
        """It comes up whenever there is room to spare."""
        self.departure: Departure | None = None
        self.started_for: Reason | None = None

        self.ideal: Fit | NoFit = NoFit("No device has been read yet.")
        """Its settings with the devices to itself."""
        self.fit: Fit | None = None
        """Its settings while it has a process."""
        self.context: float = math.inf
        """Tokens per request: what it runs with, else the most that it could."""
        self.held: Mapping[str, int] = {}
        self.held_awake: Mapping[str, int] = {}
        self.caps: Mapping[str, int] = {}
        """The most to offer it, by device, since more ran out of memory."""

        self.health = Health()
        self.occupancy = Occupancy()
        self.speed = Speed(variant.prior)
        self.start_time = Timing(variant.prior.start_seconds)
        self.wake_time = Timing(variant.prior.start_seconds * WAKE_SHARE_OF_START)
        self.forecast = Forecast(self.speed, typical, 1, 1.0)
        self._on_move = on_move
        # A profile that makes no sense is no worse than none: it will be measured again.
        with suppress(AttributeError, ArithmeticError, LookupError, TypeError, ValueError):
            self._restore(variant.profile or {})

    def move(self, move: Move, detail: str, now: float) -> None:
        assert self.state in move.sources, f"{self.label} cannot {move.name} while {self.state}"
        self.state, self.detail, self.since = move.target, detail, now
        if self.state in DOWN:
            self.held, self.can_sleep = {}, False
            self.use(None)
        self._on_move()

    def use(self, fit: Fit | None) -> None:
        """Predict for these settings from now on; for its ideal ones, if `None`."""
        self.fit = fit
        if settings := self.settings:
            self.context = settings.context or math.inf
            self.forecast = self.forecast_with(settings, self.forecast.typical)

    def reconsider(self, ideal: Fit | NoFit) -> None:
        self.ideal = ideal
        if isinstance(ideal, Fit):
            self.speed.expect(pace_of(ideal))
        if self.fit is None:
            self.use(None)

    def forecast_with(self, fit: Fit, typical: Work) -> Forecast:
        """Its speed is that of its ideal settings, so others are scaled from those."""
        pace = pace_of(fit) / pace_of(self.ideal) if isinstance(self.ideal, Fit) else 1.0
        return Forecast(self.speed, typical, fit.slots, pace)

    @property
    def label(self) -> str:
        return f"{self.model}/{self.name}"

    @property
    def unavailable(self) -> str | None:
        """Why it cannot run, whatever memory is freed. A device that it lacks may yet appear."""
        if self.state is State.STOPPED and isinstance(self.ideal, NoFit) and self.ideal.no_device:
            return self.ideal.reason
        return self.variant.unavailable

    @property
    def settings(self) -> Fit | None:
        return self.fit or (self.ideal if isinstance(self.ideal, Fit) else None)

    @property
    def devices(self) -> frozenset[str]:
        """Where its process computes."""
        return devices_of(self.fit) if self.fit else frozenset()

    @property
    def gpus(self) -> frozenset[str]:
        devices = self.fit.devices if self.fit else ()
        return frozenset(device.name for device in devices if device.kind is not DeviceKind.CPU)

    @property
    def reach(self) -> float:
        """The longest context that it could have, if need be after a restart."""
        if self.fit and self.fit.context and isinstance(self.ideal, Fit):
            longest = self.ideal.context or 0
            return longest if longest > self.fit.context else self.context
        return self.context

    @property
    def return_seconds(self) -> float:
        """How long it takes to come up from where it is."""
        return (self.wake_time if self.state is State.ASLEEP else self.start_time).seconds

    def view(self, *, chosen: bool) -> ReplicaView:
        slots, pace = self.forecast.slots, self.forecast.pace
        steps = [] if self.speed.unknown else [*(2**i for i in range(9) if 2**i < slots), slots]
        misfit = self.state is State.STOPPED and isinstance(self.ideal, NoFit)
        return ReplicaView(
            state=State.UNAVAILABLE if self.unavailable else self.state,
            detail=self.ideal.reason if misfit else self.detail,
            fit=self.settings,
            held=self.held,
            running=self.occupancy.running,
            chosen=chosen,
            speed={n: self.speed.tokens_per_second(n) * pace for n in steps},
            samples=self.speed.samples,
            start_seconds=self.start_time.seconds,
        )

    def profile(self) -> dict[str, Any]:
        return {
            "version": PROFILE_VERSION,
            "start_seconds": self.start_time.measured_seconds,
            "wake_seconds": self.wake_time.measured_seconds,
            **self.speed.store(),
        }

    def _restore(self, profile: Mapping[str, Any]) -> None:
        if profile["version"] != PROFILE_VERSION:
            return
        self.speed.restore(profile)
        for timing, key in ((self.start_time, "start_seconds"), (self.wake_time, "wake_seconds")):
            if profile[key] is not None and 0 <= profile[key] < math.inf:
                timing.observe(profile[key])


def devices_of(fit: Fit) -> frozenset[str]:
    return frozenset(device.name for device in fit.devices)
