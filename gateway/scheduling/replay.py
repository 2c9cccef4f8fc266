"""Replays recent requests through the latency model: how long would they have taken otherwise?

A speed for one load says little when the load changes with every arrival. A replay has the
queueing, the prompts that hold up every running answer, and the price of each shift.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable
from copy import copy
from functools import cache, cached_property
from heapq import heappop, heappush
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct

from gateway.scheduling.latency_model import Forecast
from gateway.scheduling.queue import MAX_YIELD_TURNS

# Waiting for the first token counts this much more, since a client sees nothing meanwhile.
SILENCE_WEIGHT = 0.25
# A request that comes this soon after an answer was sent by the client that got that answer.
REACTION_SECONDS = 0.1
# A waiting request lets one more go first for each this many tokens that must be read of it.
TOKENS_PER_TURN = 256
# A rise in load can end a busy engine's turn at once. A fall must last this long.
SETTLE_SECONDS = 10.0
# A load is expected to last this many rounds more, since others come while it is served.
ROUNDS_AHEAD = 2
# A conversation is taken to be over after this long. Providers keep cached prompts as long.
LIVE_SECONDS = 300.0
# How many of the latest answers a request is matched with. More seldom end in the same instant.
_CANDIDATES = 8


def yield_turns(unread_tokens: int) -> int:
    return min(MAX_YIELD_TURNS, unread_tokens // TOKENS_PER_TURN)


class Record(Struct, frozen=True):
    """A request that has been answered."""

    arrived_at: float
    finished_at: float
    prompt_tokens: int
    cached_tokens: int
    """What an engine that had served all the earlier requests would not have had to read."""
    output_tokens: int
    conversation: int | None
    pausable: bool
    variant: str | None = None
    """Which one served it, if that was all: with no batch limit, no pause and no wait for it."""


class Traffic:
    """Records, and which answer each one's client waited for.

    Such a request comes later if that answer does. Without that, a replay on a slower engine would
    build a queue that those clients could never have built.
    """

    def __init__(self, records: Iterable[Record]) -> None:
        self.records = sorted(records, key=attrgetter("arrived_at"))
        self.unprompted: list[tuple[float, int]] = []
        """The times and indexes of those that waited for no answer."""
        self.followers: dict[int, tuple[float, int]] = {}
        """By the index of an answer: the pause after it, and the index of the next request."""
        ends = sorted((record.finished_at, index) for index, record in enumerate(self.records))
        self.ended_at = ends[-1][0] if ends else -math.inf
        self.seconds = sum(record.finished_at - record.arrived_at for record in self.records)
        latest: dict[int | None, int] = {}
        for index, record in enumerate(self.records):
            at, before = record.arrived_at, latest.get(record.conversation)
            if before is None or not self._follows(before, at, math.inf):
                position = bisect_right(ends, (at, math.inf))
                just_ended = (
                    other for _, other in reversed(ends[max(0, position - _CANDIDATES) : position])
                )
                before = next((i for i in just_ended if self._follows(i, at)), None)
            if before is None:
                self.unprompted.append((at, index))
            else:
                self.followers[before] = at - self.records[before].finished_at, index
            if record.conversation is not None:
                latest[record.conversation] = index

    def denser(self, factor: float) -> "Traffic":
        """The same requests, with the times between them divided by this."""
        traffic = copy(self)
        traffic.unprompted = [(at / factor, index) for at, index in self.unprompted]
        traffic.followers = {i: (pause / factor, j) for i, (pause, j) in self.followers.items()}
        return traffic

    def since(self, time: float) -> dict[int, Record]:
        """Those that were answered after it, by index."""
        return {i: record for i, record in enumerate(self.records) if record.finished_at > time}

    def arrival_rate(self, now: float) -> float:
        """Requests a second that would come even if none were being answered."""
        if not self.unprompted:
            return 0.0
        return len(self.unprompted) / max(now - self.unprompted[0][0], REACTION_SECONDS)

    def cache_seconds(self, speeds: "Speeds", now: float) -> float:
        """How long it takes, at these speeds, to read the live conversations' prompts again."""
        conversations, tokens = self._live
        if not conversations or now - self.ended_at > LIVE_SECONDS:
            return 0.0
        return conversations * speeds.read_seconds(tokens, 0, 1)

    @cached_property
    def reuse(self) -> float:
        """The share of prompt tokens that had been seen before, after the first answer."""
        first_end = min((record.finished_at for record in self.records), default=math.inf)
        later = [record for record in self.records if record.arrived_at >= first_end]
        return sum(r.cached_tokens for r in later) / (sum(r.prompt_tokens for r in later) or 1)

    @cached_property
    def _live(self) -> tuple[float, float]:
        """How many of the recent conversations are expected to go on, and their mean length."""
        recent = self.since(self.ended_at - LIVE_SECONDS).values()
        lengths = {record.conversation: record.prompt_tokens for record in recent}
        return self.reuse * len(lengths), sum(lengths.values()) / (len(lengths) or 1)

    def _follows(self, index: int, at: float, within: float = REACTION_SECONDS) -> bool:
        return index not in self.followers and 0 <= at - self.records[index].finished_at < within


class Speeds(dict[int, tuple[float, float, float, float]]):
    """By batch size: a request's fixed time, the two terms of its prompt, and a step's time."""

    def __init__(self, forecast: Forecast, bias: Callable[[int], float] = lambda _: 1.0) -> None:
        """`bias` multiplies the predicted times, by batch size."""
        self.forecast, self.bias = forecast, cache(bias)

    def __missing__(self, running: int) -> tuple[float, float, float, float]:
        fixed, prompt, growth, output, slowing = self.forecast.terms(running)
        typical, bias = self.forecast.typical, self.bias(running)
        step = running * (output + slowing * (typical.prompt + typical.output / 2))
        found = fixed * bias, prompt * bias, growth * bias, step * bias
        self[running] = found
        return found

    def read_seconds(self, prompt: float, cached: float, running: int) -> float:
        fixed, base, growth, _ = self[running]
        return fixed + (prompt - cached) * (base + growth * (prompt + cached) / 2)


