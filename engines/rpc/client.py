"""An instance in another of Gearshift's processes, reached through its `RpcServer`."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from typing import TypeVar

import msgspec

from engines.base import Instance, Loaded
from engines.errors import EngineError, Outage, Shortage
from engines.http import CONTROL_SECONDS, HttpClient
from engines.messages import (
    Delta,
    Embeddings,
    EngineMetrics,
    Finish,
    Generation,
    Ranking,
    Tokenization,
    Tokens,
)
from engines.rpc.wire import Event, Failure, RerankInputs, Result

T = TypeVar("T")

_EVENTS = msgspec.json.Decoder(Event)


class RpcInstance(Instance):
    """Carries requests. A subclass adds `wait` and `stop`, which depend on who owns the process."""

    def __init__(self, client: HttpClient, key: str) -> None:
        self._client = client
        self._key = key

    async def generate(self, request: Generation) -> AsyncGenerator[Delta | Finish, None]:
        response = await self._client.post(f"/{self._key}/generate", request)
        unread, last = b"", None
        try:
            # To the end of the body, so that the connection can be used again.
            while data := await response.readany():
                lines, _, unread = (unread + data).rpartition(b"\n")
                for event in _EVENTS.decode_lines(lines):
                    if isinstance(event, Delta):
                        yield event
                    else:
                        last = event
        except (OSError, msgspec.DecodeError) as error:
            raise self._client.lost(error) from None
        finally:
            response.close()
        if isinstance(last, Failure):
            raise last.as_error()
        if last is None:
            raise Outage("The engine ended the answer early.")
        yield last

    async def embed(self, inputs: Sequence[str | list[int]]) -> Embeddings:
        return await self._call("embed", inputs, Result[Embeddings])

    async def rerank(self, query: str, documents: Sequence[str]) -> Ranking:
        return await self._call("rerank", RerankInputs(query, list(documents)), Result[Ranking])

    async def count_tokens(self, request: Generation) -> int | None:
        return await self._call("count", request, Result[int | None])

    async def tokenize(self, asked: Tokenization) -> Tokens | None:
        return await self._call("tokenize", asked, Result[Tokens | None])

    async def detokenize(self, ids: list[int]) -> str | None:
        return await self._call("detokenize", ids, Result[str | None])

    async def render(self, request: Generation) -> str | None:
        return await self._call("render", request, Result[str | None])

    async def control_tokens(self) -> list[str]:
        return await self._call("control", None, Result[list[str]])

    async def metrics(self) -> EngineMetrics | None:
        try:
            async with asyncio.timeout(CONTROL_SECONDS):
                return await self._call("metrics", None, Result[EngineMetrics | None])
        except (EngineError, TimeoutError):
            return None

    async def answers(self) -> bool:
        try:
            return await self._call("answers", None, Result[bool])
        except Shortage:
            raise
        except EngineError:
            return False

    async def read_loaded(self) -> Loaded:
        return await self._call("loaded", None, Result[Loaded])

    async def _call(self, method: str, body: object, kind: type[Result[T]]) -> T:
        return (await self._client.call(f"/{self._key}/{method}", body, kind)).unwrap()
