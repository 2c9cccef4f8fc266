"""Runs a request's generations, and sends what comes back in the client's dialect."""

import asyncio
from collections.abc import Awaitable, Coroutine, Sequence
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from engines.messages import Delta, Generation
from engines.spec import Feature
from gateway.api import headers
from gateway.api.errors import for_client
from gateway.api.reply import Reply, joined
from gateway.api.responder import EventStream, Responder
from gateway.runtime.request import Job, Route
from gateway.runtime.runtime import Runtime

T = TypeVar("T")


class Order(Struct, frozen=True):
    """What a request of any dialect comes down to."""

    work: Sequence[tuple[Job, Generation]]
    """One for each answer."""
    stream: bool
    skipped_tools: Sequence[str] = ()
    """The types of the tools that were offered and that no engine could call."""


def relay(runtime: Runtime, order: Order, reply: Reply, responder: Responder) -> Awaitable[None]:
    return (_send_stream if order.stream else _send_whole)(runtime, order, reply, responder)


async def _send_whole(runtime: Runtime, order: Order, reply: Reply, responder: Responder) -> None:
    if len(order.work) == 1:
        answers = [await runtime.complete(*order.work[0])]
    else:
        answers = await _together([runtime.complete(*each) for each in _numbered(order.work)])
    route = answers[0][0]
    reply.variant = route.variant
    responder.headers = _headers(order, route)
    await responder.json(reply.whole([(joined(deltas), finish) for _, deltas, finish in answers]))


async def _send_stream(runtime: Runtime, order: Order, reply: Reply, responder: Responder) -> None:
    async def answer(index: int, job: Job, generation: Generation) -> None:
        variant = ""  # Each of a reply's answers may come from a different one.

        def emit(event: Route | Delta) -> Awaitable[None]:
            nonlocal variant
            if isinstance(event, Route):
                variant = event.variant
                return begin(event)
            reply.variant = variant
            return send(reply.delta(index, event))

        finish = await runtime.stream(job, generation, emit)
        reply.variant = variant
        stream.buffer(reply.finish(index, finish))
        if several:  # A lone answer's end shares a write with the end of the reply.
            await stream.flush()

    async def begin(route: Route) -> None:
        if not reply.variant:
            reply.variant, responder.headers = route.variant, _headers(order, route)
            stream.buffer(reply.begin())

    several = len(order.work) > 1
    responder.headers = _headers(order, None)
    with EventStream(responder) as stream:
        send = stream.flush if several else stream.send
        try:
            if several:
                await _together([answer(i, *each) for i, each in enumerate(_numbered(order.work))])
            else:
                await answer(0, *order.work[0])
            ending = reply.end()
        except Exception as error:
            if not responder.started:
                raise
            ending = reply.fail(for_client(error, order.work[0][0].id))
        await stream.flush(ending, last=True)


def _numbered(work: Sequence[tuple[Job, Generation]]) -> Sequence[tuple[Job, Generation]]:
    """Several answers share one request's id and its bytes."""
    return [
        (replace(job, id=f"{job.id}.{index}", size_bytes=job.size_bytes // len(work)), generation)
        for index, (job, generation) in enumerate(work)
    ]


async def _together(calls: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
    """Run all at once. The first to fail cancels the others, and its error is the result."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(call) for call in calls]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


def _headers(order: Order, route: Route | None) -> list[headers.Header]:
    """Without a route, what can be said to a stream that has waited too long for one."""
    job = order.work[0][0]
    if route is None:
        found, dropped = [], job.tools_optional and Feature.TOOLS not in job.model.features
    else:
        found, dropped = headers.of_route(route), route.tools_dropped
    if dropped or order.skipped_tools:
        which = "all" if dropped else ", ".join(order.skipped_tools)
        found.append((headers.TOOLS_DROPPED, headers.as_value(which)))
    return found
