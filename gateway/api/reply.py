"""Runs a request's generations, and sends what comes back over ASGI in the client's dialect."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import Any, ClassVar, Self, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from starlette.types import Receive, Send

from engines.messages import Delta, Finish, Generation, Logprob, ToolCallDelta
from engines.offload import large_bytes, offload
from engines.spec import Feature
from gateway.api import headers
from gateway.api.errors import for_client
from gateway.api.headers import Header
from gateway.api.pieces import around, encode_in_runs
from gateway.errors import GatewayError
from gateway.runtime.request import Job, Route
from gateway.runtime.runtime import Runtime

KEEP_ALIVE_SECONDS = 10.0  # Well under the 60 s after which nginx and most proxies hang up.

_PIECE_BYTES = 2**20
_LONG_ANSWER_TOKENS = 512  # With 20 alternatives each, these take 20 ms to write out.
_MOST_TOKEN_BYTES = 1500
_JSON_HEADER = (b"content-type", b"application/json")
_STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the tokens back.
]

T = TypeVar("T")


class Responder:
    """Inside `with`, a disconnect cancels the block and ends it quietly. Read the body first."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self.started = False
        self.send = send
        self._receive = receive
        self._disconnected = False

    def __enter__(self) -> Self:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._watcher = task.get_loop().create_task(self._cancel_on_disconnect())
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> bool:
        self._watcher.cancel()
        del self._watcher  # Its traceback refers back here, and only the collector frees a cycle.
        # Only a disconnect is swallowed, not the cancellation of a server that is shutting down.
        return self._disconnected and self._task.uncancel() == 0 and kind is asyncio.CancelledError

    def start(self, headers: list[Header]) -> Awaitable[None]:
        self.started = True
        return self.send({"type": "http.response.start", "status": 200, "headers": headers})

    async def json(self, reply: Struct | Sequence[Struct], headers: list[Header]) -> None:
        large = large_bytes.get()
        body = await offload(encode_in_runs, reply) if large else msgspec.json.encode(reply)
        await self.start([_JSON_HEADER, (b"content-length", b"%d" % len(body)), *headers])
        await self.send({"type": "http.response.body", "body": body})

    async def json_in_runs(
        self, reply: Struct, runs: Iterable[Sequence[object]], headers: list[Header]
    ) -> None:
        """Send a reply that has `ITEMS`. Each run of those is made only as the client reads."""
        await self.start([_JSON_HEADER, *headers])
        for piece in around(reply, runs):
            await self.send({"type": "http.response.body", "body": piece, "more_body": True})
            await asyncio.sleep(0)
        await self.send({"type": "http.response.body", "body": b""})

    async def _cancel_on_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._disconnected = True
        self._task.cancel()


class EventStream:
    """Sends events in order, whichever task writes them. Inside `with`, silences are filled."""

    _keep_alive: asyncio.TimerHandle | asyncio.Task[None]

    def __init__(self, responder: Responder, reply: "Reply") -> None:
        self.headers: list[Header] = []
        """Changing these does nothing once the response has started."""
        self._responder, self._reply = responder, reply
        self._unsent = b""
        self._sending = asyncio.Lock()
        self._silent = True

    def __enter__(self) -> Self:
        # Most streams end before the first filler is due, and a timer is cheaper than a task.
        self._keep_alive = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, self._wake)
        return self

    def __exit__(self, *_: object) -> None:
        self._keep_alive.cancel()

    def buffer(self, events: bytes) -> None:
        """Keep these for the next write, to save a system call."""
        self._unsent += events

    def send(self, events: bytes) -> Awaitable[None]:
        """A cheaper `flush` for a stream with only one writer, which needs no lock."""
        if self._unsent or not (events and self._responder.started):
            return self.flush(events)
        self._silent = False
        message = {"type": "http.response.body", "body": events, "more_body": True}
        return self._responder.send(message)

    async def flush(self, events: bytes = b"", *, last: bool = False) -> None:
        """Send, and wait while the client is behind. A cancelled send is left to the next."""
        self._unsent += events
        async with self._sending:
            if last:
                self._keep_alive.cancel()
            elif not self._unsent:
                return
            responder, body, self._silent = self._responder, self._unsent, False
            if not responder.started:
                kind = (b"content-type", self._reply.media_type)
                await responder.start([kind, *_STREAM_HEADERS, *self.headers])
            if len(body) > _PIECE_BYTES:
                body = await self._send_all_but_the_end()
            message = {"type": "http.response.body", "body": body, "more_body": not last}
            await responder.send(message)
            self._unsent = self._unsent[len(body) :]

    async def _send_all_but_the_end(self) -> bytes:
        """The server copies what it is given, and an event may repeat a whole request."""
        sent = 0
        try:
            while len(self._unsent) - sent > _PIECE_BYTES:
                piece = self._unsent[sent : sent + _PIECE_BYTES]
                await self._responder.send(
                    {"type": "http.response.body", "body": piece, "more_body": True}
                )
                sent += len(piece)
                await asyncio.sleep(0)
        finally:
            self._unsent = self._unsent[sent:]
        return self._unsent

    def _wake(self) -> None:
        self._keep_alive = asyncio.create_task(self._fill_silences())

    async def _fill_silences(self) -> None:
        while True:
            if self._silent:
                await self.flush(self._reply.filler(started=self._responder.started))
            self._silent = True
            await asyncio.sleep(KEEP_ALIVE_SECONDS)


