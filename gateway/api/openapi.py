"""The OpenAPI document, with schemas made from the very types that validate and encode."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import msgspec
from fastapi import APIRouter, Response
from fastapi.openapi.utils import get_openapi
from starlette.routing import BaseRoute

from engines.spec import Task
from gateway.api import headers
from gateway.api.bodies import json_response
from gateway.api.errors import OllamaError, OpenAIError
from gateway.api.models import ModelCard, ModelList
from gateway.api.ollama.reply import JSON_LINES
from gateway.api.ollama.routes import BODIES
from gateway.api.operations import OPERATIONS, OllamaOperation, Operation
from gateway.runtime.runtime import Runtime
from gateway.runtime.tasks import in_thread
from gateway.scheduling.types import Priority

Json = dict[str, Any]

_REQUEST_HEADERS = {
    headers.VARIANT: "Use this variant and no other.",
    headers.CONVERSATION: "Names a conversation, so that its turns find their cached prompt.",
    headers.TASK: "Any value marks a side task, such as a chat's title.",
}
_DONE = {"const": "[DONE]"}
_PRIORITY = {
    "name": headers.PRIORITY.decode(),
    "in": "header",
    "schema": {"type": "string", "enum": [priority.name.lower() for priority in Priority]},
}
_REPLY_HEADERS = {
    headers.REQUEST_ID: "The request's name in the log: the client's own, if it sent one.",
    headers.VARIANT: "The variant that answered.",
    headers.REASON: "Why it was chosen.",
    headers.TOOLS_DROPPED: "`all`, or the types of the tools that the model was not shown.",
    headers.REPLACED: "The kinds of item in the history that were repaired or left out.",
    headers.IGNORED: "The request's fields that had no effect.",
}
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def openapi_router(runtime: Runtime, documented: Sequence[BaseRoute]) -> APIRouter:
    routes = APIRouter()

    def make(version: str) -> Json:
        return _completed(get_openapi(title="Gearshift", version=version, routes=documented))

    @cache
    def making(version: str) -> asyncio.Future[Json]:
        """It takes about 0.1 s, so it is done once, in a thread."""
        return asyncio.ensure_future(in_thread(make, version))

    @routes.get("/openapi.json", include_in_schema=False)
    async def document() -> Response:
        status = await runtime.status_in_slices()
        made = await asyncio.shield(making(status.version))
        # The document is open to all, so it names real models only where there are no keys.
        models = [] if runtime.config.server.api_keys else status.models
        return json_response(_with_examples(made, {m.task: m.name for m in reversed(models)}))

    return routes


def _completed(document: Json) -> Json:
    """Add what FastAPI cannot see to the document that it made."""
    types: list[type] = [ModelList, ModelCard, OpenAIError]
    for operation in OPERATIONS:
        types += filter(None, (operation.request, operation.reply, operation.event))
        types.append(operation.error)
    types += [each for pair in BODIES.values() for each in pair if each]
    references, schemas = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    schema = dict(zip(types, references, strict=True))
    components = document.setdefault("components", {})
    components["schemas"] = components.get("schemas", {}) | schemas
    components["securitySchemes"] = _KEYS
    document["security"] = [{}, *({name: []} for name in _KEYS)]

    for path, reply in (("/v1/models", ModelList), ("/v1/models/{id}", ModelCard)):
        document["paths"][path]["get"]["responses"] = {
            "200": {"description": "OK", "content": _json(schema[reply])},
            "4XX": {"description": "Refused", "content": _json(schema[OpenAIError])},
        }
    for (method, path), (request, answer) in BODIES.items():
        route = document["paths"][path][method]
        route["responses"] = {
            "200": {"description": "OK"} | ({"content": _json(schema[answer])} if answer else {}),
            "4XX": {"description": "Refused", "content": _json(schema[OllamaError])},
        }
        if request:
            route["requestBody"] = {"required": True, "content": _json(schema[request])}
    inference = {each.path: {"post": _describe(each, schema)} for each in OPERATIONS}
    document["paths"] = inference | document["paths"]
    return document


def _with_examples(document: Json, models: Mapping[Task, str]) -> Json:
    """Give each route a request that works as it stands, if there is a model for it."""
    for operation in OPERATIONS:
        body = document["paths"][operation.path]["post"]["requestBody"]
        example = {"model": models.get(operation.task, "MODEL"), **operation.example}
        body["content"]["application/json"]["example"] = example
    return document


def _event(data: Json) -> Json:
    """One event of a stream. Its JSON is the text of its `data` line."""
    as_json = {"type": "string", "contentMediaType": "application/json", "contentSchema": data}
    return {
        "type": "object",
        "required": ["data"],
        "properties": {"event": {"type": "string"}, "data": {"anyOf": [as_json, _DONE]}},
    }


def _describe(operation: Operation, schema: dict[type, Json]) -> Json:
    content = _json(schema[operation.reply])
    ollama = isinstance(operation, OllamaOperation)
    if operation.event and ollama:
        content[JSON_LINES] = {"schema": schema[operation.event]}
    elif operation.event:
        content["text/event-stream"] = {"schema": _event(schema[operation.event])}
    error = _json(schema[operation.error])
    return {
        "tags": ["ollama" if ollama else "inference"],
        "summary": operation.handle.__doc__,
        "operationId": operation.handle.__name__,
        "parameters": [
            *(
                {"name": name, "in": "header", **header}
                for name, header in _headers(_REQUEST_HEADERS).items()
            ),
            _PRIORITY,
        ],
        "requestBody": {"required": True, "content": _json(schema[operation.request])},
        "responses": {
            "200": {"description": "OK", "headers": _headers(_REPLY_HEADERS), "content": content},
            "4XX": {"description": "Refused; a 429 has Retry-After", "content": error},
            "503": {"description": "No variant could serve it in time", "content": error},
        },
    }


def _json(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}


def _headers(descriptions: dict[bytes, str]) -> Json:
    return {
        name.decode(): {"description": text, "schema": {"type": "string"}}
        for name, text in descriptions.items()
    }
