"""The operator's routes: /admin/*. The guards say who may use them."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse
from sse_starlette import EventSourceResponse

from gateway.api.bodies import documented_body, encode, json_response, read_body
from gateway.runtime.runtime import Runtime
from gateway.telemetry.feed import Feed
from gateway.telemetry.history import History

UPDATE_SECONDS = 1.0
MAX_LOG_LINES = 5000

_UNCACHED = {"cache-control": "no-store", "x-content-type-options": "nosniff"}


class Target(msgspec.Struct, forbid_unknown_fields=True):
    """A model, perhaps one of its variants, and perhaps one replica of that."""

    model: str
    variant: str | None = None
    replica: int | None = None
    wait: Annotated[bool, msgspec.Meta(description="If false, the reply comes at once.")] = True


def admin_router(runtime: Runtime) -> APIRouter:
    routes = APIRouter(prefix="/admin", tags=["admin"])
    history = History()
    runtime.events.subscribe(history.record)
    feed = Feed(history)

    @routes.get("/status")
    async def status() -> Response:
        """Devices, variants, queues and speeds."""
        return _uncached(await runtime.status_in_slices())

    @routes.get("/updates")
    async def updates(since: Annotated[str, Query(max_length=64)] = "") -> Response:
        """What has changed, and what has happened, since an earlier reply's `cursor`."""
        return _uncached(feed.since(since, await runtime.status_in_slices()))

    @routes.get("/events", response_class=EventSourceResponse)
    async def events() -> Response:
        """An event a second: the status, and what has happened since the last one."""
        timeout_seconds = runtime.config.limits.client_timeout
        return EventSourceResponse(_updates(runtime, history), ping=0, send_timeout=timeout_seconds)

    @routes.get("/plan")
    async def plan(model: str, variant: str | None = None, replica: int | None = None) -> Response:
        """What a load would start, and what it would stop to make room. Nothing is changed."""
        return _uncached(await runtime.plan_load(model, variant, replica))

    @routes.post("/load", openapi_extra=documented_body(Target))
    async def load(request: Request) -> Response:
        """Start a variant, or the model's best one. Gives the status once it is ready."""
        target = await read_body(Target, request, runtime.config.limits)
        await runtime.load(target.model, target.variant, target.replica, wait=target.wait)
        return await status()

    @routes.post("/unload", openapi_extra=documented_body(Target))
    async def unload(request: Request) -> Response:
        """Drain and stop a replica, a variant or a model. Gives the status once it is done."""
        target = await read_body(Target, request, runtime.config.limits)
        await runtime.unload(target.model, target.variant, target.replica, wait=target.wait)
        return await status()

    @routes.post("/reload")
    async def reload() -> Response:
        """Read the configuration file again. If it has a mistake, the old one stays in force."""
        await runtime.reload()
        return await status()

    @routes.get("/log", response_class=PlainTextResponse)
    async def log(
        model: str,
        variant: str,
        lines: Annotated[int, Query(ge=1, le=MAX_LOG_LINES)] = 200,
        replica: int = 0,
    ) -> Response:
        """The end of a variant's engine log."""
        text = await runtime.engine_log(model, variant, lines, replica)
        return PlainTextResponse(text, headers=_UNCACHED)

    return routes


async def _updates(runtime: Runtime, history: History) -> AsyncIterator[bytes]:
    """Ends when the keys change, so that every viewer has to authenticate again."""
    cursor, keys = 0, runtime.config.server.api_keys
    while runtime.config.server.api_keys == keys:
        status = await runtime.status_in_slices()
        entries, cursor = history.since(cursor), history.cursor
        update = {"time": time.time(), "status": status, "entries": entries}
        yield b"data: %b\n\n" % encode(update)
        await asyncio.sleep(UPDATE_SECONDS)


def _uncached(body: object) -> Response:
    return json_response(body, headers=_UNCACHED)
