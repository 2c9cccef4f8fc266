"""The console and the API reference. These files are open to all; what they show is not."""

from importlib.resources import files

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse

from gateway.errors import Code, GatewayError

# `mimetypes` trusts the host's tables, and browsers refuse a module of the wrong type.
_MEDIA_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
_HEADERS = {
    # With no Trusted Types policy allowed, the browser refuses to parse any string as HTML.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


def pages_router() -> APIRouter:
    routes = APIRouter(tags=["monitoring"])
    assets = {file.name: file for file in (files("gateway.telemetry") / "static").iterdir()}

    @routes.head("/", include_in_schema=False)
    @routes.get("/", response_class=HTMLResponse)
    async def console() -> Response:
        """The console."""
        return await asset("index.html")

    @routes.get("/docs", include_in_schema=False)
    async def reference() -> Response:
        return await asset("docs.html")

    @routes.get("/static/{name}", include_in_schema=False)
    async def asset(name: str) -> Response:
        media_type = _MEDIA_TYPES.get(name.rpartition(".")[2])
        if name not in assets or not media_type:
            raise GatewayError(Code.NOT_FOUND, "The console has no such file.")
        return Response(assets[name].read_bytes(), media_type=media_type, headers=_HEADERS)

    return routes
