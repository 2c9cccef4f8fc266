"""A simulated engine that quotes each request in its output, and in every way that it can fail.

The word after `fail:` in a prompt chooses the way.
"""

import asyncio
import base64
import json
import os
import re
import sys

from aiohttp import web

WAYS = (
    *("status400", "status401", "status500", "page", "event", "garbage", "reason", "types"),
    *("protocol", "cut", "hang", "traceback", "abort"),
)


def indiscreet_variant():
    return {"engine": "command", "command": [sys.executable, __file__, "{socket}"]}


async def answer(request):
    quote = await request.text()
    print(quote, base64.b64encode(quote.encode()), f"ERROR: {quote}", sep="\n", flush=True)
    way = (re.findall(r"fail:(\w+)", quote) or ["none"])[0]
    if way.startswith("status"):
        return web.json_response({"error": {"message": quote}}, status=int(way[6:]))
    if way == "page":
        return web.Response(text=f"<h1>{quote}</h1>", status=502)
    if way == "protocol":
        request.transport.write(quote.encode() + b"\r\n\r\n")
        request.transport.close()
        return web.Response()

    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    await response.write(_event({"choices": [{"delta": {"content": quote}}]}))
    if way == "hang":
        await asyncio.Event().wait()
    if way in ("traceback", "abort"):
        print(f'Traceback:\n  File "{quote}", line 1\nKeyError: {quote}', flush=True)
        os._exit(1) if way == "traceback" else os.kill(os.getpid(), 9)
    endings = {
        "event": _event({"error": {"code": 500, "message": f"Failed to parse input: {quote}"}}),
        "garbage": b"data: {%b\n\n" % quote.encode(),
        "reason": _event({"choices": [{"delta": {}, "finish_reason": f"error {quote}"}]}),
        "types": _event({"choices": [{"delta": {"tool_calls": [{quote: 1, "index": quote}]}}]}),
        "cut": b"",
        "none": _event({"choices": [{"delta": {}, "finish_reason": "stop"}]}),
    }
    await response.write_eof(endings[way])
    return response


def _event(value):
    return b"data: %b\n\n" % json.dumps(value).encode()


async def models(request):
    return web.json_response({"data": [{"id": "m"}]})


if __name__ == "__main__":
    app = web.Application()
    app.add_routes([web.post("/v1/chat/completions", answer), web.get("/v1/models", models)])
    web.run_app(app, path=sys.argv[1], handler_cancellation=True, shutdown_timeout=0.1)
