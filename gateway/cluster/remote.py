"""An engine on another node, as the gateway holds it."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, cast

import msgspec

from engines.base import Instance, Loaded
from engines.errors import Fault
from engines.http import HttpClient
from engines.messages import Delta, Embeddings, EngineMetrics, Finish, Generation, Ranking
from gateway.cluster.wire import Documents, Failure, Line, Reply

T = TypeVar("T")

_LINES = msgspec.json.Decoder(Line)


@dataclass(frozen=True)
class InstanceInfo:
    loaded: Loaded
    pid: int | None
    can_sleep: bool


class AgentCall(Protocol):
    """Calls a method of the node's agent. Raises `Fault` once the node is lost."""

    async def __call__(self, method: str, *args: object) -> Any: ...


class RemoteInstance(Instance):
    """Requests go over HTTP. What concerns its life goes through Ray."""

    def __init__(
        self, key: str, started: InstanceInfo, connection: HttpClient, call_agent: AgentCall
    ) -> None:
        self.loaded, self.pid, self.can_sleep = started.loaded, started.pid, started.can_sleep
        self._key = key
        self._connection = connection
        self._call_agent = call_agent

    async def generate(self, request: Generation) -> AsyncGenerator[Delta | Finish, None]:
        response = await self._connection.post(f"/{self._key}/generate", request)
        unread, last = b"", None
        try:
            # To the end of the body, so that the connection can be used again.
            while data := await response.readany():
                lines, _, unread = (unread + data).rpartition(b"\n")
                for event in _LINES.decode_lines(lines):
                    if isinstance(event, Delta):
                        yield event
                    else:
                        last = event
        except (OSError, msgspec.DecodeError) as error:
            raise self._connection.lost(error) from None
        finally:
            response.close()
        if isinstance(last, Failure):
            raise last.as_error()
        if last is None:
            raise Fault("The node ended the answer early.")
        yield last

    async def embed(self, inputs: Sequence[str | list[int]]) -> Embeddings:
        return await self._call("embed", inputs, Reply[Embeddings])

    async def rerank(self, query: str, documents: Sequence[str]) -> Ranking:
        return await self._call("rerank", Documents(query, list(documents)), Reply[Ranking])

    async def count_tokens(self, request: Generation) -> int | None:
        return await self._call("count", request, Reply[int | None])

    async def usage(self) -> dict[str, int]:
        return dict(await self._call_agent("usage", self._key))

    async def metrics(self) -> EngineMetrics | None:
        try:
            metrics: EngineMetrics | None = await self._call_agent("metrics", self._key)
        except Fault:
            return None
        return metrics

    async def sleep(self) -> None:
        await self._call_agent("sleep", self._key)

    async def wake(self) -> None:
        await self._call_agent("wake", self._key)

    async def wait(self) -> str:
        try:
            return str(await self._call_agent("wait", self._key))
        except Fault as error:
            return str(error)

    async def stop(self) -> None:
        with suppress(Fault):  # a node that is lost stops its engines by itself
            await self._call_agent("stop", self._key)

    async def _call(self, question: str, body: object, kind: type[Reply[T]]) -> T:
        reply = await self._connection.call(f"/{self._key}/{question}", body, kind)
        if reply.failure:
            raise reply.failure.as_error()
        return cast(T, reply.value)
