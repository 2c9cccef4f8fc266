"""The ASGI application: every route, behind the guards."""

from collections.abc import Awaitable, Mapping

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.api.admin import admin_router
from gateway.api.bodies import json_response
from gateway.api.endpoint import InferenceEndpoint
from gateway.api.errors import error_response, internal_error
from gateway.api.guards import Guard, names_for
from gateway.api.headers import with_request_id
from gateway.api.library import library_router
from gateway.api.metrics import metrics_router
from gateway.api.models import find_model, list_models
from gateway.api.ollama.routes import ollama_router
from gateway.api.openapi import openapi_router
from gateway.api.operations import OPERATIONS
from gateway.api.pages import pages_router
from gateway.api.paths import canonical_path
from gateway.api.responses.stored import stored_router
from gateway.api.validation import invalid
from gateway.errors import Code, GatewayError
from gateway.runtime.runtime import Runtime


def create_app(runtime: Runtime) -> ASGIApp:
    endpoints = {
        each.path: each.endpoint(runtime, each.task, each.handle, each.request)
        for each in OPERATIONS
    }
    app = _framework(runtime, endpoints)

    def dispatch(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        """Inference endpoints handle their own errors, so they skip the framework's middleware."""
        direct = scope.get("method") == "POST" and endpoints.get(scope["path"])
        return (direct or app)(scope, receive, send)

    guard = Guard(dispatch, lambda: runtime.config, runtime.keys, runtime.events)

    def by_canonical_path(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        """This comes before the guards, so that their rules hold for every spelling of a path."""
        if scope["type"] == "http" and scope["path"] not in endpoints:
            scope["path"] = canonical_path(scope["path"])
        return guard(scope, receive, send)

    return with_request_id(by_canonical_path)


def _framework(runtime: Runtime, endpoints: Mapping[str, InferenceEndpoint]) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.router.routes += [Route(*route, methods=["POST"]) for route in endpoints.items()]
    for router in (
        _discovery,
        stored_router,
        ollama_router,
        metrics_router,
        admin_router,
        library_router,
    ):
        app.include_router(router(runtime))
    app.include_router(pages_router())
    app.include_router(openapi_router(runtime, app.routes))
    for kind in (GatewayError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _handle_error)
    return app


def _discovery(runtime: Runtime) -> APIRouter:
    routes = APIRouter(tags=["discovery"])

    @routes.get("/v1/models")
    async def models(request: Request) -> Response:
        """Every name that a request may use, with its context length, features and state."""
        status = await runtime.status_in_slices()
        return json_response(list_models(status, names_for(request.scope, runtime.config)))

    @routes.get("/v1/models/{id:path}")
    async def model(request: Request, id: str) -> Response:
        """One model. Its name may contain `/`."""
        if id not in runtime.config.names:
            await runtime.refresh_models()
        status = await runtime.status_in_slices()
        return json_response(find_model(status, id, names_for(request.scope, runtime.config)))

    @routes.head("/health", include_in_schema=False)
    @routes.get("/health")
    async def health() -> Response:
        """The gateway is alive, whatever its engines are doing."""
        return JSONResponse({"status": "ok"})

    @routes.head("/ready", include_in_schema=False)
    @routes.get("/ready", responses={503: {"description": "Not yet, or no longer"}})
    async def ready() -> Response:
        """Each preloaded model has a ready variant."""
        if runtime.ready:
            return JSONResponse({"status": "ready"})
        return JSONResponse({"status": "not ready"}, 503)

    return routes


async def _handle_error(request: Request, error: Exception) -> Response:
    """Every error has the API's shape, those of the framework too."""
    response = error_response(_explain(error, request), request.scope)
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response


def _explain(error: Exception, request: Request) -> GatewayError:
    route = f"{request.method} {request.scope['path'][:100]}"
    match error:
        case GatewayError():
            return error
        case RequestValidationError():
            first = error.errors()[0]
            return invalid(str(first["loc"][-1]), f"{first['msg']}.")
        case HTTPException(status_code=405):
            return GatewayError(Code.METHOD_NOT_ALLOWED, f"{route}: wrong method. See /docs.")
        case HTTPException(status_code=404):
            return GatewayError(
                Code.NOT_FOUND,
                f"{route}: no such route. /docs lists them. A client's base URL is this "
                "server's address, with nothing after it but /v1.",
            )
    return internal_error()  # The framework raises it again, for the server to log.
