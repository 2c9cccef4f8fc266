"""Made-up turns, rendered through a template to see what it writes around their words."""

import json
import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, TypeAlias

from engines.templates.jinja import compile_template
from engines.templates.markup import MARKER

Message: TypeAlias = dict[str, Any]

# Words that no template has of its own.
QUESTION, NEXT, THOUGHT, ANSWER = "zqQuestion", "zqNext", "zqThought", "zqAnswer"
NAMES = ("zq_first", "zq_second")
IDS = ("zqCallIdA", "zqCallIdB")  # Mistral's templates want nine letters or digits.
EOS = "<|zqEnd|>"

ARGUMENTS: Mapping[str, Any] = {
    "text": 'a "b" <c> & {é}\n  d',
    "digits": "12",
    "count": 12,
    "flag": True,
    "nested": {"list": [1, 2], "word": "x y"},
}
"""A call must bring these back exactly."""
_WORD, _COUNT = {"type": "string"}, {"type": "integer"}
_NESTED = {"list": {"type": "array", "items": _COUNT}, "word": _WORD}
_PROPERTIES: Mapping[str, Mapping[str, Any]] = {
    "text": _WORD,
    "digits": _WORD,
    "count": _COUNT,
    "flag": {"type": "boolean"},
    "nested": {"type": "object", "properties": _NESTED},
}
PARAMETERS = {
    "type": "object",
    "properties": {key: {**schema, "description": "-"} for key, schema in _PROPERTIES.items()},
    "required": ["text"],
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "-", "parameters": PARAMETERS}}
    for name in NAMES
]
_words = re.compile(rf"{MARKER.pattern}|\w+|\S").finditer
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


def assistant(content: object = "", reasoning: str | None = None) -> Message:
    fields = {} if reasoning is None else dict.fromkeys(_REASONING_FIELDS, reasoning)
    return {"role": "assistant", "content": content, **fields}


def with_parts(message: Message) -> Message:
    """The message with its text as a list of one part."""
    if not isinstance(text := message.get("content"), str):
        return message
    return message | {"content": [{"type": "text", "text": text}]}


def tool_calls(
    arguments: Sequence[Mapping[str, Any]], *, as_text: bool = False, ids: Sequence[str] = IDS
) -> list[Message]:
    functions = (
        {"name": name, "arguments": json.dumps(each, ensure_ascii=False) if as_text else each}
        for name, each in zip(NAMES, arguments, strict=False)
    )
    return [
        {"id": call_id, "type": "function", "function": function}
        for call_id, function in zip(ids, functions, strict=False)
    ]


class Samples:
    """Each method gives what follows the user's question, or "" if the template objects."""

    def __init__(self, source: str) -> None:
        self._template = compile_template(source)
        self.needs_parts = False
        if not self._shows_question():
            self.needs_parts = True
            self.needs_parts = self._shows_question()
        self.shows_tools = NAMES[0] in self._render([], tools=True, prompt=True)
        # A template that is only for tools fails without them.
        self._needs_tools = not self._render([], tools=False, prompt=True)
        self._prompt = _after_question(self._render([], self._needs_tools, prompt=True))

    def prompt(self, *, thinking: bool | None = True, tools: bool = False) -> str:
        """With `thinking` as `None`, it is left to the template."""
        return self._aligned(self._render([], tools or self._needs_tools, True, thinking))

    def turn(self, message: Message, *, followed: bool = False) -> str:
        """If it is `followed` by the user or by a tool's result, up to where their words begin."""
        tools = self._needs_tools or "tool_calls" in message
        following = {"role": "user", "content": NEXT}
        if "tool_calls" in message:
            call = message["tool_calls"][0]
            following |= {"role": "tool", "tool_call_id": call["id"], "name": NAMES[0]}
        rest = [following] if followed else []
        # Some templates want every turn to say what it thought, if only nothing.
        text = self._render([message, *rest], tools) or self._render(
            [assistant(reasoning="") | message, *rest], tools
        )
        return self._aligned(text).partition(NEXT)[0]

    def _shows_question(self) -> bool:
        return any(QUESTION in self._render([], tools, prompt=True) for tools in (False, True))

    def _aligned(self, text: str) -> str:
        """Some templates indent a header in one branch only. This respaces it as the prompt."""
        text, in_prompt, in_text = _after_question(text), 0, 0
        for ours, other in zip(_words(self._prompt), _words(text), strict=False):
            if ours[0] != other[0]:
                break
            in_prompt, in_text = ours.end(), other.end()
        return self._prompt[:in_prompt] + text[in_text:]

    def _render(
        self, turns: list[Message], tools: bool, prompt: bool = False, thinking: bool | None = True
    ) -> str:
        switches = {} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}
        messages = [{"role": "user", "content": QUESTION}, *deepcopy(turns)]
        try:
            return self._template.render(
                switches,
                messages=list(map(with_parts, messages)) if self.needs_parts else messages,
                tools=deepcopy(_TOOLS) if tools else None,
                add_generation_prompt=prompt,
                bos_token="",
                eos_token=EOS,
            )
        except Exception:  # A template can fail in any way that Python can.
            return ""


def _after_question(text: str) -> str:
    return text.rpartition(QUESTION)[2] if QUESTION in text else ""
