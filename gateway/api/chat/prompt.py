"""The messages of a chat, in the one form that every engine reads alike.

A client sends its whole history again on every turn. So an item that cannot be read is refused only
in the newest message, which the user can still change. Anywhere else it would end the conversation
for good, and it is repaired, or a note takes its place.
"""

import re
from collections.abc import Hashable, Sequence
from typing import Annotated, Any, Self

import msgspec
from msgspec import UNSET, Meta, Raw, Struct
from msgspec.structs import replace

from engines import offload
from engines.templates.history import MEDIA
from gateway.api.chat.forms import (
    TRANSLATED_FIELDS,
    ClientMessage,
    ClientPart,
    MalformedPart,
    MessageReader,
)
from gateway.api.chat.parts import Message, Note, Part, TextPart, malformed
from gateway.api.endpoint import CHARACTERS_PER_TOKEN
from gateway.api.validation import decode, invalid, is_too_deep
from gateway.errors import GatewayError
from gateway.runtime.request import Outline

MAX_MESSAGES = 20_000  # More than a context of a million tokens holds in practice.

_TOKENS_PER_MESSAGE = 4  # ChatML's role and delimiters.
_TOKENS_PER_MEDIUM = 256  # Gemma 3's, for an image; most other models take more.

_IN_TURN = re.compile("s?(?:ua)*u")  # The initials of the roles in a plain history.
_NULL = Raw(b"null")
_NOTHING: frozenset[str] = frozenset()

