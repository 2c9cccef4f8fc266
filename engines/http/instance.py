"""The requests that every OpenAI-compatible server takes. Adapters subclass it for their quirks."""

import asyncio
import math
from collections.abc import Sequence
from contextlib import aclosing, suppress
from typing import Any, ClassVar, Protocol

import msgspec
from msgspec import Struct

from engines.base import Instance, Loaded
from engines.errors import ContextOverflow, EngineError, Fault, Refused, Unenforceable
from engines.fields import RESERVED
from engines.http.client import HttpClient
from engines.http.discovery import read_metrics
from engines.http.forced_call import Events, forced_call
from engines.http.stream import EventFramer, StreamParser, TokenCounts
from engines.http.transport import HttpResponse
from engines.http.wrapped_text import as_json_string
from engines.messages import (
    ChoiceConstraint,
    Constraint,
    Embeddings,
    EngineMetrics,
    Generation,
    Ranking,
    RegexConstraint,
    SchemaConstraint,
    Usage,
)
from engines.offload import decode, if_large, large_bytes

_PATHS = {"chat": "chat/completions", "completion": "completions"}
_UNRELATED = ("What is the capital of France?", ["Beat the eggs, then fold in the flour."])
# The HTTP body ends just after [DONE], and only then can its connection be reused.
_LINGER_SECONDS = 0.1
_TEXTS = (ChoiceConstraint, RegexConstraint)
_STREAMED = {"stream": True, "stream_options": msgspec.Raw(b'{"include_usage":true}')}


class _Embedding(Struct):
    embedding: list[float]
    index: int = 0


class _EmbeddingReply(Struct):
    data: list[_Embedding]
    usage: TokenCounts | None = None


class _Relevance(Struct):
    index: int
    relevance_score: float


class _RerankReply(Struct):
    results: list[_Relevance]
    usage: TokenCounts | None = None


class EngineServer(Protocol):
    """A server to talk to: either a process that we started, or one that runs elsewhere."""

    @property
    def client(self) -> HttpClient: ...
    @property
    def pid(self) -> int | None: ...
    async def wait(self) -> str: ...
    async def stop(self) -> None: ...