class Reply(ABC):
    """Writes one reply: either `whole`, or as events from `begin` to `end` or `fail`.

    `index` says which answer an event belongs to. A method may return no bytes.
    """

    media_type: ClassVar[bytes] = b"text/event-stream; charset=utf-8"
    """That of its stream."""
    route: Route | None = None
    """That of the first event, once the reply has begun."""
    variant: str = ""
    """The variant that gave the event being written. Empty until the reply has begun."""
    next_round: "Translation | None" = None
    """Set when an answer ends in a call that the gateway ran itself, and so the reply goes on."""

    @abstractmethod
    def whole(self, answers: Sequence[tuple[Delta, Finish]]) -> Struct: ...

    @abstractmethod
    def begin(self) -> bytes: ...

    @abstractmethod
    def delta(self, index: int, delta: Delta) -> bytes: ...

    @abstractmethod
    def finish(self, index: int, finish: Finish) -> bytes: ...

    def end(self) -> bytes:
        return b""

    @abstractmethod
    def fail(self, error: GatewayError) -> bytes: ...

    def filler(self, *, started: bool) -> bytes:
        """What keeps a silent stream open. If not `started`, sending it fixes the status at 200."""
        return b": keep-alive\n\n"


def data(payload: Struct) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(payload)


def event(name: str, payload: Struct) -> bytes:
    return b"event: %b\n%b" % (name.encode(), data(payload))


def _joined(deltas: Sequence[Delta]) -> Delta:
    """A whole answer as one delta."""
    texts, thoughts = [], []
    pieces: list[ToolCallDelta] = []
    logprobs: list[Logprob] = []
    for delta in deltas:
        texts.append(delta.text)
        thoughts.append(delta.reasoning)
        pieces += delta.tool_calls
        logprobs += delta.logprobs
    calls = joined_calls(pieces) if pieces else ()
    return Delta("".join(texts), "".join(thoughts), calls, tuple(logprobs))


def joined_calls(pieces: Iterable[ToolCallDelta]) -> tuple[ToolCallDelta, ...]:
    calls: dict[int, list[ToolCallDelta]] = {}
    for piece in pieces:
        calls.setdefault(piece.index, []).append(piece)
    return tuple(
        replace(call[0], arguments="".join(piece.arguments for piece in call))
        for call in calls.values()
    )


class Translation(Struct, frozen=True):
    """A request of any dialect, in the runtime's terms."""

    answers: Sequence[tuple[Job, Generation]]
    stream: bool
    skipped_tools: Sequence[str] = ()
    """The types of the tools that were offered and that no engine could call."""


def send_reply(
    runtime: Runtime, translation: Translation, reply: Reply, responder: Responder
) -> Awaitable[None]:
    send = _send_stream if translation.stream else _send_whole
    return send(runtime, translation, reply, responder)


