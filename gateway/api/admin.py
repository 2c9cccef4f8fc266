"""The operator's routes: metrics, the status page and /admin/*. The guards say who may use them."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from importlib.resources import files
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from sse_starlette import EventSourceResponse

from gateway.api.validation import parse, read_json
from gateway.errors import Code, GatewayError
from gateway.runtime.runtime import Runtime
from gateway.telemetry.logs import History
from gateway.telemetry.metrics import CONTENT_TYPE, Metrics

# `mimetypes` trusts the host's tables, and browsers refuse a module of the wrong type.
_MEDIA_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
_PAGE_HEADERS = {
    # With no Trusted Types policy allowed, the browser refuses to parse any string as HTML.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}

UPDATE_SECONDS = 1.0
MAX_LOG_LINES = 5000

_UNCACHED = {"cache-control": "no-store", "x-content-type-options": "nosniff"}


def monitoring_router(runtime: Runtime) -> APIRouter:
    routes = APIRouter(tags=["monitoring"])
    figures = Metrics(runtime.status)
    runtime.events.subscribe(figures.count)
    assets = {file.name: file for file in (files("gateway.telemetry") / "static").iterdir()}

    @routes.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """Metrics, in Prometheus's text format."""
        return Response(figures.scrape(), media_type=CONTENT_TYPE)

    @routes.head("/", include_in_schema=False)
    @routes.get("/", response_class=HTMLResponse)
    async def page() -> Response:
        """The status page."""
        return await asset("index.html")

    @routes.get("/static/{name}", include_in_schema=False)
    async def asset(name: str) -> Response:
        media_type = _MEDIA_TYPES.get(name.rpartition(".")[2])
        if name not in assets or not media_type:
            raise GatewayError(Code.NOT_FOUND, "The status page has no such file.")
        return Response(assets[name].read_bytes(), media_type=media_type, headers=_PAGE_HEADERS)

    return routes


class Target(msgspec.Struct, forbid_unknown_fields=True):
    """A model, and perhaps one of its variants."""

    model: str
    variant: str | None = None


_TARGET_BODY = {
    "requestBody": {
        "required": True,
        "content": {"application/json": {"schema": msgspec.json.schema(Target)["$defs"]["Target"]}},
    }
}


def admin_router(runtime: Runtime) -> APIRouter:
    routes = APIRouter(prefix="/admin", tags=["admin"])
    history = History()
    runtime.events.subscribe(history.record)

    @routes.get("/status")
    async def status() -> Response:
        """Devices, variants, queues and speeds."""
        return Response(_encode(runtime.status()), media_type="application/json", headers=_UNCACHED)

    @routes.get("/events", response_class=EventSourceResponse)
    async def events() -> Response:
        """An event a second: the status, and what has happened since the last one."""
        timeout_seconds = runtime.config.limits.client_timeout
        return EventSourceResponse(_updates(runtime, history), ping=0, send_timeout=timeout_seconds)

    @routes.post("/load", openapi_extra=_TARGET_BODY)
    async def load(request: Request) -> Response:
        """Start a variant, or the model's best one. Gives the status once it is ready."""
        target = await _read_target(request, runtime)
        await runtime.load(target.model, target.variant)
        return await status()

    @routes.post("/unload", openapi_extra=_TARGET_BODY)
    async def unload(request: Request) -> Response:
        """Drain and stop a variant, or all of the model's. Gives the status once it is done."""
        target = await _read_target(request, runtime)
        await runtime.unload(target.model, target.variant)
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
        entries, cursor = history.since(cursor), history.cursor
        update = {"time": time.time(), "status": runtime.status(), "entries": entries}
        yield b"data: %b\n\n" % _encode(update)
        await asyncio.sleep(UPDATE_SECONDS)


def _encode(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # a message names a file whose name is not UTF-8
        return json.dumps(msgspec.to_builtins(value), ensure_ascii=False).encode(errors="replace")


async def _read_target(request: Request, runtime: Runtime) -> Target:
    fields, _ = await read_json(request.scope, request.receive, runtime.config.limits)
    return parse(Target, fields)
