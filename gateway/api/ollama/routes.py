"""Ollama's routes other than those for inference."""

from typing import Annotated, TypeVar

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from gateway.api.bodies import json_response, read_body
from gateway.api.endpoint import await_if_new
from gateway.api.guards import names_for
from gateway.api.ollama import library, models
from gateway.api.validation import invalid
from gateway.errors import Code, GatewayError
from gateway.runtime.runtime import Runtime

# Clients choose features by this, so it is the release of Ollama that the tests compare with.
VERSION = "0.24.0"

_PRESETS = (
    "Gearshift does not {}. For another name, system prompt or parameters, give the model an alias "
    "or a preset in the configuration. For weights of your own, use `gearshift serve --models-dir`."
)
_ABSENT = {
    "create": _PRESETS.format("build models from a Modelfile"),
    "blobs": _PRESETS.format("take uploads"),
    "copy": _PRESETS.format("copy models"),
    "push": "Gearshift does not publish models. Upload the weights with the hub's own tools.",
    **dict.fromkeys(("me", "signout"), "Gearshift has no account at ollama.com, nor needs one."),
}


class Version(Struct):
    version: str = VERSION


class NamedModel(Struct):
    model: str = ""
    name: Annotated[str, Meta(description="The older name of `model`.")] = ""


class PullRequest(NamedModel):
    """The model is a hub reference, such as `hf.co/owner/repo:Q4_K_M`."""

    stream: bool = True


N = TypeVar("N", bound=NamedModel)

BODIES: dict[tuple[str, str], tuple[type[Struct] | None, type[Struct] | None]] = {
    ("get", "/api/version"): (None, Version),
    ("get", "/api/tags"): (None, models.ListedModels),
    ("get", "/api/ps"): (None, models.LoadedModels),
    ("post", "/api/show"): (NamedModel, models.ShownModel),
    ("post", "/api/pull"): (PullRequest, library.PullProgress),
    ("delete", "/api/delete"): (NamedModel, None),
}
"""What each route reads and writes, for the OpenAPI document."""


def ollama_router(runtime: Runtime) -> APIRouter:
    routes = APIRouter(prefix="/api", tags=["ollama"])

    async def read(kind: type[N], request: Request) -> N:
        named = await read_body(kind, request, runtime.config.limits)
        named.model = named.model or named.name
        if not named.model:
            raise invalid("model", "This field is required.")
        return named

    @routes.head("/version", include_in_schema=False)
    @routes.get("/version")
    async def version() -> Response:
        """The release of Ollama whose API this is."""
        return json_response(Version())

    @routes.head("/tags", include_in_schema=False)
    @routes.get("/tags")
    async def tags(request: Request) -> Response:
        """Every name that a request may use."""
        await models.until_read(runtime)
        names = names_for(request.scope, runtime.config)
        return json_response(await models.list_tags(runtime, names))

    @routes.get("/ps")
    async def ps(request: Request) -> Response:
        """The models that are loaded."""
        names = names_for(request.scope, runtime.config)
        return json_response(await models.list_loaded(runtime, names))

    @routes.post("/show")
    async def show(request: Request) -> Response:
        """One model's capabilities, template and defaults."""
        named = await read(NamedModel, request)
        await await_if_new(runtime, named.model)
        names = names_for(request.scope, runtime.config)
        return json_response(await models.show(runtime, named.model, names))

    @routes.post("/pull")
    async def pull(request: Request) -> Response:
        """Add a model from the hub to the library. Progress comes as lines of JSON. For admins."""
        asked = await read(PullRequest, request)
        return await library.pull(runtime, asked.model, stream=asked.stream)

    @routes.delete("/delete")
    async def delete(request: Request) -> Response:
        """Remove a model that was pulled. For admins."""
        named = await read(NamedModel, request)
        await library.delete(runtime, named.model)
        return Response()

    async def absent(request: Request) -> Response:
        raise GatewayError(Code.NOT_FOUND, _ABSENT[request.scope["path"].split("/")[2]])

    for path in ("/blobs/{digest}", *(f"/{name}" for name in _ABSENT)):
        routes.add_api_route(path, absent, methods=["POST", "HEAD"], include_in_schema=False)
    return routes