class ServerInstance(Instance):
    enforces_tool_choice: ClassVar[bool] = True
    takes_grammars: ClassVar[bool] = False

    def __init__(self, server: EngineServer, model: str, loaded: Loaded | None = None) -> None:
        self.server, self.client, self.pid = server, server.client, server.pid
        self.model = model
        self.loaded = loaded or Loaded()
        self._has_metrics = True
        self._scores_are_logits: bool | None = None

    def payload(self, request: Generation) -> dict[str, Any]:
        """The body to send, as a new dictionary."""
        body, context = _body_of(request, request.adapter or self.model), self.loaded.context
        if context and body.get("max_tokens", 0) >= context:
            body["max_tokens"] = max(1, context - 1)
        return body

    async def constraint_fields(self, request: Generation, wanted: Constraint) -> dict[str, Any]:
        """What makes the server enforce it. Raises `Unenforceable` if nothing does."""
        if not isinstance(wanted, SchemaConstraint):
            raise Unenforceable("This server cannot enforce a `grammar`. Send a JSON schema.")
        if wanted.schema == {"type": "object"}:  # Some servers have only this.
            return {"response_format": {"type": "json_object"}}
        named = {"name": "response", **wanted.envelope, "schema": wanted.schema}
        return {"response_format": {"type": "json_schema", "json_schema": named}}

    async def offered(self, tools: Any) -> Any:
        """A request's `tools`, in a form that the server takes."""
        return tools

    async def send(self, request: Generation) -> HttpResponse:
        """Ask for the answer, and return at its headers."""
        path = _PATHS[request.kind]
        body = await if_large(self.payload, request) if large_bytes.get() else self.payload(request)
        if "tools" in body:
            body["tools"] = await self.offered(body["tools"])
        if request.constraint:
            body |= await self.constraint_fields(request, request.constraint)
            body.pop("ignore_eos", None)  # At the grammar's end, no token would be left.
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
        """What reads the chunks of this request's answer."""
        return StreamParser(alternatives_wanted(request))

    def generate(self, request: Generation) -> Events:
        if self.enforces_tool_choice or request.body.get("tool_choice", "auto") in ("auto", "none"):
            wanted = request.constraint
            if isinstance(wanted, _TEXTS) and not self.takes_grammars:
                return as_json_string(self._stream, request, wanted)
            return self._stream(request)
        return forced_call(self._stream, request)

    async def after_cut(self, request: Generation, parser: StreamParser) -> Events:
        """The last events of an answer whose stream `parser` has cut short."""
        for event in parser.ending():
            yield event

    async def _stream(self, request: Generation) -> Events:
        response = await self.send(request)
        parser, framer, done = self.parser(request), EventFramer(), False
        try:
            if response.content_type.startswith(b"application/json"):  # It cannot stream.
                done = True
                if delta := parser.take(await response.read()):
                    yield delta
            while not done:
                data = await response.readany()
                done = not data
                for event in framer.feed(data or b"\n\n"):
                    if event != b"[DONE]" and (delta := parser.take(event)):
                        yield delta
                    if event == b"[DONE]" or parser.cut_short:
                        done = True
                        break
            if not (response.ended or parser.cut_short):
                await _linger(response)
        except OSError as error:
            if parser.reason is None:  # Once it has finished, only the usage can be missing.
                raise self.client.lost(error) from None
        finally:
            response.close()
        if parser.cut_short:
            async with aclosing(self.after_cut(request, parser)) as events:
                async for last in events:
                    yield last
        else:
            for last in parser.ending():
                yield last

    async def embed(self, inputs: Sequence[str | list[int]]) -> Embeddings:
        body = {"model": self.model, "input": inputs, "encoding_format": "float"}
        reply = await self.client.call("embeddings", body, _EmbeddingReply)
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
        reply = await self.client.call("rerank", body | {"top_n": len(documents)}, _RerankReply)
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

    async def answers(self) -> bool:
        return await self.client.answers("models")

    async def wait(self) -> str:
        return await self.server.wait()

    async def stop(self) -> None:
        await self.server.stop()


async def _linger(response: HttpResponse) -> None:
    with suppress(OSError):
        async with asyncio.timeout(_LINGER_SECONDS):
            while await response.readany():
                pass


def _body_of(request: Generation, model: str) -> dict[str, Any]:
    """Always asks for a stream, since closing one is what cancels the work on every engine."""
    body = {**request.body, "model": model, **_STREAMED}
    for name in RESERVED.intersection(body):
        del body[name]
    if not (request.prefix or request.reasoning):
        return body
    body.pop("echo", None)
    if request.kind == "chat":
        turn = {"role": "assistant", "content": request.prefix}
        if request.reasoning:
            turn["reasoning_content"] = request.reasoning
        body["messages"] = [*plain(body["messages"]), turn]
        body.update(continue_final_message=True, add_generation_prompt=False)
    elif isinstance(prompt := plain(body["prompt"]), str):
        body["prompt"] = prompt + request.prefix
    else:
        raise Refused("An answer to a prompt of token ids cannot be continued.")
    return body


def plain(value: Any) -> Any:
    """A value from a request's body, decoded if it is still raw JSON."""
    return decode(value) if isinstance(value, msgspec.Raw) else value


def alternatives_wanted(request: Generation) -> int | None:
    """How many tokens each logprob should list as likeliest; `None` for no logprobs."""
    wanted = request.body.get("logprobs")
    if wanted is None or wanted is False:
        return None
    return int(request.body.get("top_logprobs", 0) if wanted is True else wanted)


def _sigmoid(logit: float) -> float:
    return (1 + math.tanh(logit / 2)) / 2  # This form cannot overflow.
