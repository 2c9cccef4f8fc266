"""The requests that every OpenAI-compatible server takes. Adapters subclass it for their quirks."""

import math
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, ClassVar, Protocol

from engines.base import Instance, Loaded, Sink
from engines.errors import ContextOverflow, EngineError, Fault
from engines.http import wire
from engines.http.answer import StreamParser
from engines.http.channel import HttpResponse
from engines.http.client import HttpClient
from engines.http.forced_call import Events, demands_call, enforcing_tool_choice
from engines.http.metrics import read_metrics
from engines.http.reading import Reading
from engines.http.request import alternatives_wanted, body_of
from engines.messages import Delta, Embeddings, EngineMetrics, Finish, Generation, Ranking, Usage

_PATHS = {"chat": "chat/completions", "completion": "completions"}
_UNRELATED = ("What is the capital of France?", ["Beat the eggs, then fold in the flour."])


class EngineServer(Protocol):
    """A server's life: that of a process of ours, or of one that runs elsewhere."""

    @property
    def client(self) -> HttpClient: ...
    @property
    def pid(self) -> int | None: ...
    async def wait(self) -> str: ...
    async def stop(self) -> None: ...


class ServerInstance(Instance):
    enforces_tool_choice: ClassVar[bool] = True

    def __init__(self, server: EngineServer, model: str, loaded: Loaded | None = None) -> None:
        self.server, self.client, self.pid = server, server.client, server.pid
        self.model = model
        self.loaded = loaded or Loaded()
        self._has_metrics = True
        self._scores_are_logits: bool | None = None

    def payload(self, request: Generation) -> dict[str, Any]:
        """The body to send, as a new dictionary."""
        body, context = body_of(request, request.adapter or self.model), self.loaded.context
        if context and body.get("max_tokens", 0) >= context:
            body["max_tokens"] = max(1, context - 1)
        return body

    async def send(self, request: Generation) -> HttpResponse:
        """Ask for the answer, and return at its headers."""
        path, body = _PATHS[request.kind], self.payload(request)
        try:
            return await self.client.post(path, body)
        except ContextOverflow as overflow:
            prompt_tokens = overflow.prompt_tokens or await self.count_tokens(request)
            context = overflow.context or self.loaded.context
            room = context - prompt_tokens if context and prompt_tokens else 0
            if not 0 < room < body.get("max_tokens", 0):
                raise ContextOverflow(str(overflow), prompt_tokens, context) from None
        # The prompt fits, but this server wants room for the whole of `max_tokens` too.
        return await self.client.post(path, body | {"max_tokens": room})

    def parser(self, request: Generation) -> StreamParser:
        """The reader of the reply's chunks."""
        return StreamParser(alternatives_wanted(request))

    def generate(self, request: Generation) -> Events:
        if self.enforces_tool_choice:
            return self._stream(request)
        return enforcing_tool_choice(self._stream, request)

    async def deliver(self, request: Generation, sink: Sink) -> Finish:
        forced = not self.enforces_tool_choice and demands_call(request)
        if forced or type(self).generate is not ServerInstance.generate:
            return await super().deliver(request, sink)  # Only `generate` has the right answer.
        response = await self.send(request)
        try:
            reading = Reading(self.client, response, self.parser(request), sink.take)
            while (finish := await reading.advance()) is None:
                await sink.drain()
            return finish
        finally:
            response.close()

    async def _stream(self, request: Generation) -> Events:
        deltas: deque[Delta] = deque()  # Its `append` returns nothing, which asks for a pause.
        response = await self.send(request)
        try:
            reading = Reading(self.client, response, self.parser(request), deltas.append)
            while (finish := await reading.advance()) is None:
                while deltas:
                    yield deltas.popleft()
        finally:
            response.close()
        yield finish

    async def embed(self, inputs: Sequence[str | list[int]]) -> Embeddings:
        body = {"model": self.model, "input": inputs, "encoding_format": "float"}
        reply = await self.client.call("embeddings", body, wire.EmbeddingReply)
        if len(reply.data) != len(inputs):
            raise Fault(f"The engine embedded {len(reply.data)} of {len(inputs)} inputs.")
        vectors = [item.embedding for item in sorted(reply.data, key=lambda item: item.index)]
        return Embeddings(vectors, reply.usage.as_usage() if reply.usage else Usage(0))

    async def rerank(self, query: str, documents: Sequence[str]) -> Ranking:
        ranking = await self._score(query, documents)
        # Logits or probabilities? It depends on the model as well as on the server, and neither
        # says. But a logit for a document that has nothing to do with the query is negative.
        if any(not 0 <= score <= 1 for score in ranking.scores):
            self._scores_are_logits = True
        elif self._scores_are_logits is None:
            self._scores_are_logits = (await self._score(*_UNRELATED)).scores[0] < 0
        if not self._scores_are_logits:
            return ranking
        return Ranking([_sigmoid(score) for score in ranking.scores], ranking.usage)

    async def _score(self, query: str, documents: Sequence[str]) -> Ranking:
        body = {"model": self.model, "query": query, "documents": documents}
        reply = await self.client.call("rerank", body | {"top_n": len(documents)}, wire.RerankReply)
        scores = {result.index: result.relevance_score for result in reply.results}
        if scores.keys() != set(range(len(documents))):
            raise Fault(f"The engine scored {len(scores)} of {len(documents)} documents.")
        return Ranking(
            [scores[index] for index in range(len(documents))],
            reply.usage.as_usage() if reply.usage else Usage(0),
        )

    async def metrics(self) -> EngineMetrics | None:
        if self._has_metrics:
            with suppress(EngineError):
                status, page = await self.client.get("/metrics")
                found = read_metrics(page) if status == 200 else None
                # A server without figures is not asked again; one that is only unwell is.
                self._has_metrics = found is not None or status in (429, 500, 502, 503, 504)
                return found
        return None

    async def wait(self) -> str:
        return await self.server.wait()

    async def stop(self) -> None:
        await self.server.stop()


def _sigmoid(logit: float) -> float:
    return (1 + math.tanh(logit / 2)) / 2  # This form cannot overflow.
