"""An `Instance` on OpenAI's wire, for the gateway alone: every answer is a stream."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, Literal

import msgspec
from aiohttp import web

from engines.base import Instance
from engines.errors import ContextOverflow, EngineError, Fault, Refused
from engines.messages import Delta, Finish, Generation, ToolCallDelta

Kind = Literal["chat", "completion"]
_PATHS: dict[Kind, str] = {"chat": "/v1/chat/completions", "completion": "/v1/completions"}


def application(instance: Instance) -> web.Application:
    # The gateway has limited the size of a request already.
    app = web.Application(client_max_size=0, middlewares=[_errors])
    app.router.add_get("/health", partial(_health, instance))
    app.router.add_get("/metrics", partial(_metrics, instance))
    for kind, path in _PATHS.items():
        app.router.add_post(path, partial(_generate, instance, kind))
        app.router.add_post(f"{path}/input_tokens", partial(_count, instance, kind))
    return app


async def _health(instance: Instance, _: web.Request) -> web.Response:
    return web.json_response(
        {"context": instance.loaded.context, "warnings": instance.loaded.warnings}
    )


async def _metrics(instance: Instance, _: web.Request) -> web.Response:
    metrics = await instance.metrics()
    assert metrics is not None
    return web.Response(
        text=f"worker:requests_running {metrics.running}\n"
        f"worker:requests_waiting {metrics.waiting}\n"
        f"worker:kv_cache_usage_ratio {metrics.kv_usage}\n"
    )


async def _count(instance: Instance, kind: Kind, request: web.Request) -> web.Response:
    generation = _generation(kind, await request.read())
    return web.json_response({"input_tokens": await instance.count_tokens(generation)})


async def _generate(instance: Instance, kind: Kind, request: web.Request) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})

    async def send(chunk: object) -> None:
        await response.write(b"data: %b\n\n" % msgspec.json.encode(chunk))

    async with aclosing(instance.generate(_generation(kind, await request.read()))) as events:
        first = await anext(events)  # Until now, a failure can have a status.
        with suppress(ConnectionError):
            await response.prepare(request)
            await send(_chunk(kind, first))
            try:
                async for event in events:
                    await send(_chunk(kind, event))
            except EngineError as error:
                await send({"error": _error(error)})
            await response.write_eof(b"data: [DONE]\n\n")
    return response


def _generation(kind: Kind, data: bytes) -> Generation:
    try:
        body = msgspec.json.decode(data, type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise Refused(f"The request is not a JSON object: {error}.") from None
    prefix = body["messages"].pop()["content"] if body.get("continue_final_message") else ""
    return Generation(kind, body, prefix)


def _chunk(kind: Kind, event: Delta | Finish) -> dict[str, Any]:
    if isinstance(event, Finish):
        assert event.usage is not None
        usage = {
            "prompt_tokens": event.usage.prompt_tokens,
            "completion_tokens": event.usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": event.usage.cached_tokens},
        }
        ending = {"finish_reason": event.reason, "stop_reason": event.stop}
        return {"choices": [ending], "usage": usage}
    choice: dict[str, Any] = {"text": event.text}
    if kind == "chat":
        calls = [_call(piece) for piece in event.tool_calls]
        delta = {"content": event.text, "reasoning": event.reasoning, "tool_calls": calls}
        choice = {"delta": {field: value for field, value in delta.items() if value}}
    if event.logprobs:
        choice["logprobs"] = {"content": event.logprobs}
    return {"choices": [choice]}


def _call(piece: ToolCallDelta) -> dict[str, Any]:
    function = {"name": piece.name, "arguments": piece.arguments}
    return {"index": piece.index, "id": piece.id, "function": function}


def _error(error: EngineError) -> dict[str, Any]:
    """In llama-server's shape."""
    if isinstance(error, ContextOverflow):
        numbers = {"n_prompt_tokens": error.prompt_tokens, "n_ctx": error.context}
        return {"code": 400, "type": "exceed_context_size_error", "message": str(error), **numbers}
    if isinstance(error, Refused):
        return {"code": 400, "type": "invalid_request_error", "message": str(error)}
    return {"code": 500, "type": "server_error", "message": str(error)}


@web.middleware
async def _errors(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        return await handler(request)
    except (Refused, Fault) as error:
        body = _error(error)
        return web.json_response({"error": body}, status=body["code"])
