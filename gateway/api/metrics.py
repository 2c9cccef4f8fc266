"""The route that Prometheus scrapes."""

import asyncio
import gzip

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from gateway.runtime.runtime import Runtime
from gateway.runtime.tasks import in_thread
from gateway.telemetry.metrics import CONTENT_TYPE, Metrics

_SCRAPER_HEADER = "x-prometheus-scrape-timeout-seconds"  # Prometheus sends it, and curl does not.
_GZIP_LEVEL = 1  # The lines repeat so much that the quickest is enough.


def metrics_router(runtime: Runtime) -> APIRouter:
    routes = APIRouter(tags=["monitoring"])
    figures = Metrics()
    runtime.events.subscribe(figures.count)

    @routes.get("/metrics", response_class=PlainTextResponse)
    async def metrics(request: Request) -> Response:
        """Metrics, in Prometheus's text format."""
        status, parts = await runtime.status_in_slices(), []
        for text in figures.scrape(status, for_prometheus=_SCRAPER_HEADER in request.headers):
            parts.append(text.encode(errors="replace"))
            await asyncio.sleep(0)
        body = b"".join(parts)
        # After a crash, a key's counter must not be lower than what was scraped. Prometheus would
        # take that for a restart from zero, and count the whole of it again.
        await runtime.keys.save()
        headers = {"vary": "accept-encoding"}
        if "gzip" in request.headers.get("accept-encoding", ""):
            body = await in_thread(gzip.compress, body, _GZIP_LEVEL)
            headers["content-encoding"] = "gzip"
        return Response(body, media_type=CONTENT_TYPE, headers=headers)

    return routes
