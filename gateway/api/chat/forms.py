"""The many forms in which clients write a chat's messages, and the one that they all become.

A history is often written by another provider's client, or has been stored by a framework.
"""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from gateway.api.chat import parts
from gateway.api.chat.parts import FunctionCall, Link, Message, Part, Sound, TextPart, ToolCall
from gateway.api.validation import invalid

Omittable: TypeAlias = str | UnsetType | None
Id: TypeAlias = str | int | UnsetType | None
Arguments: TypeAlias = str | dict[str, Any] | list[Any] | None
Url = Annotated[
    Link | str | None, Meta(description="A data: URL; http(s) with `server.fetch_images`.")
]

_NO_ID = (UNSET, None, "")
_MOST_PARALLEL_CALLS = 32  # Bounds the search for a result's call. Models make a handful.
_TEXTS = ("text", "input_text", "output_text")
_THOUGHTS = ("thinking", "reasoning", "redacted_thinking")
_MEDIA = {"image_url": parts.image, "video_url": parts.video, "audio_url": parts.audio}


class Thought(Struct):
    """A piece of reasoning, as OpenRouter, LiteLLM or Mistral gives it. It may be encrypted."""

    text: str | None = None
    thinking: str | None = None
    summary: Any = None


class AttachedFile(Struct):
    file_data: str | None = None


class ImageSource(Struct):
    url: str = ""
    media_type: str = "image/png"
    data: str = ""


class ClientPart(Struct):
    """Text, media, a file or reasoning; or a call or its result, as Anthropic writes them."""

    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: Url = None
    video_url: Url = None
    audio_url: Url = None
    input_audio: Sound | None = None
    file: AttachedFile | None = None
    source: ImageSource | None = None
    thinking: str | list[Thought] | None = None
    reasoning: str | None = None
    id: str | None = None
    name: str | None = None
    input: Arguments = None
    tool_use_id: str | None = None
    content: "str | list[ClientPart] | dict[str, Any] | None" = None


class MalformedPart(ClientPart, kw_only=True):
    """Stands where a part could not be decoded."""

    note: parts.Note


class ClientFunction(Struct):
    name: str | None = None
    arguments: Arguments = None


class CustomCall(Struct):
    name: str
    input: str = ""


class ClientCall(Struct):
    id: str | int | None = None
    function: ClientFunction | None = None
    custom: CustomCall | None = None


class ClientMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ClientPart | str] | dict[str, Any] | float | int | bool | None = None
    name: Omittable = UNSET
    tool_calls: list[ClientCall] | UnsetType | None = UNSET
    tool_call_id: Id = UNSET
    function_call: ClientFunction | UnsetType | None = UNSET
    refusal: str | None = None
    images: list[str | ClientPart] | None = None
    reasoning_content: Omittable = UNSET
    reasoning: str | Thought | UnsetType | None = UNSET
    reasoning_text: str | None = None
    thinking: str | Thought | None = None
    reasoning_details: list[Thought] | None = None
    thinking_blocks: list[Thought] | None = None


# The last two hold signatures, which the provider that wrote them wants back.
TRANSLATED_FIELDS = frozenset(ClientMessage.__struct_fields__[:-2])