async def _send_whole(
    runtime: Runtime, translation: Translation, reply: Reply, responder: Responder
) -> None:
    results = await _each_answer(translation, lambda _, job, each: runtime.complete(job, each))
    route = results[0][0]
    reply.route, reply.variant = route, route.variant

    def write() -> Struct:
        return reply.whole([(_joined(deltas), finish) for _, deltas, finish in results])

    tokens = sum([len(deltas) for _, deltas, _ in results])
    whole = await offload(write) if is_large_after(tokens) else write()
    if reply.next_round:
        await _send_whole(runtime, reply.next_round, reply, responder)
    else:
        await responder.json(whole, _headers(translation, route))


async def _send_stream(
    runtime: Runtime, translation: Translation, reply: Reply, responder: Responder
) -> None:
    async def answer(index: int, job: Job, generation: Generation) -> None:
        variant = ""  # Each of a reply's answers may come from a different one.

        def emit(event: Route | Delta) -> Awaitable[None]:
            nonlocal variant
            if isinstance(event, Delta):
                reply.variant = variant
                return send(reply.delta(index, event))
            variant = event.variant
            return begin(event)

        # A task of its own, so that a token does not resume every coroutine above this one.
        finish = await asyncio.create_task(runtime.stream(job, generation, emit))
        reply.variant = variant
        if several:
            await stream.flush(reply.finish(index, finish))
        elif is_large_after(finish.usage.completion_tokens if finish.usage else 0):
            stream.buffer(await offload(reply.finish, index, finish))  # It may repeat everything.
        else:  # A lone answer's end shares a write with the end of the reply.
            stream.buffer(reply.finish(index, finish))

    async def begin(route: Route) -> None:
        if not reply.variant:
            reply.route, reply.variant = route, route.variant
            stream.headers = _headers(translation, route)
            if large and not several:  # Another answer's events would overtake these.
                await stream.flush(await offload(reply.begin))
            else:
                stream.buffer(reply.begin())

    several, large = len(translation.answers) > 1, large_bytes.get()
    with EventStream(responder, reply) as stream:
        stream.headers = _headers(translation, None)
        send = stream.flush if several else stream.send
        try:
            await _each_answer(translation, answer)
            while reply.next_round:
                await _each_answer(reply.next_round, answer)
            ending = reply.end()
        except Exception as error:
            if not responder.started:
                raise
            failure = for_client(error, translation.answers[0][0].id)
            ending = await offload(reply.fail, failure) if large else reply.fail(failure)
        await stream.flush(ending, last=True)


def is_large_after(tokens: int) -> bool:
    """A long answer makes a request large, as a long body does."""
    if tokens > _LONG_ANSWER_TOKENS:
        large_bytes.set(large_bytes.get() + tokens * _MOST_TOKEN_BYTES)
    return large_bytes.get() > 0


async def _each_answer(
    translation: Translation, run: Callable[[int, Job, Generation], Coroutine[Any, Any, T]]
) -> list[T]:
    """Run all at once. The first to fail cancels the others, and its error is raised."""
    answers, tasks = translation.answers, []
    if len(answers) == 1:
        return [await run(0, *answers[0])]
    try:
        async with asyncio.TaskGroup() as group:
            for index, (job, generation) in enumerate(answers):
                # They share one request's id and its bytes.
                id, size_bytes = f"{job.id}.{index}", job.size_bytes // len(answers)
                job = replace(job, id=id, size_bytes=size_bytes)
                tasks.append(group.create_task(run(index, job, generation)))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


def _headers(translation: Translation, route: Route | None) -> list[Header]:
    """`route` is `None` for a stream that has to start while it is still queued."""
    job = translation.answers[0][0]
    if route is None:
        blind, dropped = Feature.VISION in job.will_lack, Feature.TOOLS in job.will_lack
        found = headers.of_replaced(job.outline.replaced.union(job.outline.media if blind else ()))
    else:
        found, dropped = headers.of_route(route), route.tools_dropped
    if dropped or translation.skipped_tools:
        which = "all" if dropped else ", ".join(translation.skipped_tools)
        found.append((headers.TOOLS_DROPPED, headers.as_value(which)))
    return found
