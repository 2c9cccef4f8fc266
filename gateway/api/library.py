"""The admin routes that pull models into the library, and remove them."""

from typing import Annotated

import msgspec
from fastapi import APIRouter, Request, Response

from gateway.api.bodies import documented_body, json_response, read_body
from gateway.runtime.runtime import Runtime

Reference = Annotated[str, msgspec.Meta(max_length=1000)]


class PullRequest(msgspec.Struct, forbid_unknown_fields=True):
    """A hub reference, or several forms of one model and a name for them."""

    weights: Reference | Annotated[list[Reference], msgspec.Meta(min_length=1, max_length=16)]
    name: str | None = None


class NamedModel(msgspec.Struct, forbid_unknown_fields=True):
    """A model, by its exact name."""

    model: str


def library_router(runtime: Runtime) -> APIRouter:
    routes = APIRouter(prefix="/admin", tags=["admin"])

    @routes.post("/pull", status_code=202, openapi_extra=documented_body(PullRequest))
    async def pull(request: Request) -> Response:
        """Begin to pull or update a model. Its progress is under `pulls` in the status."""
        asked = await read_body(PullRequest, request, runtime.config.limits)
        weights = [asked.weights] if isinstance(asked.weights, str) else asked.weights
        return json_response(runtime.library.pull(weights, asked.name).status, 202)

    @routes.post("/pull/cancel", openapi_extra=documented_body(NamedModel))
    async def cancel_pull(request: Request) -> Response:
        """Stop a pull. What it has downloaded stays, and pulling again resumes it."""
        named = await read_body(NamedModel, request, runtime.config.limits)
        return json_response(await runtime.library.cancel(named.model))

    @routes.post("/remove", openapi_extra=documented_body(NamedModel))
    async def remove(request: Request) -> Response:
        """Remove a pulled model, and delete the files that only it used."""
        named = await read_body(NamedModel, request, runtime.config.limits)
        return json_response(await runtime.library.remove(named.model))

    return routes
