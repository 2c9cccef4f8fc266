"""The admin routes that pull models into the library, and remove them."""

from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import APIRouter, Request, Response

from gateway.api.validation import parse, read_json
from gateway.runtime.runtime import Runtime

S = TypeVar("S", bound=msgspec.Struct)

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

    async def read(kind: type[S], request: Request) -> S:
        fields, _ = await read_json(request.scope, request.receive, runtime.config.limits)
        return parse(kind, fields)

    @routes.post("/pull", status_code=202, openapi_extra=_body(PullRequest))
    async def pull(request: Request) -> Response:
        """Begin to pull or update a model. Its progress is under `pulls` in the status."""
        asked = await read(PullRequest, request)
        weights = [asked.weights] if isinstance(asked.weights, str) else asked.weights
        return _json(runtime.library.pull(weights, asked.name).status, 202)

    @routes.post("/pull/cancel", openapi_extra=_body(NamedModel))
    async def cancel_pull(request: Request) -> Response:
        """Stop a pull. What it has downloaded stays, and pulling again resumes it."""
        return _json(await runtime.library.cancel((await read(NamedModel, request)).model))

    @routes.post("/remove", openapi_extra=_body(NamedModel))
    async def remove(request: Request) -> Response:
        """Remove a pulled model, and delete the files that only it used."""
        return _json(await runtime.library.remove((await read(NamedModel, request)).model))

    return routes


def _body(kind: type[msgspec.Struct]) -> dict[str, Any]:
    schema = msgspec.json.schema(kind)["$defs"][kind.__name__]
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _json(body: msgspec.Struct, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, media_type="application/json")
