"""Runs a request's generations, and sends what comes back in the client's dialect."""

import asyncio
from collections.abc import Awaitable, Coroutine, Sequence
from contextlib import aclosing
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from engines.messages import Delta, Generation
from engines.spec import Feature
from gateway.api import headers
from gateway.api.errors import for_client
from gateway.api.outlet import Outlet
from gateway.api.reply import Reply, joined
from gateway.runtime.core import Runtime
from gateway.runtime.job import Job, Route

T = TypeVar("T")


class Order(Struct, frozen=True):
    """What a request of any dialect comes down to."""

    work: Sequence[tuple[Job, Generation]]
    """One for each answer."""
    stream: bool
    skipped_tools: Sequence[str] = ()
    """The types of the tools that were offered and that no engine could call."""


def relay(runtime: Runtime, order: Order, reply: Reply, outlet: Outlet) -> Awaitable[None]:
    return (_send_stream if order.stream else _send_whole)(runtime, order, reply, outlet)


async def _send_whole(runtime: Runtime, order: Order, reply: Reply, outlet: Outlet) -> None:
    calls = [runtime.complete(*each) for each in _numbered(order.work)]
    answers = [await calls[0]] if len(calls) == 1 else await _together(calls)
    route = answers[0][0]
    reply.variant = route.variant
    outlet.headers = _headers(order, route)
    await outlet.json(reply.whole([(joined(deltas), finish) for _, deltas, finish in answers]))


async def _send_stream(runtime: Runtime, order: Order, reply: Reply, outlet: Outlet) -> None:
    """Each write is a system call, so events that exist at the same moment share one."""
    unsent = b""

    async def answer(index: int, job: Job, generation: Generation) -> None:
        nonlocal unsent
        variant = ""
        async with aclosing(runtime.stream(job, generation)) as events:
            async for event in events:
                if isinstance(event, Delta):
                    reply.variant = variant
                    unsent += reply.delta(index, event)
                elif isinstance(event, Route):  # Its variant's first event is ready too.
                    variant = event.variant
                    if not reply.variant:
                        reply.variant, outlet.headers = variant, _headers(order, event)
                        unsent = reply.begin()
                    continue
                else:
                    reply.variant = variant
                    unsent += reply.finish(index, event)
                    if len(order.work) == 1:
                        continue
                ready, unsent = unsent, b""
                if ready and not outlet.push(ready):
                    await outlet.write(ready)

    outlet.keep_alive()
    outlet.headers = _headers(order, None)
    try:
        await _together([answer(index, *each) for index, each in enumerate(_numbered(order.work))])
        ending = reply.end()
    except Exception as error:
        if not outlet.started:
            raise
        ending = reply.fail(for_client(error, order.work[0][0].id))
    await outlet.write(unsent + ending, last=True)


def _numbered(work: Sequence[tuple[Job, Generation]]) -> Sequence[tuple[Job, Generation]]:
    """Several answers share one request's id and its bytes."""
    if len(work) == 1:
        return work
    return [
        (replace(job, id=f"{job.id}.{index}", size_bytes=job.size_bytes // len(work)), generation)
        for index, (job, generation) in enumerate(work)
    ]


async def _together(calls: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
    """Run all at once. The first to fail cancels the others, and its error is the result."""
    if len(calls) == 1:  # A task all the same, or each token would resume every caller too.
        return [await asyncio.create_task(calls[0])]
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