class Gear:
    """An engine's speeds, and how many requests it runs at once.

    One more than that starts whenever none has for as long as a typical answer takes.
    """

    def __init__(self, speeds: Speeds, limit: float, cache_seconds: float = 0.0) -> None:
        """`cache_seconds` is what it would take to read the prompts that another has cached."""
        self.cache_seconds = cache_seconds
        self.speeds, self.limit = speeds, int(min(limit, speeds.forecast.slots))

    def delay(self, load: int) -> float:
        """Seconds for a typical request, waiting included, at a steady load."""
        running, speeds = min(load, self.limit), self.speeds
        return speeds.forecast.latency(running) * speeds.bias(running) * load / running

    def alone(self, traffic: Traffic, *, in_order: bool = False) -> "Outcome":
        return replay(traffic, lambda _: self, in_order=in_order)

    def takes_over(
        self, old: "Gear", load: int, running: int, wanted_seconds: float, *, sure: bool
    ) -> bool:
        """True if it should take over now, having been the better gear for this long.

        Unless the load is `sure`, as a rise is, it may be only a dip and must last first.
        Rent or buy: what it would have saved by a few rounds from now must repay moving or
        finishing the running answers, and reading the live conversations again.
        """
        if not running and (not self.cache_seconds or wanted_seconds >= LIVE_SECONDS):
            return True
        if running and not sure and wanted_seconds < SETTLE_SECONDS:
            return False
        typical, before = self.speeds.forecast.typical, old.delay(load)
        reading = self.speeds.read_seconds(typical.prompt + typical.output / 2, 0, 1)
        saved = (1 - self.delay(load) / before) * (wanted_seconds + ROUNDS_AHEAD * before)
        # The longest of several answers is longer than most by about the logarithm of their number.
        finishing = (
            typical.output * old.speeds[running][3] * (1 + math.log(running)) if running else 0
        )
        return saved >= max(min(running * reading, finishing), self.cache_seconds)


class Outcome(NamedTuple):
    latencies: list[float]
    """By the index of the record."""
    cost: float
    """Their sum, with the extra weight of silence."""
    peak_load: int


def replay(traffic: Traffic, gear_for: Callable[[int], Gear], *, in_order: bool = False) -> Outcome:
    """`gear_for` gives the gear that is wanted at each load. An engine alone serves `in_order`."""
    records, followers, coming = traffic.records, traffic.followers, traffic.unprompted.copy()
    waiting: list[tuple[int, int]] = []
    writing: list[tuple[float, int]] = []  # By the value of `steps` at which each is done.
    latencies = [0.0] * len(records)
    caches: dict[int, dict[Gear, int]] = {}
    now = steps = silence = wanted_at = entered_at = 0.0
    arrivals = peak_load = shifted_at_load = 0
    gear = first = gear_for(1)

    def read(index: int, written: float = 0.0) -> float:
        record = records[index]
        tokens, cached = record.prompt_tokens, record.cached_tokens * (gear is first)
        if record.conversation is not None:
            held = caches.setdefault(record.conversation, {first: record.cached_tokens})
            cached = min(record.cached_tokens, held.get(gear, 0))
            held[gear] = tokens + record.output_tokens
        return gear.speeds.read_seconds(tokens + written, cached, len(writing) or 1)

    while coming or waiting or writing:
        while coming and coming[0][0] <= now:
            at, index = heappop(coming)
            record, latencies[index], arrivals = records[index], -at, arrivals + 1
            turns = 0 if in_order else yield_turns(record.prompt_tokens - record.cached_tokens)
            heappush(waiting, (arrivals + turns, index))
            if len(waiting) == 1 and len(writing) < gear.limit:
                break  # It was dispatched before the next one came.
        if not (load := len(waiting) + len(writing)):
            now = coming[0][0]
            continue
        peak_load = max(peak_load, load)

        if (wanted := gear_for(load)) is gear:
            wanted_at = now
        elif wanted.takes_over(
            gear, load, len(writing), now - wanted_at, sure=load > shifted_at_load
        ):
            step = gear.speeds[len(writing) or 1][3]
            gear, shifted_at_load, wanted_at = wanted, load, now
            left = (max(writing)[0] - steps) * step if writing else 0.0
            if all(records[index].pausable for _, index in writing):
                written = ((i, records[i].output_tokens - done + steps) for done, i in writing)
                left = min(left, sum(read(*each) for each in written))
            now += left

        running, next_at = len(writing), coming[0][0] if coming else math.inf
        if waiting and running < gear.speeds.forecast.slots:
            due_at = entered_at + gear.speeds.forecast.latency(gear.limit)
            if running < gear.limit or due_at <= now:
                index = heappop(waiting)[1]
                heappush(writing, (steps + records[index].output_tokens, index))
                entered_at, now = now, now + read(index)
                silence += now + latencies[index]
                continue
            next_at = min(next_at, due_at)
        step = gear.speeds[running][3]
        if next_at < (done_at := now + (writing[0][0] - steps) * step):
            steps, now = steps + max(0.0, next_at - now) / (step or 1), max(now, next_at)
        else:
            now, (steps, index) = done_at, heappop(writing)
            latencies[index] += now
            if follower := followers.get(index):
                heappush(coming, (now + follower[0], follower[1]))
    return Outcome(latencies, sum(latencies) + SILENCE_WEIGHT * silence, peak_load)
