"""The requests that every OpenAI-compatible server takes. Adapters subclass it for their quirks."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from typing import Any, ClassVar, Protocol

import aiohttp
import msgspec

from engines.base import Instance
from engines.errors import EngineError, Fault, Refused
from engines.messages import Delta, Embeddings, Finish, Generation, Ranking, Signals, Usage
from engines.server import wire
from engines.server.answer import Answer
from engines.server.connection import Connection
from engines.server.metrics import read_signals
from engines.server.sse import EventFramer

_PATHS = {"chat": "chat/completions", "completion": "completions"}
_STREAMED = {"stream": True, "stream_options": msgspec.Raw(b'{"include_usage":true}')}
# The HTTP body ends just after [DONE], and a connection can be reused only once it has.
_LINGER_SECONDS = 0.1


class Server(Protocol):
    """A server's life: that of a process of ours, or of one that runs elsewhere."""

    @property
    def connection(self) -> Connection: ...
    @property
    def pid(self) -> int | None: ...
    async def wait(self) -> str: ...
    async def stop(self) -> None: ...


class ServerInstance(Instance):
    reserved: ClassVar[frozenset[str]] = frozenset(
        {
            *("n", "n_cmpl", "best_of", "use_beam_search"),  # one answer
            *("lora", "lora_path", "lora_request"),  # the adapter that the model's name chose
            *("continue_final_message", "add_generation_prompt"),  # `prefix`
            *("n_predict", "max_completion_tokens"),  # `max_tokens`
            *("truncate_prompt_tokens", "id_slot", "priority", "request_id", "response_fields"),
            *("chat_template", "kv_transfer_params"),  # these run code, or reach other hosts
        }
    )
    """Fields by which a client could undo the gateway's choices. Others pass through."""

    def __init__(self, server: Server, model: str) -> None:
        self.server, self.connection, self.pid = server, server.connection, server.pid
        self.model = model
        self._has_metrics = True

    def payload(self, request: Generation) -> dict[str, Any]:
        """The body to send, as a new dictionary."""
        body = {**request.body, "model": request.adapter or self.model, **_STREAMED}
        for name in self.reserved.intersection(body):
            del body[name]
        if not request.prefix:
            return body
        if request.kind == "chat":
            turn = {"role": "assistant", "content": request.prefix}
            body["messages"] = [*plain(body["messages"]), turn]
            body.update(continue_final_message=True, add_generation_prompt=False)
        elif isinstance(prompt := plain(body["prompt"]), str):
            body["prompt"] = prompt + request.prefix
        else:
            raise Refused("An answer to a prompt of token ids cannot be continued.")
        return body

    async def send(self, request: Generation) -> aiohttp.ClientResponse:
        """Ask for the answer, and return at its headers."""
        return await self.connection.post(_PATHS[request.kind], self.payload(request))

    async def generate(self, request: Generation) -> AsyncGenerator[Delta | Finish, None]:
        # Always a stream, since closing one is what cancels the work on every engine.
        response = await self.send(request)
        answer, framer = Answer(alternatives_wanted(request)), EventFramer()
        content, done = response.content, False
        try:
            if response.headers.get("Content-Type", "").startswith("application/json"):
                done = True  # A server that cannot stream.
                if delta := answer.take(await response.read()):
                    yield delta
            while not done:
                data = await content.readany()
                done = not data
                for event in framer.feed(data or b"\n\n"):
                    if event == b"[DONE]":
                        done = True
                        break
                    if delta := answer.take(event):
                        yield delta
            if not content.is_eof():
                async with asyncio.timeout(_LINGER_SECONDS):
                    await content.wait_eof()
        except (aiohttp.ClientError, OSError) as error:
            if not answer.complete:
                raise self.connection.lost(error) from None
        finally:
            response.close()  # A connection read to its end is back in the pool already.
        for last in answer.ending():
            yield last

    async def embed(self, inputs: Sequence[str | list[int]]) -> Embeddings:
        body = {"model": self.model, "input": inputs, "encoding_format": "float"}
        reply = await self.connection.call("embeddings", body, wire.EmbeddingReply)
        if len(reply.data) != len(inputs):
            raise Fault(f"The engine embedded {len(reply.data)} of {len(inputs)} inputs.")
        vectors = [item.embedding for item in sorted(reply.data, key=lambda item: item.index)]
        return Embeddings(vectors, reply.usage.as_usage() if reply.usage else Usage(0))

    async def rerank(self, query: str, documents: Sequence[str]) -> Ranking:
        body = {"model": self.model, "query": query, "documents": documents}
        reply = await self.connection.call(
            "rerank", body | {"top_n": len(documents)}, wire.RerankReply
        )
        scores = {result.index: result.relevance_score for result in reply.results}
        if scores.keys() != set(range(len(documents))):
            raise Fault(f"The engine scored {len(scores)} of {len(documents)} documents.")
        return Ranking(
            [scores[index] for index in range(len(documents))],
            reply.usage.as_usage() if reply.usage else Usage(0),
        )

    async def signals(self) -> Signals | None:
        if self._has_metrics:
            with suppress(EngineError):
                status, page = await self.connection.get("/metrics")
                found = read_signals(page) if status == 200 else None
                # A server without figures is not asked again; one that is only unwell is.
                self._has_metrics = found is not None or status in (429, 500, 502, 503, 504)
                return found
        return None

    async def wait(self) -> str:
        return await self.server.wait()

    async def stop(self) -> None:
        await self.server.stop()


def plain(value: Any) -> Any:
    """A value from a request's body, decoded if it is still raw JSON."""
    if not isinstance(value, msgspec.Raw):
        return value
    try:
        return msgspec.json.decode(value)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Refused(f"The request is not valid JSON: {error}") from None


def alternatives_wanted(request: Generation) -> int | None:
    """How many other tokens each logprob should list; `None` if logprobs are not wanted."""
    wanted = request.body.get("logprobs")
    if wanted is None or wanted is False:
        return None
    return int(request.body.get("top_logprobs", 0) if wanted is True else wanted)
