"""The JSON bodies of the routes that FastAPI serves. They are structs, which it does not know."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from gateway.api.validation import NULL, parse, read_json
from gateway.config.schema import Limits

S = TypeVar("S", bound=msgspec.Struct)


async def read_body(kind: type[S], request: Request, limits: Limits) -> S:
    """A field that is null counts as left out."""
    fields, _ = await read_json(request.scope, request.receive, limits)
    return parse(kind, {name: value for name, value in fields.items() if value != NULL})


def documented_body(kind: type[msgspec.Struct]) -> dict[str, Any]:
    """A route's `openapi_extra`."""
    schema = msgspec.json.schema(kind)["$defs"][kind.__name__]
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encode(body), status, headers, "application/json")


def encode(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # It names a file whose name is not UTF-8.
        return json.dumps(msgspec.to_builtins(value), ensure_ascii=False).encode(errors="replace")
