"""Carries a request to an engine and its answer back, across as many engines as that takes."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from msgspec import structs

from engines.base import Instance
from engines.errors import EngineError
from engines.messages import Delta, Embeddings, Finish, Generation, Ranking
from engines.transcript import Transcript
from gateway.config.schema import Config
from gateway.runtime.delivery import Collector, Delivery, Recipient
from gateway.runtime.desk import Desk, Turn
from gateway.runtime.job import Job, Route
from gateway.runtime.passage import Passage

T = TypeVar("T")

_TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")


class Relay:
    def __init__(self, desk: Desk, config: Callable[[], Config]) -> None:
        self._desk = desk
        self._config = config

    async def stream(
        self, job: Job, request: Generation, recipient: Recipient, *, restartable: bool = False
    ) -> Finish:
        """After a failover the answer carries on, or if `restartable`, starts afresh."""
        with Passage(self._desk, job, request, request.body.get("max_tokens")) as passage:
            request = _without_tools(request) if passage.tools_dropped else request
            transcript = Transcript(request, job.prompt_tokens)
            try:
                while True:
                    turn = await passage.board(transcript.tokens)
                    try:
                        rest = await _rest_of(transcript, turn) if transcript.tokens else request
                        delivery = Delivery(passage, turn, transcript, recipient)
                        finish = await delivery.of(rest) if rest else Finish("length")
                    except EngineError as error:
                        if restartable:
                            transcript = Transcript(request, job.prompt_tokens)
                        await self._recover(passage, turn, error, transcript)
                    else:
                        passage.succeeded(turn, finish.usage)
                        return transcript.settle(finish)
            finally:
                passage.usage = transcript.usage

    async def complete(self, job: Job, request: Generation) -> tuple[Route, list[Delta], Finish]:
        finish = await self.stream(job, request, answer := Collector(), restartable=True)
        return answer.route, answer.deltas, finish

    async def embed(self, job: Job, inputs: Sequence[str | list[int]]) -> tuple[Route, Embeddings]:
        with Passage(self._desk, job, inputs, max_tokens=1) as passage:
            return await _call(passage, lambda engine: engine.embed(inputs))

    async def rerank(self, job: Job, query: str, documents: Sequence[str]) -> tuple[Route, Ranking]:
        with Passage(self._desk, job, (query, documents), max_tokens=1) as passage:
            return await _call(passage, lambda engine: engine.rerank(query, documents))

    async def count_tokens(self, job: Job, request: Generation) -> tuple[Route, int | None]:
        with Passage(self._desk, job, request, max_tokens=1) as passage:
            counted = _without_tools(request) if passage.tools_dropped else request
            return await _call(passage, lambda engine: engine.count_tokens(counted))

    async def _recover(
        self, passage: Passage, turn: Turn, error: EngineError, transcript: Transcript
    ) -> None:
        if not transcript.tokens:
            await passage.recover(turn, error)
            return
        allowed = self._config().server.continue_streams
        obstacle = transcript.obstacle if allowed else "server.continue_streams is off"
        await passage.recover(turn, error, begun=True, obstacle=obstacle)


async def _call(passage: Passage, ask: Callable[[Instance], Awaitable[T]]) -> tuple[Route, T]:
    """Relay a request whose answer comes in one piece."""
    while True:
        turn = await passage.board()
        try:
            answer = await turn.watch.wait(ask(turn.run.instance))
        except EngineError as error:
            await passage.recover(turn, error)
            continue
        route = passage.answering(turn)
        if isinstance(answer, Embeddings | Ranking):
            passage.usage = answer.usage
        passage.succeeded(turn, None)
        return route, answer


async def _rest_of(transcript: Transcript, turn: Turn) -> Generation | None:
    count = turn.run.instance.count_tokens
    before = await turn.watch.wait(count(transcript.request))
    after = await turn.watch.wait(count(transcript.with_prefix))
    return transcript.remainder(after - before if before and after and after > before else None)


def _without_tools(request: Generation) -> Generation:
    body = {key: value for key, value in request.body.items() if key not in _TOOL_FIELDS}
    return structs.replace(request, body=body)
