"""Readings that are stale, noisy, incomplete or missing."""

import random

from benchmarks.simulator.hardware import GIB, Engine
from engines.fit import Fit
from gateway.scheduling.scheduler import Scheduler
from gateway.scheduling.types import (
    Dispatch,
    MemoryReading,
    Prepare,
    QueueLimits,
    Reject,
    ReplicaSpec,
    Request,
    Start,
    Stop,
)


class Desk:
    """A scheduler with one 24 GiB device, and a model for each size given."""

    def __init__(self, free_gib, *sizes, device="gpu0"):
        self.scheduler, self.device, self.now = Scheduler(QueueLimits()), device, 0.0
        self.read(free_gib)
        for id, gib in enumerate(sizes):
            fit = Engine("e", {}, gib=gib, device=device).fit
            self.scheduler.add([ReplicaSpec(id=id, model=str(id), name="e", fit=fit)], self.now)

    def read(self, free_gib):
        self.now += 1
        reading = MemoryReading(24 * GIB, free_gib and int(free_gib * GIB), 24 * GIB)
        effects = self.scheduler.observe_devices({self.device: reading}, self.now)
        return kinds(effects + self.scheduler.tick(self.now))

    def ask(self, id):
        effects = self.scheduler.submit(Request(id=id, model=str(id), prompt_tokens=1), self.now)
        if effects == [Prepare(id)]:
            effects = self.scheduler.prepared(id, self.now)
        return kinds(effects)

    def serve(self, id, free_gib):
        assert self.ask(id) == [Start]
        self.read(free_gib)
        assert kinds(self.scheduler.started(id, {}, None, self.now)) == [Dispatch]
        self.scheduler.release(id, None, self.now)
        self.read(free_gib)


def kinds(effects):
    return [type(effect) for effect in effects]


def test_memory_that_a_reading_does_not_show_is_still_promised():
    desk = Desk(18, 10, 10, device="host")
    desk.serve(0, free_gib=18)
    assert desk.scheduler.device_view("host").others_bytes == 6 * GIB
    assert desk.ask(1) == [Stop]


def test_a_device_that_cannot_be_read_goes_by_promises_alone():
    desk = Desk(None, 14, 9, 13)
    desk.serve(0, None)
    desk.serve(1, None)
    assert desk.ask(2) == [Stop]


def test_a_start_waits_for_a_stopped_engine_s_memory_to_return():
    desk = Desk(24, 14, 14)
    desk.serve(0, free_gib=10)
    assert desk.ask(1) == [Stop]
    assert desk.scheduler.stopped(0, desk.now) == []
    assert desk.read(10) == []
    assert desk.read(24) == [Start]


def test_memory_that_never_returns_is_another_program_s():
    desk = Desk(24, 14, 14)
    desk.serve(0, free_gib=10)
    desk.ask(1)
    desk.scheduler.stopped(0, desk.now)
    assert [kind for _ in range(10) for kind in desk.read(10)] == [Reject]


def test_what_was_measured_replaces_the_estimate():
    desk = Desk(24, 10)
    desk.ask(0)
    desk.read(12)
    desk.scheduler.started(0, {"gpu0": 12 * GIB}, None, desk.now)
    desk.read(12)
    view = desk.scheduler.device_view("gpu0")
    assert (view.promised_bytes, view.others_bytes) == (12 * GIB, 0)


def test_ram_that_has_not_been_touched_yet_stays_promised():
    desk = Desk(24, 10, device="host")
    desk.ask(0)
    desk.scheduler.started(0, {"host": 6 * GIB}, None, desk.now)
    assert desk.scheduler.device_view("host").promised_bytes == 10 * GIB


def test_noisy_ram_stops_nothing():
    desk, chance = Desk(12, 10, device="host"), random.Random(0)
    desk.serve(0, free_gib=2)
    assert not any(desk.read(max(0, chance.uniform(-4, 4))) for _ in range(200))


def test_a_full_card_or_a_passing_allocation_stops_nothing_but_a_lasting_one_does():
    full = Desk(24, 24)
    full.serve(0, free_gib=0)
    assert not any(full.read(0) for _ in range(10))

    desk = Desk(24, 18)
    desk.serve(0, free_gib=6)
    assert not any(desk.read(free) for free in (0, 0, 6, 0, 1, 1, 1))
    assert [desk.read(0) for _ in range(3)] == [[], [], [Stop]]


def test_an_external_server_needs_no_device():
    scheduler = Scheduler(QueueLimits())
    fit = Fit(devices=(), footprint={}, context=None, slots=16)
    scheduler.add([ReplicaSpec(id=0, model="m", name="far", fit=lambda room: fit)], 0)
    scheduler.submit(Request(id=0, model="m", prompt_tokens=10**6, min_context=10**6), 0)
    assert kinds(scheduler.prepared(0, 0)) == [Start]
    assert kinds(scheduler.started(0, {}, None, 0)) == [Dispatch]
