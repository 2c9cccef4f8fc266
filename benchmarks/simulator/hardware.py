"""Simulated engines, and the devices whose time they share. The scheduler sees none of this."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count, pairwise

from engines.fit import Device, DeviceKind, Fit, NoFit

GIB = 2**30


@dataclass(frozen=True)
class Engine:
    """How an engine really behaves."""

    name: str
    speed: Mapping[int, float]
    """Total tokens a second by concurrency: straight lines between the points, flat beyond."""
    prompt_speed: float = 3000.0
    slots: int = 16
    gib: float = 7.0
    start_seconds: float = 5.0
    context: int = 32_768
    cache_tokens: int = 131_072
    """What an 8B model's cache holds in 16 GiB."""
    device: str | None = None
    """`None` for the GPU with most room."""
    wake_seconds: float | None = None
    """`None` if it cannot sleep."""
    speculates: bool = False

    def speedup(self, alone: float, running: int) -> float:
        """What speculation gains. A larger batch leaves less idle compute to check drafts with."""
        return 1 + (alone - 1) / math.sqrt(running) if self.speculates else 1.0

    def total_speed(self, running: int) -> float:
        points = sorted(self.speed.items())
        for (low, slow), (high, fast) in pairwise(points):
            if running <= high:
                return slow + (fast - slow) * max(0, running - low) / (high - low)
        return points[-1][1]

    def fit(self, room: Mapping[str, int]) -> Fit | NoFit:
        gpus = [name for name in room if name != "host"]
        name = self.device or max(gpus, key=room.__getitem__, default="")
        size = int(self.gib * GIB)
        if room.get(name, 0) < size:
            return NoFit(f"It needs {self.gib:g} GiB, and {room.get(name, 0) / GIB:g} are free.")
        device = Device(name, DeviceKind.CPU if name == "host" else DeviceKind.CUDA, 0)
        return Fit(
            devices=(device,),
            footprint={name: size},
            context=self.context,
            slots=self.slots,
            weights_bytes=size // 2,
        )


class PromptCache:
    """The tokens that an engine keeps of each conversation. The least recently used go first."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._tokens: dict[int, int] = {}

    def get(self, conversation: int) -> int:
        return self._tokens.get(conversation, 0)

    def cut(self, conversation: int, shared_tokens: int) -> None:
        """The conversation has gone on in another way from this point."""
        if self.get(conversation) > shared_tokens:
            self._tokens[conversation] = shared_tokens

    def put(self, conversation: int, tokens: int) -> None:
        self._tokens.pop(conversation, None)
        self._tokens[conversation] = tokens
        excess = sum(self._tokens.values()) - self._capacity
        while excess > 0:
            excess -= self._tokens.pop(next(iter(self._tokens)))


@dataclass(eq=False)
class Job:
    prompt_tokens: float
    output_tokens: float
    on_first_token: Callable[[], None]
    on_finish: Callable[[], None]
    speedup: float = 1.0
    steps: float = 0.0
    """How many steps of its batch it takes, once it is writing."""


@dataclass
class Batch:
    """Reads one prompt at a time, and otherwise gives every request steps at the same rate."""

    engine: Engine
    reading: deque[Job] = field(default_factory=deque)
    writing: list[tuple[float, int, Job]] = field(default_factory=list)
    """A heap, by the value of `written` at which each is done."""
    written: float = 0.0
    rate: float = 0.0
    _order: "count[int]" = field(default_factory=count)

    def seconds_to_event(self) -> float:
        if self.reading:
            return self.reading[0].prompt_tokens / self.engine.prompt_speed
        return (self.writing[0][0] - self.written) / self.rate

    def work(self, seconds: float) -> None:
        if self.reading:
            self.reading[0].prompt_tokens -= seconds * self.engine.prompt_speed
        else:
            self.written += seconds * self.rate

    def remove(self, job: Job) -> float:
        """Returns the share of its answer that it had written."""
        if job in self.reading:
            self.reading.remove(job)
            return 0.0
        [done_at] = [at for at, _, other in self.writing if other is job]
        self.writing = sorted(entry for entry in self.writing if entry[2] is not job)
        self._set_rate()
        return 1 - (done_at - self.written) / job.steps

    def pop_event(self) -> Callable[[], None]:
        if self.reading:
            job = self.reading.popleft()
            job.steps = job.output_tokens / self.engine.speedup(job.speedup, len(self.writing) + 1)
            heappush(self.writing, (self.written + job.steps, next(self._order), job))
            event = job.on_first_token
        else:
            event = heappop(self.writing)[2].on_finish
        self._set_rate()
        return event

    def _set_rate(self) -> None:
        if running := len(self.writing):
            self.rate = self.engine.total_speed(running) / running


class Card:
    """Gives each engine that has work an equal slice of its time."""

    def __init__(self, gib: float) -> None:
        self.total_bytes = int(gib * GIB)
        self.others_bytes = 0
        self.held: dict[int, int] = {}
        self.next_event_at = math.inf
        self._active: list[Batch] = []
        self._now = 0.0

    @property
    def free_bytes(self) -> int:
        return self.total_bytes - self.others_bytes - sum(self.held.values())

    def add(self, batch: Batch, job: Job, now: float) -> None:
        self._advance(now)
        if not batch.reading and not batch.writing:
            self._active.append(batch)
        batch.reading.append(job)
        self._schedule()

    def pop_event(self) -> Callable[[], None]:
        self._advance(self.next_event_at)
        event = min(self._active, key=Batch.seconds_to_event).pop_event()
        self._schedule()
        return event

    def remove(self, batch: Batch, job: Job, now: float) -> float:
        self._advance(now)
        written = batch.remove(job)
        self._schedule()
        return written

    def _advance(self, now: float) -> None:
        for batch in self._active:
            batch.work((now - self._now) / len(self._active))
        self._now = now

    def _schedule(self) -> None:
        self._active = [batch for batch in self._active if batch.reading or batch.writing]
        soonest = min(map(Batch.seconds_to_event, self._active), default=None)
        wait = math.inf if soonest is None else max(0.0, soonest) * len(self._active)
        self.next_event_at = self._now + wait