Messages = Annotated[list[ClientMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]


class ChatPrompt(Struct, frozen=True):
    """The messages as JSON, and what routing needs to know about them."""

    json: Raw
    tokens: int
    """An estimate."""
    has_media: bool
    """The newest message has, so only a variant with vision can serve."""
    outline: Outline
    opening: Hashable
    """Up to the first user message, which every later turn repeats."""
    prefix: str
    """The text of a last assistant message that is to be continued, and is not in `json`."""
    has_system: bool
    """It begins with a system message."""

    @classmethod
    def read(cls, source: Raw, *, may_fetch: bool, continued: bool) -> Self:
        """Validate a client's messages. If all are in form, they are passed on byte for byte."""
        try:
            sent: list[ClientMessage] = decode(Messages, source, "messages")
        except GatewayError:
            source, sent = _read_part_by_part(source)
        messages = [message for each in sent if (message := _if_in_form(each))]
        if len(messages) == len(sent) and not continued:
            return cls._measure(messages, source, "", _NOTHING)
        reader, messages = MessageReader(may_fetch), []
        unknown: dict[int, dict[str, Raw]] = {}
        for index, fields in enumerate(decode(list[dict[str, Raw]], source)):
            messages += reader.read(sent[index], f"messages[{index}]")
            if kept := [n for n in fields if n not in TRANSLATED_FIELDS and fields[n] != _NULL]:
                unknown[len(messages) - 1] = {name: fields[name] for name in kept}
        return cls.of(messages, continued=continued, unknown=unknown)

    @classmethod
    def of(
        cls,
        messages: list[Message],
        *,
        continued: bool = False,
        unknown: dict[int, dict[str, Raw]] | None = None,
    ) -> Self:
        """`unknown` has the fields that go to the engine as they came, by a message's index."""
        prefix = _take_prefix(messages) if continued else ""
        for part in _newest(messages):
            if isinstance(part, Note):
                raise invalid(part.param, part.problem)
        replaced = _NOTHING.union(*map(_mend, messages))
        encoded = [
            msgspec.to_builtins(message) | unknown[index]
            if unknown and index in unknown
            else message
            for index, message in enumerate(messages)
        ]
        return cls._measure(messages, Raw(msgspec.json.encode(encoded)), prefix, replaced)

    @classmethod
    def _measure(
        cls, messages: Sequence[Message], json: Raw, prefix: str, replaced: frozenset[str]
    ) -> Self:
        characters, roles = len(prefix), ""
        media: list[str] = []
        for message in messages:
            if isinstance(message.content, str):
                characters += len(message.content)
            else:
                characters += len(_text(message))
                media += [MEDIA[tag] for p in message.content if (tag := _tag(p)) in MEDIA]
            for call in message.tool_calls or ():
                characters += len(call.function.arguments)
            roles += message.role[0] if message.content and not message.tool_calls else "?"
        tokens = characters // CHARACTERS_PER_TOKEN + len(messages) * _TOKENS_PER_MESSAGE
        tokens += len(media) * _TOKENS_PER_MEDIUM
        outline = Outline(_IN_TURN.fullmatch(roles) is not None, frozenset(media), replaced)
        has_media = bool(media and _newest(messages))
        has_system = messages[0].role == "system"
        return cls(json, tokens, has_media, outline, _opening(messages), prefix, has_system)

    def after_system(self, text: str) -> Self:
        """The same messages, with a system message before them."""
        first = msgspec.json.encode(Message("system", text))
        return replace(
            self,
            json=Raw(b"".join((b"[", first, b",", memoryview(self.json)[1:]))),
            tokens=self.tokens + len(text) // CHARACTERS_PER_TOKEN + _TOKENS_PER_MESSAGE,
            opening=hash((text, self.opening)),
            has_system=True,
        )

    def with_examples(self, examples: Sequence[Message]) -> Self:
        """The same messages, with these after the system's."""
        added = self._measure(examples, Raw(), "", _NOTHING)
        own, at = decode(list[Raw], self.json), int(self.has_system)
        return replace(
            self,
            json=Raw(msgspec.json.encode([*own[:at], *examples, *own[at:]])),
            tokens=self.tokens + added.tokens,
            outline=replace(self.outline, plain=False),
        )


def _read_part_by_part(source: Raw) -> tuple[Raw, list[ClientMessage]]:
    """For messages that cannot be decoded at once. One bad part does not spoil the others."""
    messages = decode(list[dict[str, Any]], source, "messages")
    bad: list[tuple[int, str, int, Note]] = []
    for index, message in enumerate(messages):
        if message.get("role") in ("tool", "function"):
            _result_as_text(message)
        for field in ("content", "images"):
            if not isinstance(listed := message.get(field), list):
                continue
            for at, part in enumerate(listed):
                if note := _note_if_malformed(part, f"messages[{index}].{field}[{at}]"):
                    bad.append((index, field, at, note))
                    listed[at] = ""
    source = Raw(msgspec.json.encode(messages))
    sent: list[ClientMessage] = decode(Messages, source, "messages")
    for index, field, at, note in bad:
        getattr(sent[index], field)[at] = MalformedPart("", note=note)
    return source, sent


def _note_if_malformed(part: object, param: str) -> Note | None:
    if isinstance(part, dict) and part.get("type") == "tool_result":
        _result_as_text(part)
    try:
        if not isinstance(part, str):
            decode(ClientPart, msgspec.json.encode(part), param)
    except GatewayError as error:
        return malformed(error)
    return None


def _result_as_text(result: dict[str, Any]) -> None:
    """A client may leave a result as the list that its tool returned, which is not one of parts."""
    if isinstance(content := result.get("content"), list):
        try:
            msgspec.convert(content, list[ClientPart | str])
        except msgspec.ValidationError:
            result["content"] = msgspec.json.encode(content).decode()


def _if_in_form(sent: ClientMessage) -> Message | None:
    if (
        isinstance(sent.content, str)
        and (sent.role == "user" or sent.role == "assistant" or sent.role == "system")
        and sent.name is not None
        and sent.tool_calls is sent.tool_call_id is sent.function_call is UNSET
        and sent.reasoning is sent.reasoning_content is UNSET
        and not (sent.refusal or sent.images or sent.reasoning_text or sent.thinking)
        and not (sent.reasoning_details or sent.thinking_blocks)
    ):
        return Message(sent.role, sent.content)
    return None


def _newest(messages: Sequence[Message]) -> list[Part]:
    """The parts of what the user has just said. Straight after a result, an agent is speaking."""
    *earlier, last = [message for message in messages if message.role != "system"] or messages
    after_result = bool(earlier) and earlier[-1].role == "tool"
    if last.role != "user" or after_result or isinstance(last.content, str):
        return []
    return last.content


def _mend(message: Message) -> set[str]:
    """Make it fit for an engine, and return the kinds of item that could not stay as they were."""
    kinds = set()
    if not isinstance(message.content, str):
        kinds = {part.kind for part in message.content if isinstance(part, Note)}
        parts = [TextPart(p.text) if isinstance(p, Note) else p for p in message.content]
        # Many templates take only a string. llama.cpp and vLLM join text parts in the same way.
        texts = [part.text for part in parts if isinstance(part, TextPart)]
        message.content = "\n".join(texts) if len(texts) == len(parts) else parts
    for call in message.tool_calls or ():
        function = call.function
        function.name = function.name or "unnamed"
        if (arguments := _as_object(function.arguments)) is None:
            arguments = msgspec.json.encode({"invalid_arguments": function.arguments}).decode()
            kinds.add("arguments")
        function.arguments = arguments
    return kinds


def _as_object(arguments: str) -> str | None:
    """Engines and templates take only a JSON object. Some clients encode it twice."""
    try:
        value: Any = offload.decode(arguments if arguments.strip() else "null")
    except (msgspec.DecodeError, RecursionError):
        return None
    if isinstance(value, str):
        return _as_object(value)
    if isinstance(value, dict):
        return None if is_too_deep(value) else arguments
    return "{}" if value is None else None


def _tag(part: Part) -> str:
    return str(part.__struct_config__.tag)


def _opening(messages: Sequence[Message]) -> int:
    texts = []
    for message in messages:
        texts.append(_text(message))
        if message.role == "user":
            return hash(tuple(texts))
    return hash(tuple(texts[:1]))


def _text(message: Message) -> str:
    if isinstance(message.content, str):
        return message.content
    return "\n".join(part.text for part in message.content if isinstance(part, TextPart))


def _take_prefix(messages: list[Message]) -> str:
    last = messages[-1]
    if len(messages) == 1 or last.role != "assistant" or last.tool_calls:
        raise invalid(
            "messages", "Only an assistant's text that follows another message can be continued."
        )
    return _text(messages.pop())
