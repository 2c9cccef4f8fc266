"""Splits what a model writes into reasoning, content and tool calls, as it writes."""

import re
from collections.abc import Collection
from dataclasses import dataclass

import msgspec

from engines.messages import Delta, ToolCallDelta, new_call_id
from engines.worker.markup import (
    HERMES_CLOSER,
    MISTRAL_ARGUMENTS,
    MISTRAL_ID,
    CallForm,
    Reasoning,
    ReasoningState,
)
from engines.worker.scanner import Read, Scanner

_NAME = re.compile(r"[\w.-]+")
_BETWEEN_FIELDS = re.compile(r"[\s,]+")
_BETWEEN_CALLS = re.compile(r"[\s}\],;]+")
_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = ("name", "type", "id", *_ARGUMENT_KEYS)


@dataclass(frozen=True)
class Tools:
    """The calls to look for."""

    form: CallForm
    names: Collection[str]
    parallel: bool = True


class Parser:
    """Arguments stream out as they come. What looks like a call but is none stays content."""

    def __init__(
        self,
        reasoning: Reasoning | None = None,
        tools: Tools | None = None,
        *,
        continuing: bool = False,
    ) -> None:
        self.calls = 0
        self.done = False
        """Nothing more is wanted: the text has ended, or the one call allowed is whole."""
        self.markers: set[str] = set()
        """What it looks for, which in some vocabularies are control tokens."""
        if reasoning:
            self.markers |= {reasoning.opener, reasoning.closer}
        if tools:
            self.markers |= {tools.form.opener, HERMES_CLOSER, MISTRAL_ID, MISTRAL_ARGUMENTS}
        self._scan = Scanner()
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._pieces: list[ToolCallDelta] = []
        self._reading = self._answer(reasoning, tools, continuing)

    def feed(self, text: str, *, last: bool = False) -> Delta | None:
        self._scan.add(text, last=last)
        try:
            next(self._reading)
        except StopIteration:
            self.done = True
        delta = Delta("".join(self._text), "".join(self._reasoning), tuple(self._pieces))
        for gathered in (self._text, self._reasoning, self._pieces):
            gathered.clear()
        return delta if delta.text or delta.reasoning or delta.tool_calls else None

    def _answer(
        self, reasoning: Reasoning | None, tools: Tools | None, continuing: bool
    ) -> Read[None]:
        if reasoning and not continuing:
            yield from self._thought(reasoning)
        if continuing or not tools:
            yield from self._scan.until(tools.form.opener if tools else None, self._text.append)
        if tools:
            yield from self._content_and_calls(tools)

    def _thought(self, reasoning: Reasoning) -> Read[None]:
        scan = self._scan
        yield from scan.skip()
        if (yield from scan.accept(reasoning.opener)) or reasoning.state is ReasoningState.BEGUN:
            yield from scan.skip()
            yield from scan.until(reasoning.closer, self._reasoning.append)
            yield from scan.accept(reasoning.closer)
            yield from scan.skip()
        else:
            scan.position = 0

    def _content_and_calls(self, tools: Tools) -> Read[None]:
        scan = self._scan
        may_be_unmarked = tools.form is CallForm.LLAMA3
        while (yield from scan.peek()):
            start = scan.position
            yield from scan.skip()
            if (yield from scan.accept(tools.form.opener)):
                called = yield from self._marked_call(tools.form)
            else:
                called = may_be_unmarked and (yield from self._call_object(among=tools.names))
            if not called:
                self._text.append(scan.since(start))
                yield from scan.until(tools.form.opener, self._text.append)
                continue
            if not tools.parallel:
                return
            yield from scan.skip(_BETWEEN_CALLS)
            yield from scan.accept(HERMES_CLOSER)
            yield from scan.skip()
            may_be_unmarked = True

    def _marked_call(self, form: CallForm) -> Read[bool]:
        scan = self._scan
        yield from scan.skip()
        if not form.is_mistral or (yield from scan.accept("[")):
            yield from scan.skip()
            return (yield from self._call_object())
        start = scan.position
        yield from scan.skip(_NAME)
        name = scan.since(start)
        if (yield from scan.accept(MISTRAL_ID)):
            yield from scan.skip(_NAME)
        yield from scan.accept(MISTRAL_ARGUMENTS)
        yield from scan.skip()
        if not name or (yield from scan.peek()) != "{":
            return False
        yield from self._call_with_arguments_next(name)
        return True

    def _call_object(self, among: Collection[str] | None = None) -> Read[bool]:
        """Read a call written as JSON. With no marker it may be a plain answer, so be strict."""
        scan = self._scan
        if not (yield from scan.accept("{")):
            return False
        name, arguments, called = None, "", False
        while True:
            yield from scan.skip(_BETWEEN_FIELDS)
            if (yield from scan.peek()) != '"':
                break
            key = _string((yield from scan.json_value()))
            yield from scan.skip()
            foreign = among is not None and not called and key not in _CALL_KEYS
            if foreign or not (yield from scan.accept(":")):
                return called
            yield from scan.skip()
            if key in _ARGUMENT_KEYS and name and not called:
                yield from self._call_with_arguments_next(name)
                called = True
                continue
            value = yield from scan.json_value()
            if key in _ARGUMENT_KEYS:
                arguments = value
            elif key == "name" and not name:
                name = _string(value)
                if not name or (among is not None and name not in among):
                    return False
        if (yield from scan.accept("}")) and name and not called:
            self._begin_call(name)
            self._add_arguments(_as_object(arguments))
            return True
        return called

    def _call_with_arguments_next(self, name: str) -> Read[None]:
        self._begin_call(name)
        if (yield from self._scan.peek()) == "{":
            yield from self._scan.json_value(self._add_arguments)
        else:
            self._add_arguments(_as_object((yield from self._scan.json_value())))

    def _begin_call(self, name: str) -> None:
        self._pieces.append(ToolCallDelta(self.calls, new_call_id(), name))
        self.calls += 1

    def _add_arguments(self, text: str) -> None:
        piece = self._pieces.pop() if self._pieces else ToolCallDelta(self.calls - 1)
        self._pieces.append(msgspec.structs.replace(piece, arguments=piece.arguments + text))


def _string(value: str) -> str | None:
    try:
        return msgspec.json.decode(value, type=str)
    except msgspec.DecodeError:
        return None


def _as_object(arguments: str) -> str:
    """Models also write arguments as null, or as JSON inside a string."""
    if arguments.strip() in ("", "null", '""'):
        return "{}"
    return _string(arguments) or arguments
