"""`tool_choice` for servers that do not enforce it: the call is asked for as JSON, to a schema."""

import re
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

import msgspec

from engines.constraints.subschemas import relocated
from engines.constraints.tools import bare_tools
from engines.errors import Refused, Unenforceable
from engines.messages import Delta, Finish, Generation, SchemaConstraint, ToolCallDelta, new_call_id
from engines.offload import compute, decode, if_large, large_bytes

Events = AsyncGenerator[Delta | Finish, None]

_MAX_SCHEMA_BYTES = 2**22  # Four times the limit of a constraint; no context holds as much.

_OPENING = re.compile(r'\s*\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,\s*"arguments"\s*:\s*(?=\S)')


async def forced_call(generate: Callable[[Generation], Events], request: Generation) -> Events:
    """The answer to a request that demands a tool call: exactly one."""
    if request.prefix:
        raise Unenforceable(
            "An answer that has begun cannot be made to be a call. Leave out the last assistant "
            "message, or set `tool_choice` to auto."
        )
    choice = request.body["tool_choice"]
    name = None if choice == "required" else choice["function"]["name"]
    tools = await if_large(offered_tools, request)
    schemas = await if_large(parameters_of, tools, name)
    try:
        async with aclosing(_as_json(generate, request, schemas)) as events:
            async for event in events:
                yield event
    except Unenforceable:  # It is raised before the first event.
        schemas = await if_large(parameters_of, await compute(bare_tools, tools), name)
        async with aclosing(_as_json(generate, request, schemas)) as events:
            async for event in events:
                yield event


async def _as_json(
    generate: Callable[[Generation], Events], request: Generation, schemas: dict[str, Any]
) -> Events:
    name = None
    if len(schemas) == 1:
        [(name, schema)] = schemas.items()
    else:
        schema = await if_large(_any_call, schemas)
    if large_bytes.get() and len(await if_large(msgspec.json.encode, schema)) > _MAX_SCHEMA_BYTES:
        raise Refused(
            f"The parameters of the tools that may be called have over {_MAX_SCHEMA_BYTES:,} "
            "bytes, too many to demand a call. Name one in `tool_choice`, or set it to auto."
        )
    # The tools stay in the prompt, so that the model knows what they mean.
    # Stop strings are for text, and would cut the arguments short.
    body = request.body | {"tool_choice": "none", "stop": []}
    constraint = SchemaConstraint(schema, strict=False, envelope={"name": "call"})
    as_json = msgspec.structs.replace(request, body=body, constraint=constraint)
    call = _Call(name)
    async with aclosing(generate(as_json)) as events:
        async for event in events:
            if isinstance(event, Delta):
                pieces = event.tool_calls or call.take(event.text)
                if pieces or event.reasoning or event.logprobs:
                    yield msgspec.structs.replace(event, text="", tool_calls=pieces)
                continue
            whole = event.reason == "stop" and call.begun
            if rest := call.close(whole):
                yield Delta(tool_calls=rest)
            yield Finish("tool_calls", event.usage) if whole else event


class _Call:
    """Reads the arguments alone if the name is known, else `{"name": ..., "arguments": ...}`."""

    def __init__(self, name: str | None) -> None:
        self.begun = False
        self._name = name
        self._wrapped = name is None
        self._held = ""

    def take(self, text: str) -> tuple[ToolCallDelta, ...]:
        self._held += text
        if self._name is None:
            if not (opening := _OPENING.match(self._held)):
                return ()
            self._name, self._held = msgspec.json.decode(opening[1]), self._held[opening.end() :]
        # Any closing brace may turn out to be the wrapper's.
        ready = self._held.rstrip("} \t\r\n") if self._wrapped else self._held
        self._held = self._held[len(ready) :]
        if not ready:
            return ()
        if self.begun:
            return (ToolCallDelta(0, arguments=ready),)
        self.begun = True
        return (ToolCallDelta(0, new_call_id(), self._name, ready),)

    def close(self, whole: bool) -> tuple[ToolCallDelta, ...]:
        rest = self._held.rstrip().removesuffix("}").rstrip() if whole else self._held
        return (ToolCallDelta(0, arguments=rest),) if rest and self.begun else ()


def offered_tools(request: Generation) -> Any:
    """Decoded, and without seams."""
    source = msgspec.json.encode(request.body.get("tools", []))  # They may be raw.
    return decode(source.replace(request.seam.encode(), b""))


def parameters_of(tools: Any, only: str | None = None) -> dict[str, Any]:
    try:
        schemas = {
            function["name"]: {
                **(function.get("parameters") or {"properties": {}}),
                "type": "object",
            }
            for function in (tool["function"] for tool in tools)
            if only in (None, function["name"])
        }
    except (KeyError, TypeError):
        raise Refused("Each of `tools` must be a function with a name.") from None
    if not schemas:
        raise Refused("`tool_choice` asks for a call to a function that is not among `tools`.")
    return schemas


def _any_call(schemas: dict[str, Any]) -> dict[str, Any]:
    return {
        "$defs": {
            f"tool{n}": relocated(schema, f"#/$defs/tool{n}")
            for n, schema in enumerate(schemas.values())
        },
        "anyOf": [
            {
                "type": "object",
                "properties": {"name": {"const": name}, "arguments": {"$ref": f"#/$defs/tool{n}"}},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
            for n, name in enumerate(schemas)
        ],
    }
