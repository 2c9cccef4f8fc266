"""Stored responses: keeping one, resolving a request's references to them, and their routes."""

import re
import secrets
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Query, Request
from fastapi import Response as HttpResponse
from msgspec import Raw, Struct
from msgspec.structs import asdict

from engines.offload import expect, offload
from gateway.api.bodies import json_response
from gateway.api.chat.prompt import MAX_MESSAGES
from gateway.api.responses.output import Response
from gateway.api.validation import decode, invalid
from gateway.errors import Code, GatewayError
from gateway.runtime.response_store import StoredResponse
from gateway.runtime.runtime import Runtime

# An item's id holds its response's id and its place there, so items need no index of their own.
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{24})([0-9]{1,6})")
_SAME_EACH_TURN = ("instructions", "tools", "text")
_WHY_ABSENT = (
    "It may have been made with `store: false` or with another API key, or be deleted. Responses "
    "are kept in memory only, within limits.max_stored_age and limits.max_stored_bytes."
)
_ADVICE = "Send the whole conversation in `input`, as clients do when they have `store: false`."


class _Reference(Struct):
    type: str | None = None
    id: Any = None
    role: Any = None


def new_response_id() -> str:
    """On a server without keys, the id is all that guards a response."""
    return f"resp_{secrets.token_hex(12)}"


def item_id(prefix: str, response_id: str, index: int) -> str:
    return f"{prefix}_{response_id.removeprefix('resp_')}{index}"


def keep(runtime: Runtime, key: str, input: Sequence[bytes], response: Response) -> bool:
    own = asdict(response) | {"object": "response"}
    output = [msgspec.json.encode(item) for item in own.pop("output")]
    shared = {name: own.pop(name) for name in _SAME_EACH_TURN}
    fields = [msgspec.json.encode(shared), msgspec.json.encode(own)]
    return runtime.responses.put(key, response.id, fields, input, output)


def resolve(
    runtime: Runtime, key: str, previous_id: str | None, input: Sequence[Raw]
) -> list[tuple[bytes, str]]:
    """Every item of the conversation, each with the field of the request that brought it."""
    items = []
    if previous_id:
        if not (previous := runtime.responses.get(key, previous_id)):
            raise invalid("previous_response_id", f"It was not found. {_WHY_ABSENT} {_ADVICE}")
        items = [(item, "previous_response_id") for item in previous.items()]
    for index, item in enumerate(input):
        param = f"input[{index}]"
        sent = decode(_Reference, item, param)
        if sent.type == "item_reference" or (sent.id and not (sent.type or sent.role)):
            items.append((_referred_to(runtime, key, str(sent.id), param), param))
        else:
            items.append((bytes(item), param))
    # A small request can refer to any amount, so what it amounts to has a request's limits.
    max_bytes = runtime.config.limits.max_body
    size_bytes = sum(len(item) for item, _ in items)
    if len(items) > MAX_MESSAGES or size_bytes > max_bytes:
        raise GatewayError(
            Code.REQUEST_TOO_LARGE,
            f"With the stored items that it refers to, the input has over {MAX_MESSAGES:,} items "
            f"or {max_bytes:,} bytes (limits.max_body). Send a shorter conversation.",
        )
    expect(size_bytes)
    return items


def _referred_to(runtime: Runtime, key: str, id: str, param: str) -> bytes:
    if place := _ITEM_ID.fullmatch(id):
        response, index = runtime.responses.get(key, f"resp_{place[1]}"), int(place[2])
        if response and index < len(response.output):
            return response.output[index]
    raise invalid(param, f"The item that it refers to was not found. {_WHY_ABSENT} {_ADVICE}")


def stored_router(runtime: Runtime) -> APIRouter:
    routes = APIRouter(prefix="/v1/responses/{id}", tags=["stored responses"])

    def find(request: Request, id: str) -> StoredResponse:
        if found := runtime.responses.get(request.scope["gearshift.key"], id):
            return found
        raise GatewayError(Code.NOT_FOUND, f"The response was not found. {_WHY_ABSENT}", param="id")

    @routes.get("")
    async def get_response(request: Request, id: str, stream: bool = False) -> HttpResponse:
        """A response that has ended."""
        if stream:
            raise invalid("stream", "Events are not stored. Ask for the whole response.")
        return await offload(_whole, find(request, id))

    @routes.delete("")
    async def delete_response(request: Request, id: str) -> HttpResponse:
        """Forget a response. Later responses of its conversation can still be continued."""
        find(request, id)
        runtime.responses.delete(request.scope["gearshift.key"], id)
        return json_response({"id": id, "object": "response.deleted", "deleted": True})

    @routes.get("/input_items")
    async def input_items(
        request: Request,
        id: str,
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> HttpResponse:
        """The conversation before a response, a page at a time."""
        return await offload(_page, find(request, id), after, limit, order)

    return routes


def _whole(found: StoredResponse) -> HttpResponse:
    shared, own = (decode(dict[str, Raw], fields) for fields in found.fields())
    return json_response({**own, "output": [Raw(item) for item in found.output], **shared})


def _page(found: StoredResponse, after: str | None, limit: int, order: str) -> HttpResponse:
    items = found.items()[: -len(found.output) or None]
    ids = [decode(_Reference, item).id or f"item_{at}" for at, item in enumerate(items)]
    if order == "desc":
        ids, items = ids[::-1], items[::-1]
    if after is not None and after not in ids:
        raise invalid("after", "This response's input has no such item.")
    start = 0 if after is None else len(ids) - ids[::-1].index(after)
    page = list(map(_as_listed, ids[start : start + limit], items[start : start + limit]))
    first, last = (page[0]["id"], page[-1]["id"]) if page else ("", "")
    bounds = {"first_id": first, "last_id": last, "has_more": start + limit < len(ids)}
    return json_response({"object": "list", "data": page, **bounds})


def _as_listed(id: str, source: bytes) -> dict[str, Any]:
    """An item with the fields that a request may leave out."""
    sent = {name: value for name, value in decode(dict, source).items() if value is not None}
    item = {"type": "message", "status": "completed", **sent, "id": id}
    if item["type"] == "message" and isinstance(text := item.get("content"), str):
        written = {"type": "output_text", "text": text, "annotations": []}
        said = {"type": "input_text", "text": text}
        item["content"] = [written if item["role"] == "assistant" else said]
    return item
