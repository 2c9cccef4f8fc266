"""What operators look at: Prometheus's metrics, and the status page."""

from importlib.resources import files

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse, PlainTextResponse

from gateway.errors import Code, GatewayError
from gateway.runtime.runtime import Runtime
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


def router(runtime: Runtime) -> APIRouter:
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
