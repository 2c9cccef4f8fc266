"""Simulated users. Each sends its next request once the last has been answered."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks.simulator.world import Answer, World

MINUTE = 60.0
ANSWER_TOKENS = (64, 512)
SHORT_PROMPT_TOKENS = (32, 256)
LONG_PROMPT_TOKENS = (2000, 4000)
# How many times as fast as prose an answer that copies its prompt is, for a lone user.
COPY_SPEEDUP = (1.5, 5.0)


@dataclass(frozen=True)
class Phase:
    start: float
    end: float
    users: int
    prompt_tokens: tuple[int, int] = SHORT_PROMPT_TOKENS
    pause_seconds: float = 0.0
    """The mean time between an answer and the same user's next request."""
    copying: float = 0.0
    """The share of answers that copy their prompts."""


@dataclass(frozen=True)
class Trace:
    phases: Sequence[Phase]
    bursts: Sequence[Phase] = ()
    """Users who come on top of those of the phase."""

    @property
    def end(self) -> float:
        return self.phases[-1].end


def bursts_until(end: float, every: float) -> list[Phase]:
    return [Phase(at * every, at * every + 5, 8) for at in range(1, int((end - 5) / every) + 1)]


def steady(users: int, prompt_tokens: tuple[int, int] = SHORT_PROMPT_TOKENS) -> Trace:
    return Trace([Phase(0, 10 * MINUTE, users, prompt_tokens)])


SHORT_TRACES = {
    "solo": steady(1),
    "high load": steady(16),
    "bursts": Trace(steady(1).phases, bursts_until(10 * MINUTE, every=MINUTE)),
    "long prompts, solo": steady(1, LONG_PROMPT_TOKENS),
    "long prompts, high load": steady(8, LONG_PROMPT_TOKENS),
}
# Their load keeps crossing the point where the best engine changes.
PAUSING_TRACES = {
    f"{users} users who pause for {seconds} s": Trace(
        [Phase(0, 30 * MINUTE, users, pause_seconds=seconds)]
    )
    for users, seconds in ((3, 5), (8, 15))
}
BY_TURNS = "copies and prose by turns"
COPYING_TRACES = {
    **{
        f"{users} at once, {share:.0%} copies": Trace([Phase(0, 20 * MINUTE, users, copying=share)])
        for users, share in ((1, 0.2), (1, 0.5), (1, 0.9), (4, 0.5), (16, 0.5))
    },
    BY_TURNS: Trace(
        [Phase(n * 2 * MINUTE, (n + 1) * 2 * MINUTE, 1, copying=n % 2) for n in range(10)]
    ),
    "one who copies, then 8 who do not": Trace(
        [
            Phase(n * 2 * MINUTE, (n + 1) * 2 * MINUTE, 8 if n % 2 else 1, copying=1 - n % 2)
            for n in range(10)
        ]
    ),
}


def mixed_day(seed: int, hours: float = 8) -> Trace:
    """One user for 5 to 20 minutes, then 8 or 16 for 2 to 10, with a burst every 10 minutes."""
    chance, now = random.Random(seed), 0.0
    phases: list[Phase] = []
    while now < hours * 60 * MINUTE:
        if len(phases) % 2:
            users, minutes = chance.choice((8, 16)), chance.uniform(2, 10)
        else:
            users, minutes = 1, chance.uniform(5, 20)
        phases.append(Phase(now, now := now + minutes * MINUTE, users))
    return Trace(phases, bursts_until(now, every=10 * MINUTE))


def add_users(world: World, phase: Phase, seed: object = 0, **fields: Any) -> None:
    """The phase's times count from now. Whatever serves them, the users ask the same things."""
    end, fields = world.now + phase.end, {"pausable": True} | fields

    def ask(chance: random.Random) -> None:
        if world.now < end:
            prompt, tokens = chance.randint(*phase.prompt_tokens), chance.randint(*ANSWER_TOKENS)
            copies = phase.copying and chance.random() < phase.copying
            speedup = chance.uniform(*COPY_SPEEDUP) if copies else 1.0
            then = partial(ask, chance)
            if phase.pause_seconds:
                then = partial(world.after, chance.expovariate(1 / phase.pause_seconds), then)
            world.send(tokens, then, prompt_tokens=prompt, speedup=speedup, **fields)

    for user in range(phase.users):
        world.after(phase.start, partial(ask, random.Random(f"{seed} {phase.start} {user}")))


def play(world: World, trace: Trace, seed: int = 0) -> list[list[Answer]]:
    """Run the trace from now, and give the answers by the phase in which they were asked for."""
    origin, earlier = world.now, len(world.answers)
    for phase in (*trace.phases, *trace.bursts):
        add_users(world, phase, seed)
    world.run(trace.end + 3 * MINUTE)
    answers = world.answers[earlier:]
    assert not any(answer.error for answer in answers), "a request was refused"
    # Summed as `add_users` does, or rounding could put the first requests in the phase before.
    spans = [(origin + phase.start, origin + phase.end) for phase in trace.phases]
    return [[answer for answer in answers if start <= answer.sent_at < end] for start, end in spans]


def ms_per_token(answers: Iterable[Answer]) -> float:
    """Mean time per output token, waiting included."""
    seconds = tokens = 0.0
    for answer in answers:
        seconds += answer.finished_at - answer.sent_at
        tokens += answer.tokens
    return 1000 * seconds / tokens
