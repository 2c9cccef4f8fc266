"""Whatever happens, in whatever order: nothing overcommitted, no request lost, no slot leaked."""

from contextlib import suppress
from itertools import count

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from engines.fit import Device, DeviceKind, Fit, NoFit
from engines.spec import Feature
from gateway.errors import Code, GatewayError
from gateway.scheduling.lifecycle import OVERDUE_SECONDS
from gateway.scheduling.scheduler import Scheduler
from gateway.scheduling.types import (
    Dispatch,
    Forget,
    MemoryReading,
    Pause,
    Prepare,
    Prior,
    Priority,
    QueueLimits,
    Reject,
    ReplicaSpec,
    Request,
    Role,
    Sample,
    Sleep,
    Start,
    State,
    Stop,
    Wake,
)

GIB = 2**30
CARDS = {"gpu0": 24 * GIB, "gpu1": 12 * GIB}
MAX_WAIT_SECONDS = 300
TOOLS = frozenset({Feature.TOOLS})


def fitter(gib, slots, shrinks=False):
    def fit(room):
        name = max(room, key=room.get, default=None)
        for share in (1, 0.5) if shrinks else (1,):
            if name and room[name] >= gib * share * GIB:
                return Fit(
                    devices=(Device(name, DeviceKind.CUDA, CARDS[name]),),
                    footprint={name: int(gib * share * GIB)},
                    context=int(4096 * share),
                    slots=slots,
                    pace=share,
                )
        return NoFit(f"It needs {gib} GiB.")

    return fit


def kind(model, name, fit, speed, **settings):
    prior = Prior(speed=speed, start_seconds=1)
    return {"model": model, "name": name, "fit": fit, "prior": prior, **settings}


KINDS = [
    kind("a", "solo", fitter(14, 1, shrinks=True), {1: 180}, preload=True),
    kind("a", "batch", fitter(20, 3), {1: 100, 3: 500}, features=TOOLS, idle_seconds=20),
    kind("a", "spare", fitter(4, 2), {}, role=Role.FALLBACK),
    kind("b", "copy", fitter(9, 1), {1: 100}, resident=True),
    kind("b", "copy", fitter(9, 1), {1: 100}, index=1),
    kind("c", "big", fitter(13, 2), {}),
]
picks = st.integers(0, 1000)


def pick(items, number):
    return sorted(items)[number % len(items)]


