"""Sends a batch of embeddings or of documents to rank in parts, each of which waits its turn.

So other requests are served in between, an engine is never long silent, a client that leaves stops
the work, and a failover repeats only the part that was under way.
"""

from array import array
from collections.abc import Awaitable, Callable, Sequence
from math import inf
from typing import Any, NamedTuple, TypeAlias, TypeVar

from engines.messages import Embeddings, Ranking, Usage
from engines.truncation import Truncator
from gateway.runtime.prompts import Prompter
from gateway.runtime.replica import Replica
from gateway.runtime.request import Route

PART_SECONDS = 1.0  # About how long a request waits behind a batch.
FIRST_INPUTS, FIRST_TOKENS = 8, 1024  # Before the engine has been timed. No part is made smaller.
MOST_GROWTH = 8
MOST_VALUES = 2**18  # in a part's vectors, which are then decoded in about 20 ms
LATENCY_MARGIN = 1.5  # Parts grow to this many times the quickest, or a distant server would idle.

_CHARACTERS_PER_TOKEN = 4
_VALUE_BYTES = array("d").itemsize

T = TypeVar("T")


class Answered(NamedTuple):
    answer: Any
    route: Route
    replica: Replica
    seconds: float


Ask: TypeAlias = Callable[[Prompter | Truncator], Awaitable[Embeddings | Ranking]]
Send: TypeAlias = Callable[[Ask, int, int], Awaitable[Answered]]
"""Relays a part, given also its tokens and the bytes that the batch's results will take."""


async def embed(send: Send, inputs: Sequence[str | list[int]]) -> tuple[Route, Embeddings]:
    def ask(part: slice) -> Ask:
        return lambda engine: engine.embed(inputs[part])

    def packed(answer: Embeddings) -> Sequence[Sequence[float]]:
        """As a list, a vector takes four times the memory."""
        if len(answer.vectors) == len(inputs):
            return answer.vectors
        return [array("d", vector) for vector in answer.vectors]

    route, vectors, usage = await _in_parts(send, list(map(_tokens, inputs)), ask, packed)
    return route, Embeddings(vectors, usage)


async def rerank(send: Send, query: str, documents: Sequence[str]) -> tuple[Route, Ranking]:
    def ask(part: slice) -> Ask:
        return lambda engine: engine.rerank(query, documents[part])

    tokens = [_tokens(query) + _tokens(each) for each in documents]
    route, scores, usage = await _in_parts(send, tokens, ask, lambda answer: answer.scores)
    return route, Ranking(scores, usage)


async def _in_parts(
    send: Send,
    tokens: list[int],
    ask: Callable[[slice], Ask],
    results_of: Callable[[Any], Sequence[T]],
) -> tuple[Route, list[T], Usage]:
    results: list[T] = []
    weights: dict[str, object] = {}
    sizer, counted_tokens, dimensions = _Sizer(), 0, 1
    while True:
        part = sizer.next_part(tokens, len(results), MOST_VALUES // dimensions)
        held_bytes = len(tokens) * dimensions * _VALUE_BYTES if results else 0
        answer, route, replica, seconds = await send(ask(part), sum(tokens[part]), held_bytes)
        if weights.setdefault(route.variant, _weights_of(replica)) != _weights_of(replica):
            # A reload has changed them, and the results of two sets cannot be compared.
            results, weights, counted_tokens = [], {route.variant: _weights_of(replica)}, 0
            continue
        results += results_of(answer)
        counted_tokens += answer.usage.prompt_tokens
        if len(results) == len(tokens):
            return route, results, Usage(counted_tokens)
        sizer.timed(seconds)
        if isinstance(answer, Embeddings):
            dimensions = max(1, len(answer.vectors[0]))
        del answer  # It is not held while the next part waits.


class _Sizer:
    """Sizes each part by the time that the last one took. An engine's cost may go by either the
    inputs or their tokens, so a part's size is the greater of the two, in first parts."""

    def __init__(self) -> None:
        self._size = self._last_size = 1.0
        self._quickest_seconds = inf

    def next_part(self, tokens: list[int], start: int, most_inputs: int) -> slice:
        end = min(len(tokens), start + min(most_inputs, int(self._size * FIRST_INPUTS)))
        stop, total = start + 1, tokens[start]
        while stop < end and total + tokens[stop] <= self._size * FIRST_TOKENS:
            stop, total = stop + 1, total + tokens[stop]
        self._last_size = max((stop - start) / FIRST_INPUTS, total / FIRST_TOKENS)
        return slice(start, stop)

    def timed(self, seconds: float) -> None:
        self._quickest_seconds = min(self._quickest_seconds, seconds)
        wanted_seconds = max(PART_SECONDS, LATENCY_MARGIN * self._quickest_seconds)
        growth = wanted_seconds / max(seconds, wanted_seconds / MOST_GROWTH)
        self._size = max(1.0, self._last_size * growth)


def _tokens(input: str | list[int]) -> int:
    return len(input) // _CHARACTERS_PER_TOKEN + 1 if isinstance(input, str) else len(input)


def _weights_of(replica: Replica) -> object:
    info, spec = replica.resolved.info, replica.spec
    return info.identity if info else (spec.command, spec.url, spec.remote_model)
