"""An HTTP server in the test's own loop, which answers exactly as it is told to."""

import asyncio
import json
from contextlib import asynccontextmanager

from aiohttp import web

from engines.base import Files, Launch
from engines.fit import Fit
from tests.support.launching import spec_of, started

DONE = b"data: [DONE]\n\n"
CUT = object()
"""In a stream: drop the connection here."""


def event(value):
    return b"data: %b\n\n" % json.dumps(value).encode()


def chunk(content=None, finish=None, **delta):
    delta = delta if content is None else {"content": content, **delta}
    return event({"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})


class WireServer:
    """`routes` maps a path to a reply, or to a function from the request's JSON to one.

    A reply is a dict (JSON), a str, a list (a stream's pieces), or a pair of status and reply.
    """

    def __init__(self):
        self.routes = {"/v1/models": {"data": [{"id": "m"}]}}
        self.requests = []
        self.hung_up = asyncio.Event()

    def bodies(self, path="/v1/chat/completions"):
        return [request.body for request in self.requests if request.path == path]

    def answers(self, *pieces):
        self.routes["/v1/chat/completions"] = list(pieces or [chunk("Hi", "stop"), DONE])

    async def handle(self, request):
        body = json.loads(await request.read() or "null")
        self.requests.append(Seen(request, body))
        reply = self.routes.get(request.path, (404, "Not found"))
        reply = reply(body) if callable(reply) else reply
        status, reply = reply if isinstance(reply, tuple) else (200, reply)
        if isinstance(reply, dict):
            return web.json_response(reply, status=status)
        if isinstance(reply, str):
            return web.Response(text=reply, status=status)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        try:
            for piece in reply:
                if piece is CUT:
                    request.transport.close()
                    return response
                await response.prepare(request)
                await (piece.wait() if isinstance(piece, asyncio.Event) else response.write(piece))
        except asyncio.CancelledError:
            self.hung_up.set()
            raise
        return response

    def launch(self, **settings):
        spec = spec_of({"engine": "openai", "url": f"{self.url}/v1", **settings})
        fit = Fit(devices=(), footprint={}, context=spec.context, slots=1)
        return Launch(spec=spec, info=None, fit=fit, files=Files(), log_file=None)

    def client(self, **settings):
        """The `openai` engine, connected to this server."""
        return started(self.launch(**settings))


class Seen:
    def __init__(self, request, body):
        self.path, self.headers, self.body = request.path, request.headers, body
        self.connection = request.protocol


@asynccontextmanager
async def wire_server():
    server = WireServer()
    handler = web.Server(server.handle, handler_cancellation=True, access_log=None)
    server.runner = web.ServerRunner(handler, shutdown_timeout=0.01)
    await server.runner.setup()
    await web.TCPSite(server.runner, "127.0.0.1", 0).start()
    server.url = f"http://127.0.0.1:{server.runner.addresses[0][1]}"
    try:
        yield server
    finally:
        await server.runner.cleanup()
