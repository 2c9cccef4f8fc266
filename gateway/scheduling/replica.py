"""The state of one replica. Other modules read it, and change it only through its methods."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from engines.fit import DeviceKind, Fit, NoFit
from gateway.scheduling.latency_model import Forecast, LatencyModel, Work, pace_of
from gateway.scheduling.lifecycle import (
    ABORTABLE,
    CHANGING,
    COMING_UP,
    DOWN,
    GOING_DOWN,
    OVERDUE_SECONDS,
    Backoff,
    DurationEstimate,
    StartRequest,
    StopRequest,
    Transition,
    Trigger,
)
from gateway.scheduling.load import Occupancy
from gateway.scheduling.sizing import Sizer, at_least, devices_of, sleeping_footprint
from gateway.scheduling.types import (
    Abort,
    Prepare,
    Reason,
    ReplicaSpec,
    Sleep,
    Start,
    State,
    Stop,
    Wake,
    Why,
)

# vLLM's sleep mode moves the weights from RAM instead of reading and compiling them again.
WAKE_SHARE_OF_START = 0.1


class ReplicaState:
    def __init__(self, spec: ReplicaSpec, typical: Work, on_change: Callable[[], None]) -> None:
        self.spec = spec
        self.id, self.name, self.model = spec.id, spec.name, spec.model
        self.state = State.UNAVAILABLE if spec.unavailable else State.STOPPED
        self.detail = spec.unavailable or "not needed yet"
        self.since = 0.0
        """When it entered its state."""
        self.ready_at = -math.inf
        self.prepared = self.can_sleep = self.retired = False

        self.pending_start: StartRequest | None = None
        self.pending_stop: StopRequest | None = None
        self.last_start: StartRequest | None = None
        self.keep_warm = _kept_warm_by(spec)
        """If set, it is started whenever there is memory to spare."""
        self.idle_seconds = spec.idle_seconds
        """How long it stays up unused. A request may change that, until it next goes down."""

        self.overdue = False
        """The effect under way has taken far longer than it should."""
        self.inactive_seconds = 0.0
        """How long that effect has shown no sign of work, as far as the runtime can see."""
        self.aborted: StopRequest | None = None
        """Why that effect has been told to end."""

        self.ideal: Fit | NoFit = NoFit("No device has been read yet.")
        """Its settings with the devices to itself."""
        self.fit: Fit | None = None
        """Its settings while it has a process."""
        self.context: float = math.inf
        """Tokens per request: what it runs with, else the most that it could."""
        self.held: Mapping[str, int] = {}
        self.held_awake: Mapping[str, int] = {}
        self.sizer = Sizer(spec.fit)

        self.backoff = Backoff()
        self._swaps_seen = 0, -math.inf
        """How many of its neighbours have been swapped in since its use at that time."""
        self.occupancy = Occupancy()
        self.latency_model = LatencyModel(spec.prior)
        self.start_time = DurationEstimate(spec.prior.start_seconds)
        self.wake_time = DurationEstimate(spec.prior.start_seconds * WAKE_SHARE_OF_START)
        self.forecast = Forecast(self.latency_model, typical, 1, 1.0)
        self._on_change = on_change

    # What is asked of it. `reconcile` carries these requests out when the devices allow.

    def request_start(self, start: StartRequest) -> None:
        self.pending_start = start

    def cancel_start(self) -> None:
        self.pending_start = None

    def stay_down(self) -> None:
        self.pending_start = self.keep_warm = None

    def request_stop(self, stop: StopRequest, now: float) -> None:
        """It takes no more requests, and goes down once it has none."""
        self.pending_stop = stop
        if self.state is State.READY:
            self._move(Transition.DRAIN, now, stop.reason.text)

    def cancel_stop(self, now: float) -> None:
        self.pending_stop = None
        if self.state is State.DRAINING:
            self._move(Transition.RESUME, now, "its memory was not needed after all")

    def load(self, start: StartRequest, now: float) -> None:
        """Request a start, and end any back-off."""
        if self.state is State.FAILED:
            self._move(Transition.RECOVER, now, start.reason.text)
        self.pending_start, self.backoff.retry_at = start, now

    def unload(self, reason: Reason, now: float) -> None:
        self.stay_down()
        if self.state in ABORTABLE or self.state not in {*DOWN, State.STOPPING}:
            self.request_stop(StopRequest(reason), now)

    def keep_alive(self, seconds: float | None) -> None:
        if self.state not in DOWN:
            self.idle_seconds = seconds

    def retire(self) -> None:
        self.retired = True
        self._on_change()

    def reinstate(self, now: float) -> None:
        self.retired, self.keep_warm = False, _kept_warm_by(self.spec)
        self.cancel_stop(now)
        self._on_change()

    # What the runtime has seen of it.

    def note_inactivity(self, seconds: float) -> None:
        if not self.aborted:  # Its death would look like work.
            self.inactive_seconds = seconds

    def note_swap(self) -> None:
        self._swaps_seen = self.swaps_unused + 1, self.occupancy.used_at

    def note_saving(self, saves_prompts: bool) -> None:
        self.spec = replace(self.spec, saves_prompts=saves_prompts)

    def note_no_room(self, misfit: NoFit) -> None:
        self.detail = misfit.reason

    def watch_time(self, now: float) -> bool:
        """Notice that an effect is taking too long. True if anything has changed."""
        if (seconds := now - self.since) < OVERDUE_SECONDS:
            return False
        toggling = self.state in (State.WAKING, State.FALLING_ASLEEP)
        if toggling and seconds >= self.start_time.seconds and not self.pending_stop:
            text = f"it was still {self.state.replace('_', ' ')} after as long as a start takes"
            self.request_stop(StopRequest(Reason(Why.FAULT, text)), now)
            return True
        usual = {State.STARTING: self.start_time, State.WAKING: self.wake_time}.get(self.state)
        before, self.overdue = self.overdue, seconds >= 2 * (usual.seconds if usual else 0)
        return self.overdue != before

    # Transitions that give the runtime an effect to carry out.

    def prepare(self, now: float) -> Prepare:
        self._move(Transition.PREPARE, now, "fetching what it needs")
        return Prepare(self.id)

    def start(self, fit: Fit, start: StartRequest, now: float) -> Start | Wake:
        self.pending_start, self.last_start, reason = None, start, start.reason
        if self.state is State.ASLEEP:
            self.held = at_least({**self.held_awake, **self.held}, self.held_awake)
            self._move(Transition.WAKE, now, reason.text)
            return Wake(self.id, reason)
        self._use(fit)
        self.held = self.held_awake = fit.footprint
        self._move(Transition.START, now, reason.text)
        return Start(self.id, fit, reason, probe=self.backoff.suspect)

    def stop(self, stop: StopRequest, now: float) -> Stop | Sleep:
        self.pending_stop = None
        if stop.sleep and self.state is State.DRAINING:
            self.held = at_least(self.held_asleep, self.held)
            self._move(Transition.SLEEP, now, stop.reason.text)
            return Sleep(self.id, stop.reason)
        self._move(Transition.STOP, now, stop.reason.text)
        return Stop(self.id, stop.reason, may_return=not self.retired)

    def abort(self, stop: StopRequest) -> Abort:
        self.aborted = stop
        return Abort(self.id, stop.reason)

    def crash(self, cause: str, now: float) -> Stop:
        """A dead engine is freeing its memory already, so this stop does not wait its turn."""
        self.backoff.crashed(cause, now - self.ready_at, now)
        if self.state is State.READY:
            self.try_again()
        self._move(Transition.CRASH, now, cause)
        return Stop(self.id, Reason(Why.FAULT, cause))

    # Transitions for the outcome of an effect.

    def finish_preparing(self, now: float) -> None:
        self.prepared, self.pending_stop = True, None
        self._move(Transition.FINISH_PREPARING, now, "waiting for memory, or for a need")
        if self.pending_start and self.pending_start.trigger is Trigger.SWITCH:
            # A download can outlast the load that called for it, so the switch is decided again.
            self.cancel_start()

    def allow_sleep(self) -> None:
        self.can_sleep = True

    def finish_starting(self, measured: Mapping[str, int], context: int | None, now: float) -> None:
        duration = self.wake_time if self.state is State.WAKING else self.start_time
        duration.observe(now - self.since)
        # RAM is taken as it is touched, so a new engine shows less than it will use.
        in_ram = {name: held for name, held in self.held_awake.items() if name not in self.gpus}
        self.held = self.held_awake = at_least({**self.held_awake, **measured}, in_ram)
        self.sizer.started(self.fit, context)
        self.context = context or self.context
        if self.aborted:  # Too late, so a start that was to follow is not needed.
            self.pending_start = None
        self.ready_at = self.occupancy.used_at = now
        self.backoff.started()
        self._cancel_restart()
        self._move(Transition.FINISH_STARTING, now)
        if self.pending_stop:
            self.request_stop(self.pending_stop, now)

    def finish_sleeping(self, measured: Mapping[str, int], now: float) -> None:
        self.held = {**self.held_asleep, **measured}
        self._move(Transition.FINISH_SLEEPING, now)
        self.occupancy.observe(None, now)

    def finish_stopping(self, now: float) -> None:
        self._go_down(Transition.FINISH_STOPPING, now)
        self.sizer.lift_caps()
        self._back_off(now)

    def fail(self, cause: str, now: float) -> bool:
        """True if a start or its preparation failed. Then `try_again` or `give_up` must follow."""
        if self.aborted:
            self._finish_aborting(self.aborted, now)
            return False
        crashed = self.state in (State.WAKING, State.FALLING_ASLEEP)
        self._go_down(Transition.FAIL, now, cause)
        if crashed:
            self.backoff.crashed(cause, now - self.ready_at, now)
            self._back_off(now)
        return not crashed

    def _finish_aborting(self, stop: StopRequest, now: float) -> None:
        hung, seconds = self.hung and stop.room_for is not None, self.inactive_seconds
        self._go_down(Transition.FAIL, now, stop.reason.text)
        if hung:
            cause = f"It showed no sign of loading for {seconds:.0f} s, and another needed its "
            self.backoff.hung(f"{cause}memory. If it is only slow, set its `start_time`.", now)
            self._back_off(now)

    def try_again(self) -> None:
        self.keep_warm = self.keep_warm or Trigger.RESTART

    def give_up(self, cause: str, now: float) -> None:
        self.backoff.failed_to_start(cause, now)
        self._back_off(now)

    def end_backoff(self, now: float, *, restart: bool) -> None:
        if not restart:
            self._cancel_restart()
        self._move(Transition.RECOVER, now)

    def _move(self, transition: Transition, now: float, detail: str | None = None) -> None:
        assert self.state in transition.sources, f"{self.label} is {self.state}: {transition.name}"
        self.state, self.since = transition.target, now
        self.overdue, self.inactive_seconds, self.aborted = False, 0.0, None
        self.detail = self.detail if detail is None else detail
        if self.state in DOWN:
            self.held, self.can_sleep, self.idle_seconds = {}, False, self.spec.idle_seconds
            self._use(None)
        self._on_change()

    def _go_down(self, transition: Transition, now: float, detail: str | None = None) -> None:
        self.pending_stop = None
        self._move(transition, now, detail)
        self.occupancy.observe(None, now)

    def _back_off(self, now: float) -> None:
        if self.backoff.retry_at > now:
            self.cancel_start()
            self.try_again()
            self._move(Transition.BACK_OFF, now, self.backoff.cause)

    def _cancel_restart(self) -> None:
        if self.keep_warm is Trigger.RESTART:
            self.keep_warm = None

    # Its settings and its speed.

    def refit(self, capacities: Mapping[str, int]) -> None:
        """Call this when the devices, or what is known of its footprint, have changed."""
        if self.state is not State.UNAVAILABLE:
            self.ideal = self.spec.fit(capacities)
            if isinstance(self.ideal, Fit):
                self.latency_model.scale_prior(pace_of(self.ideal))
            if self.fit is None:
                self._use(None)
        self._on_change()

    def refresh_forecast(self, typical: Work) -> None:
        self.latency_model.typical = typical
        self.latency_model.refresh()
        if settings := self.settings:
            self.forecast = self.forecast_with(settings, typical)

    def _use(self, fit: Fit | None) -> None:
        """Predict for these settings from now on; for its ideal ones, if `None`."""
        self.fit = fit
        if settings := self.settings:
            self.context = settings.context or math.inf
            self.forecast = self.forecast_with(settings, self.forecast.typical)

    def forecast_with(self, fit: Fit, typical: Work) -> Forecast:
        """The latency model describes its ideal settings, so others are scaled from those."""
        pace = pace_of(fit) / pace_of(self.ideal) if isinstance(self.ideal, Fit) else 1.0
        return Forecast(self.latency_model, typical, fit.slots, pace)

    def is_late(self, now: float) -> bool:
        """True if it is on its way up, and past starts give no reason to expect it soon."""
        usual_seconds = self.start_time.measured_seconds or 0.0
        late = self.state in COMING_UP and now - self.since >= usual_seconds
        return late or self.state is State.PREPARING

    @property
    def held_asleep(self) -> dict[str, int]:
        assert self.fit
        return sleeping_footprint(self.fit, self.held_awake)

    @property
    def label(self) -> str:
        return f"{self.model}/{self.name}"

    @property
    def leaving(self) -> bool:
        return self.pending_stop is not None or self.state in GOING_DOWN

    @property
    def swaps_unused(self) -> int:
        """How often a replica on its devices has had to come back since it was last used."""
        count, used_at = self._swaps_seen
        return count if used_at == self.occupancy.used_at and not self.occupancy.running else 0

    @property
    def inactive(self) -> bool:
        return self.inactive_seconds >= OVERDUE_SECONDS

    @property
    def holds_devices(self) -> bool:
        """True if other starts and stops on its devices must wait for it."""
        return self.state in CHANGING and not (self.overdue or self.inactive)

    @property
    def hung(self) -> bool:
        """True if its start may be ended for one that needs the memory."""
        inactive = self.inactive_seconds >= self.backoff.hang_seconds
        return self.state is State.STARTING and self.overdue and inactive

    @property
    def expires_at(self) -> float:
        """When it will be unloaded, unless it is used before then."""
        if self.idle_seconds is None or self.spec.resident:
            return math.inf
        return self.occupancy.used_at + self.idle_seconds

    @property
    def unavailable(self) -> str | None:
        """Why it cannot run, whatever memory is freed. A device that it lacks may yet appear."""
        if self.state is State.STOPPED and isinstance(self.ideal, NoFit) and self.ideal.no_device:
            return self.ideal.reason
        return self.spec.unavailable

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
    def max_context(self) -> float:
        """The longest context that it could have, if need be after a restart."""
        if self.fit and self.fit.context and isinstance(self.ideal, Fit):
            longest = self.ideal.context or 0
            return longest if longest > self.fit.context else self.context
        return self.context

    @property
    def startup_seconds(self) -> float:
        """How long it takes to become ready from its present state."""
        return (self.wake_time if self.state is State.ASLEEP else self.start_time).seconds

    @property
    def restart_seconds(self) -> float:
        """How long it would take to become ready again after an eviction."""
        return (self.wake_time if self.can_sleep else self.start_time).seconds


def _kept_warm_by(spec: ReplicaSpec) -> Trigger | None:
    return Trigger.PRELOAD if spec.preload else Trigger.RESIDENT if spec.resident else None