class MessageReader:
    """Reads a chat's messages in order, since a result may name its call only by its place."""

    def __init__(self, may_fetch: bool) -> None:
        self._may_fetch = may_fetch
        self._unanswered: OrderedDict[str, str] = OrderedDict()
        """The names of the last assistant message's open calls, by their ids."""
        self._ids_made = 0

    def read(self, sent: ClientMessage, param: str) -> Iterator[Message]:
        """One message, after any results that were among its parts."""
        if sent.role in ("tool", "function"):
            content = self._content(sent.content, f"{param}.content")
            yield self._result(sent.tool_call_id, sent.name, content)
            return
        if not isinstance(sent.content, str | list) and (sent.role != "assistant" or sent.content):
            problem = "This field is required" if sent.content is None else "Expected text or parts"
            raise invalid(f"{param}.content", f"{problem}.")
        blocks = _blocks(sent.content or "")
        results = [(at, block) for at, block in enumerate(blocks) if block.type == "tool_result"]
        for at, block in results:
            content = self._content(block.content, f"{param}.content[{at}].content")
            yield self._result(block.tool_use_id, None, content)
        role = "system" if sent.role == "developer" else sent.role
        message = Message(role, self._said(sent, blocks, param), sent.name or UNSET)
        if role == "assistant":
            message.tool_calls = self._calls(sent, blocks, param) or UNSET
            message.reasoning = message.reasoning_content = _reasoning(sent, blocks) or UNSET
            self._unanswered = OrderedDict(
                (c.id, c.function.name) for c in message.tool_calls or ()
            )
        if message.content or not results:
            yield message

    def _said(self, sent: ClientMessage, blocks: list[ClientPart], param: str) -> list[Part]:
        said = [
            self._part(block, f"{param}.content[{at}]")
            for at, block in enumerate(blocks)
            if block.type not in (*_THOUGHTS, "tool_use", "tool_result")
        ]
        if sent.refusal:
            said.append(TextPart(sent.refusal))
        return said + self.images(sent.images or (), f"{param}.images")

    def images(self, sent: Sequence[str | ClientPart], param: str) -> list[Part]:
        images = []
        for at, image in enumerate(sent):
            if isinstance(image, str):  # Ollama's form is bare base64.
                url = image if ":" in image[:8] else f"data:image/png;base64,{image}"
                image = ClientPart("image_url", image_url=url)
            images.append(self._part(image, f"{param}[{at}]"))
        return images

    def _content(self, content: Any, param: str) -> list[Part]:
        """A tool's result, which a client may have left as the value that the tool returned."""
        if not isinstance(content, str | list):
            content = "" if content is None else _json(content)
        return [self._part(block, f"{param}[{at}]") for at, block in enumerate(_blocks(content))]

    def _part(self, block: ClientPart, param: str) -> Part:
        """A part is rebuilt from its known fields, so that no unchecked URL hides in another."""
        if isinstance(block, MalformedPart):
            return block.note
        if block.type in (*_TEXTS, "refusal"):
            if (text := block.refusal if block.type == "refusal" else block.text) is None:
                return parts.unreadable("item", f"{param}.text", "This field is required.")
            return TextPart(text)
        field = "image_url" if block.type == "input_image" else block.type
        if field in _MEDIA:
            link = getattr(block, field) or ""
            link = Link(link) if isinstance(link, str) else link
            return _MEDIA[field](link.url, f"{param}.{field}.url", self._may_fetch, link.detail)
        if block.type == "image" and (source := block.source):
            url = f"data:{source.media_type};base64,{source.data}" if source.data else source.url
            return parts.image(url, f"{param}.source.url", self._may_fetch)
        if block.type == "input_audio" and block.input_audio:
            return parts.sound(block.input_audio, f"{param}.input_audio.data")
        if block.type == "file":
            return parts.file((block.file and block.file.file_data) or "", f"{param}.file")
        return parts.unreadable("item", f"{param}.type", "Parts of this type are not supported.")

    def _calls(self, sent: ClientMessage, blocks: list[ClientPart], param: str) -> list[ToolCall]:
        """LangChain keeps Anthropic's blocks beside `tool_calls`, so only one form is read."""
        given = sent.tool_calls or [
            ClientCall(block.id, ClientFunction(block.name, block.input))
            for block in blocks
            if block.type == "tool_use"
        ]
        if not given and sent.function_call:
            given = [ClientCall(function=sent.function_call)]
        calls = []
        for at, call in enumerate(given):
            if call.custom:
                call.function = ClientFunction(call.custom.name, {"input": call.custom.input})
            if call.function is None:
                raise invalid(f"{param}.tool_calls[{at}].function", "This field is required.")
            arguments = call.function.arguments or ""
            text = arguments if isinstance(arguments, str) else _json(arguments)
            calls.append(ToolCall(self._id(call.id), FunctionCall(call.function.name or "", text)))
        return calls

    def _result(self, id: Id, name: Omittable, content: list[Part]) -> Message:
        """Without an id, it answers the first open call, of its own function if it names one."""
        if id in _NO_ID:
            calls = list(islice(self._unanswered.items(), _MOST_PARALLEL_CALLS))
            id = min(calls, key=lambda call: call[1] != name, default=[None])[0]
        self._unanswered.pop(call_id := self._id(id), None)
        return Message("tool", content, name or UNSET, tool_call_id=call_id)

    def _id(self, given: Id) -> str:
        """One that is made here is the same on every turn, so the cached prompt stays valid."""
        if given not in _NO_ID:
            return str(given)
        self._ids_made += 1
        return f"call{self._ids_made:05}"


def _blocks(content: Any) -> list[ClientPart]:
    listed = content if isinstance(content, list) else [content] if content else []
    return [ClientPart("text", each) if isinstance(each, str) else each for each in listed]


def _reasoning(sent: ClientMessage, blocks: list[ClientPart]) -> str:
    """A client may send it in several forms at once, so the first that has any is taken."""
    in_parts = [b.thinking or b.reasoning or b.text for b in blocks if b.type in _THOUGHTS]
    forms = (
        *(sent.reasoning_content, sent.reasoning, sent.reasoning_text, sent.thinking),
        *(sent.reasoning_details, sent.thinking_blocks, in_parts),
    )
    return next(filter(None, map(_thought, forms)), "")


def _thought(form: object) -> str:
    match form:
        case str():
            return form
        case list():
            return "\n".join(filter(None, map(_thought, form)))
        case Thought():
            return _thought(form.text or form.thinking or form.summary)
    return ""


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