class Machine(RuleBasedStateMachine):
    """A runtime that keeps its own books, and answers effects late and in any order."""

    def __init__(self):
        super().__init__()
        self.scheduler = Scheduler(QueueLimits(max_queued=12, max_wait_seconds=MAX_WAIT_SECONDS))
        self.now, self.ids = 0.0, count()
        self.kinds, self.retired, self.dead = {}, set(), set()
        self.others, self.others_read = dict.fromkeys(CARDS, 0), dict.fromkeys(CARDS, 0)
        self.fits, self.held, self.orders, self.serving = {}, {}, {}, set()
        self.waiting, self.running, self.rejected, self.ordered_at = {}, {}, {}, {}
        self.requests, self.pausing, self.paused_on, self.unpausable = {}, set(), {}, set()
        self.read()
        self.add(KINDS)
        self.answer_all()

    def add(self, kinds):
        specs = [ReplicaSpec(id=next(self.ids), **kind) for kind in kinds]
        self.kinds |= {spec.id: kind for spec, kind in zip(specs, kinds, strict=True)}
        self.apply(self.scheduler.add(specs, self.now))

    def device(self, id):
        return self.fits[id].devices[0].name

    def used(self, name):
        return sum(size for id, size in self.held.items() if self.device(id) == name)

    def read(self):
        readings = {
            name: MemoryReading(total, max(0, total - self.others[name] - self.used(name)), total)
            for name, total in CARDS.items()
        }
        self.others_read = {
            name: min(self.others[name], total - self.used(name)) for name, total in CARDS.items()
        }
        self.apply(self.scheduler.observe_devices(readings, self.now))

    def apply(self, effects, crashed=None):
        for effect in effects:
            match effect:
                case Dispatch(id, replica):
                    self.check_dispatch(self.waiting.pop(id), replica)
                    self.running[id] = replica
                case Reject(id, error):
                    del self.waiting[id]
                    self.rejected[id] = error
                    if error.code in (Code.QUEUE_TIMEOUT, Code.QUEUE_FULL):
                        assert id not in self.paused_on, "a paused answer was refused a slot"
                    if error.code is Code.QUEUE_TIMEOUT:
                        assert self.requests[id].priority is not Priority.LOW
                case Pause(id):
                    assert id in self.running and self.requests[id].pausable
                    assert id not in self.pausing | self.unpausable
                    self.pausing.add(id)
                case Forget(id):
                    assert id in self.retired and id not in self.held and id not in self.orders
                    del self.kinds[id]
                case Prepare(id) | Start(id) | Stop(id) | Sleep(id) | Wake(id):
                    assert id not in self.orders, "two orders at once for one replica"
                    if not isinstance(effect, Prepare):
                        self.check_order(effect, id, urgent=id == crashed)
                    self.orders[id], self.ordered_at[id] = effect, self.now

    def check_dispatch(self, request, id):
        kind = self.kinds[id]
        assert id in self.serving
        assert list(self.running.values()).count(id) < self.fits[id].slots
        assert kind["model"] == request.model and request.pin in (None, kind["name"])
        assert request.needs <= kind.get("features", frozenset())
        assert not request.seeded or self.paused_on.get(request.id) in (None, kind["name"])
        assert request.min_context <= self.fits[id].context

    def check_order(self, order, id, urgent):
        if isinstance(order, Start):
            assert id not in self.held and id not in self.retired
            self.fits[id] = order.fit
            copies = [other for other in self.held if self.kinds[other]["name"] == "copy"]
            if self.kinds[id]["name"] == "copy":
                assert self.device(id) not in map(self.device, set(copies) - self.retired)
        name = self.device(id)
        if not urgent:
            changing = [i for i, other in self.orders.items() if not isinstance(other, Prepare)]
            changing = [i for i in changing if self.now - self.ordered_at[i] < OVERDUE_SECONDS]
            assert name not in map(self.device, changing), "two changes at once on one device"
        if isinstance(order, Start | Wake):
            self.held[id] = self.fits[id].footprint[name]
            assert self.used(name) + self.others_read[name] <= CARDS[name], "overcommitted"
        else:
            assert urgent or id not in self.running.values(), "stopped before it had drained"
            self.serving.discard(id)

    @rule(
        model=st.sampled_from("aaabc"),
        many=st.sampled_from([1, 1, 5]),
        twist=st.sampled_from(
            [
                *([{}] * 4),
                {"pin": "batch"},
                {"needs": TOOLS},
                {"min_context": 3000},
                {"side_task": True},
                {"conversation": 7},
                {"priority": Priority.LOW, "client": "other"},
                {"priority": Priority.HIGH},
                {"avoid": frozenset({0}), "retry": True},
                {"seeded": True, "begins_again": True},
            ]
        ),
        pausable=st.sampled_from([True, True, False]),
    )
    def arrive(self, model, many, twist, pausable):
        for _ in range(many):
            id = next(self.ids)
            request = Request(id=id, model=model, prompt_tokens=100, pausable=pausable, **twist)
            self.waiting[id] = self.requests[id] = request
            self.apply(self.scheduler.submit(request, self.now))

    @rule(first=st.sampled_from("abc"), second=st.sampled_from("abc"), pausable=st.booleans())
    def contend(self, first, second, pausable):
        """Chance alone seldom has an answer run for long while another request waits."""
        for model, many, priority in ((first, 2, Priority.LOW), (second, 1, Priority.HIGH)):
            self.arrive(model, many, {"priority": priority}, pausable)
            self.arrive(first, 1, {}, pausable=True)
            self.answer_all()
            self.wait(30)

    @precondition(lambda self: self.waiting)
    @rule(number=picks)
    def cancel(self, number):
        del self.waiting[id := pick(self.waiting, number)]
        self.apply(self.scheduler.release(id, None, self.now))

    @precondition(lambda self: self.running)
    @rule(number=picks, tokens=st.sampled_from([0, 1, 300]), seconds=st.floats(1e-6, 1e4))
    def finish(self, number, tokens=100, seconds=1.0):
        del self.running[id := pick(self.running, number)]
        self.pausing.discard(id)
        sample = Sample(
            prompt_tokens=number,
            cached_tokens=number // 2,
            output_tokens=tokens,
            first_token_seconds=seconds / 10,
            total_seconds=seconds,
        )
        self.apply(self.scheduler.release(id, sample, self.now))

    @precondition(lambda self: self.pausing)
    @rule(number=picks, outcome=st.sampled_from([0, 50, 50, "begins again", "cannot"]))
    def pause(self, number, outcome):
        """A number is how many tokens it had written."""
        self.pausing.remove(id := pick(self.pausing, number))
        if isinstance(outcome, str):
            self.unpausable |= {id} if outcome == "cannot" else set()
            self.scheduler.cannot_continue(id, begins_again=outcome != "cannot")
            return
        self.paused_on[id] = self.kinds[self.running.pop(id)]["name"]
        self.waiting[id] = self.requests[id]
        times = {"first_token_seconds": 0.1, "total_seconds": 0}
        sample = Sample(prompt_tokens=100, cached_tokens=0, output_tokens=outcome, **times)
        self.apply(self.scheduler.paused(id, sample if outcome else None, self.now))

    @precondition(lambda self: self.orders)
    @rule(number=picks, outcome=st.sampled_from(["ok", "ok", "failed", "out of memory"]))
    def answer(self, number, outcome="ok"):
        scheduler, id = self.scheduler, pick(self.orders, number)
        order = self.orders[id]
        fails = outcome != "ok" or id in self.dead
        self.dead.discard(id)
        if fails or isinstance(order, Stop):
            self.held.pop(id, None)
        elif isinstance(order, Sleep):
            self.held[id] = GIB
        self.read()
        del self.orders[id]
        if fails:
            self.apply(scheduler.failed(id, outcome, self.now, out_of_memory=outcome != "failed"))
        elif isinstance(order, Prepare):
            self.apply(scheduler.prepared(id, self.now))
        elif isinstance(order, Stop):
            self.apply(scheduler.stopped(id, self.now))
        elif isinstance(order, Sleep):
            self.apply(scheduler.slept(id, {self.device(id): GIB}, self.now))
        else:
            if self.kinds[id]["name"] == "batch":
                scheduler.can_sleep(id, self.now)
            self.serving.add(id)
            self.apply(scheduler.started(id, {self.device(id): self.held[id]}, None, self.now))

    @rule()
    def answer_all(self):
        for _ in range(50):
            if not self.orders:
                return
            self.answer(0)
        raise AssertionError("engines start and stop without end")

    @precondition(lambda self: self.held.keys() - self.orders.keys())
    @rule(number=picks)
    def crash(self, number):
        id = pick(self.held.keys() - self.orders.keys(), number)
        self.serving.discard(id)
        self.apply(self.scheduler.crashed(id, "killed", self.now), crashed=id)
        assert isinstance(self.orders[id], Stop)

    @precondition(lambda self: any(isinstance(o, Sleep | Wake) for o in self.orders.values()))
    @rule(number=picks)
    def crash_during_an_order(self, number):
        id = pick([i for i, o in self.orders.items() if isinstance(o, Sleep | Wake)], number)
        self.dead.add(id)
        self.apply(self.scheduler.crashed(id, "killed", self.now))

    @precondition(lambda self: any(isinstance(o, Start) for o in self.orders.values()))
    @rule(number=picks)
    def hang(self, number):
        id = pick([i for i, order in self.orders.items() if isinstance(order, Start)], number)
        self.wait(OVERDUE_SECONDS)
        seconds = self.now - self.ordered_at[id]
        self.apply(self.scheduler.observe_inactivity(id, seconds, self.now))

    @rule(name=st.sampled_from(list(CARDS)), gib=st.sampled_from([0, 0, 3, 10]))
    def another_program(self, name, gib):
        self.others[name] = gib * GIB

    @rule(seconds=st.sampled_from([0.25, 1, 3, 30]))
    def wait(self, seconds):
        self.now += seconds
        self.read()
        self.apply(self.scheduler.tick(self.now))

    @rule(number=picks, load=st.booleans())
    def administer(self, number, load):
        id = pick(self.kinds.keys() - self.retired, number)
        with suppress(GatewayError):
            self.apply((self.scheduler.load if load else self.scheduler.unload)(id, self.now))

    @rule(number=picks)
    def reload(self, number):
        id = pick(self.kinds.keys() - self.retired, number)
        old = [
            i
            for i in self.kinds.keys() - self.retired
            if self.kinds[i]["name"] == self.kinds[id]["name"]
        ]
        self.retired.update(old)
        self.add([self.kinds[i] for i in old])
        self.apply(self.scheduler.retire(old, self.now))

    @invariant()
    def the_books_agree(self):
        for id in self.kinds:
            assert self.scheduler.view(id).running == list(self.running.values()).count(id)
        assert sum(map(self.scheduler.queued, "abc")) == len(self.waiting)
        paused = self.waiting.keys() & self.paused_on
        assert sum(map(self.scheduler.queued_paused, "abc")) == len(paused)
        for name, total in CARDS.items():
            assert self.used(name) <= self.scheduler.device_view(name).promised_bytes <= total

    def teardown(self):
        """Once the faults end, whatever is waiting is served, and not merely timed out."""
        self.others, self.rejected = dict.fromkeys(CARDS, 0), {}
        self.scheduler.limits = QueueLimits(max_wait_seconds=1e6)
        for _ in range(200):
            if not (self.waiting or self.running or self.orders):
                break
            self.answer_all()
            while self.running:
                self.finish(0)
            self.wait(5)
        assert not self.waiting, [self.scheduler.view(id) for id in self.kinds]
        assert Code.QUEUE_TIMEOUT not in {error.code for error in self.rejected.values()}
        self.the_books_agree()
        assert State.DRAINING not in map(self.scheduler.state, self.kinds)


TestScheduler = Machine.TestCase
TestScheduler.settings = settings(max_examples=60, stateful_step_count=60)
