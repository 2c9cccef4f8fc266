"""Serves instances to an `RpcInstance`."""

from collections.abc import Mapping
from contextlib import aclosing
from typing import TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Middleware

from engines.base import Instance
from engines.errors import EngineError, Outage, Refused
from engines.messages import Generation, Tokenization
from engines.rpc.wire import EmbedInputs, Failure, RerankInputs, Result

T = TypeVar("T")

_encode = msgspec.json.Encoder().encode
_METHODS = "embed|rerank|count|tokenize|detokenize|render|control|metrics|answers|loaded"


class RpcServer:
    """`instances` may change while it runs. The caller gives `runner` a socket to listen on."""

    def __init__(self, instances: Mapping[str, Instance], *middlewares: Middleware) -> None:
        self._instances = instances
        # No limit on a body's size: the gateway has applied its own.
        app = web.Application(middlewares=middlewares, client_max_size=0)
        app.router.add_post("/{key}/generate", self._generate)
        app.router.add_post(f"/{{key}}/{{method:{_METHODS}}}", self._call)
        app.router.add_get("/health", _health)
        # A closed connection cancels its handler, and so its job, even during the prompt.
        self.runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1
        )

    async def close(self) -> None:
        await self.runner.cleanup()

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse()
        try:
            generation = await _body(request, Generation)
            async with aclosing(self._instance(request).generate(generation)) as events:
                await response.prepare(request)
                async for event in events:
                    await response.write(_encode(event) + b"\n")
        except EngineError as error:
            await response.prepare(request)
            await response.write(_encode(Failure.of(error)) + b"\n")
        except ConnectionError:
            pass  # the gateway has cancelled the request
        return response

    async def _call(self, request: web.Request) -> web.Response:
        try:
            result = Result(await _invoke(self._instance(request), request))
        except EngineError as error:
            result = Result(failure=Failure.of(error))
        return web.Response(body=_encode(result), content_type="application/json")

    def _instance(self, request: web.Request) -> Instance:
        if (instance := self._instances.get(request.match_info["key"])) is None:
            raise Outage("The engine has stopped.")
        return instance


async def _health(_: web.Request) -> web.Response:
    return web.Response()


async def _invoke(instance: Instance, request: web.Request) -> object:
    match request.match_info["method"]:
        case "embed":
            return await instance.embed(await _body(request, EmbedInputs))
        case "rerank":
            inputs = await _body(request, RerankInputs)
            return await instance.rerank(inputs.query, inputs.documents)
        case "count":
            return await instance.count_tokens(await _body(request, Generation))
        case "tokenize":
            return await instance.tokenize(await _body(request, Tokenization))
        case "detokenize":
            return await instance.detokenize(await _body(request, list[int]))
        case "render":
            return await instance.render(await _body(request, Generation))
        case "control":
            return await instance.control_tokens()
        case "metrics":
            return await instance.metrics()
        case "answers":
            return await instance.answers()
        case _:
            return instance.loaded


async def _body(request: web.Request, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(await request.read(), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Refused(f"The request cannot be read: {error}") from None
