"""`tool_choice` for servers that do not enforce it: the call is asked for as JSON, to a schema."""

import re
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

import msgspec

from engines.errors import Refused
from engines.messages import Delta, Finish, Generation, ToolCallDelta, new_call_id

Events = AsyncGenerator[Delta | Finish, None]

_OPENING = re.compile(r'\s*\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,\s*"arguments"\s*:\s*(?=\S)')


def enforcing_tool_choice(generate: Callable[[Generation], Events], request: Generation) -> Events:
    """Like `generate`, but if the request demands a tool call, the answer is exactly one."""
    choice = request.body.get("tool_choice", "auto")
    if choice in ("auto", "none"):
        return generate(request)
    return _forced(generate, request, None if choice == "required" else choice["function"]["name"])


async def _forced(
    generate: Callable[[Generation], Events], request: Generation, name: str | None
) -> Events:
    tools = msgspec.json.decode(msgspec.json.encode(request.body.get("tools", [])))  # May be raw.
    schemas = _parameters(tools, name)
    if len(schemas) == 1:
        [(name, schema)] = schemas.items()
    else:
        schema = _any_call(schemas)
    # The tools stay in the prompt, so that the model knows what they mean.
    body = request.body | {
        "tool_choice": "none",
        "stop": [],  # These are for text, and would cut the arguments short.
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "call", "schema": schema},
        },
    }
    call = _Call(name)
    async with aclosing(generate(msgspec.structs.replace(request, body=body))) as events:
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


def _parameters(tools: Any, only: str | None) -> dict[str, Any]:
    try:
        schemas = {
            function["name"]: {
                "type": "object",
                **(function.get("parameters") or {"properties": {}}),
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
            f"tool{n}": _rooted_at(f"#/$defs/tool{n}", schema)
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


def _rooted_at(root: str, node: Any) -> Any:
    """A schema whose references still hold once it has been moved to `root`."""
    if isinstance(node, list):
        return [_rooted_at(root, item) for item in node]
    if not isinstance(node, dict):
        return node
    moved = {key: _rooted_at(root, value) for key, value in node.items()}
    if isinstance(reference := node.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = root + reference[1:]
    return moved
