"""Recorded traffic: when each request came, how long it was, and its conversation.

A file is a CSV of `seconds`, `prompt_tokens`, `output_tokens`, `conversation` (empty if unknown)
and `shared_tokens`, the prefix in common with that conversation's previous request.
"""

import csv
import math
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks.simulator.world import Answer, World


@dataclass(frozen=True)
class Turn:
    seconds: float
    prompt_tokens: int
    output_tokens: int
    shared_tokens: int = 0


@dataclass(frozen=True)
class Recording:
    conversations: Sequence[Sequence[Turn]]
    """A request of no known conversation is one by itself."""
    agents: bool = False
    """Each waits for an answer, and then for the recorded gap. Others keep to their times."""

    def sample(self, keep: float, seed: int) -> "Recording":
        """Keep each whole conversation with this probability, as one GPU's share of a cluster."""
        chance = random.Random(seed)
        return replace(
            self, conversations=[c for c in self.conversations if chance.random() < keep]
        )

    def within(self, context: int) -> "Recording":
        """Scale down the prompts of each conversation that is longer than the context."""
        return replace(self, conversations=[_scaled(c, context) for c in self.conversations])


def read(path: Path) -> Recording:
    """It is of agents if it has several conversations, and every one starts at 0."""
    found: defaultdict[str | int, list[Turn]] = defaultdict(list)
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = csv.DictReader(file)
        for row in rows:
            try:
                found[row["conversation"] or rows.line_num].append(_turn(row))
            except KeyError as error:
                raise ValueError(f"{path}: there is no column {error}") from None
            except (TypeError, ValueError) as error:
                raise ValueError(f"{path}:{rows.line_num}: {error}") from None
    conversations = [sorted(turns, key=lambda turn: turn.seconds) for turns in found.values()]
    agents = len(conversations) > 1 and not any(turns[0].seconds for turns in conversations)
    return Recording(conversations, agents)


def _turn(row: dict[str, str]) -> Turn:
    seconds = float(row["seconds"])
    if not 0 <= seconds < math.inf:
        raise ValueError(f"`seconds` is {seconds}")
    prompt, output = (max(1, int(row[name])) for name in ("prompt_tokens", "output_tokens"))
    return Turn(seconds, prompt, output, int(row["shared_tokens"] or 0))


def _scaled(turns: Sequence[Turn], context: int) -> list[Turn]:
    turns = [replace(turn, output_tokens=min(turn.output_tokens, context // 2)) for turn in turns]
    scale = min(1, *((context - turn.output_tokens) / turn.prompt_tokens for turn in turns))
    return [
        replace(
            turn,
            prompt_tokens=max(1, int(turn.prompt_tokens * scale)),
            shared_tokens=int(turn.shared_tokens * scale),
        )
        for turn in turns
    ]


def replay(world: World, recording: Recording) -> list[Answer]:
    """Play it from now, until every request has been answered."""
    earlier, total = len(world.answers), sum(map(len, recording.conversations))

    def ask(conversation: int, index: int) -> None:
        turns = recording.conversations[conversation]
        turn, then = turns[index], None
        if recording.agents and index + 1 < len(turns):
            gap = turns[index + 1].seconds - turn.seconds
            then = partial(world.after, gap, partial(ask, conversation, index + 1))
        world.send(
            turn.output_tokens,
            then,
            prompt_tokens=turn.prompt_tokens,
            shared_tokens=turn.shared_tokens,
            conversation=conversation,
            pausable=True,
        )

    for conversation, turns in enumerate(recording.conversations):
        for index, turn in enumerate(turns[:1] if recording.agents else turns):
            world.after(turn.seconds, partial(ask, conversation, index))
    while len(answers := world.answers[earlier:]) < total or any(
        answer.finished_at == math.inf for answer in answers
    ):
        world.run(60)
    return answers
