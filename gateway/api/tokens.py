"""`/tokenize` and `/detokenize`. llama-server and vLLM each have a form, and both are taken."""

from collections.abc import Awaitable
from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct

from engines.messages import Generation, Tokenization, Tokens
from engines.offload import if_large
from engines.spec import Task
from gateway.api.chat.prompt import ChatPrompt, Messages
from gateway.api.chat.request import Tool, translate_chat
from gateway.api.endpoint import ModelRequest, RawRequest, estimate_tokens
from gateway.api.headers import of_route
from gateway.api.reply import Responder
from gateway.api.validation import Token, invalid, parse
from gateway.runtime.request import Job
from gateway.runtime.runtime import Runtime

_CHAT_FIELDS = ("tools", "chat_template_kwargs")


class TokenizeRequest(ModelRequest, kw_only=True):
    """Give one of `content` (llama.cpp's form), and `prompt` or `messages` (vLLM's)."""

    any_task: ClassVar[bool] = True

    content: str | None = None
    add_special: bool | None = None
    parse_special: bool = True
    with_pieces: bool = False

    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    messages: Messages | None = None
    tools: list[Tool] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    chat_template: Annotated[str, Meta(description="Not supported.")] | None = None


class Piece(Struct):
    id: int
    piece: Annotated[str | list[int], Meta(description="Its bytes, if not whole characters.")]


class TokenList(Struct):
    tokens: list[int | Piece]
    count: int
    max_model_len: int | None
    token_strs: list[str] | None


class DetokenizeRequest(ModelRequest, kw_only=True):
    any_task: ClassVar[bool] = True

    tokens: list[Token]


class TokenText(Struct):
    """The same text, under llama.cpp's name and under vLLM's."""

    content: str
    prompt: str


def tokenize(runtime: Runtime, raw: RawRequest, responder: Responder) -> Awaitable[None]:
    """Turn a text, or a chat with its template applied, into the model's tokens."""
    request = parse(TokenizeRequest, {n: v for n, v in raw.fields.items() if n != "messages"})
    given = [name for name in ("content", "prompt", "messages") if name in raw.fields]
    if len(given) != 1:
        raise invalid(given[-1] if given else "prompt", "Give one of content, prompt and messages.")
    asked = request.add_special if request.add_special is not None else request.add_special_tokens
    if given == ["messages"]:
        job, generation = _chat(raw, request, add_special=bool(asked))
    else:
        text = request.content or request.prompt or ""
        job, generation = raw.job(estimate_tokens(text)), Generation("completion", {"prompt": text})
    add_special = given == ["prompt"] if asked is None else asked
    wanted = Tokenization(generation, add_special, request.with_pieces or request.return_token_strs)

    def listed(found: Tokens) -> TokenList:
        pieces = {id: Piece(id, _as_text_or_bytes(piece)) for id, piece in found.pieces.items()}
        tokens = [pieces[id] if request.with_pieces else id for id in found.ids]
        texts = None
        if request.return_token_strs:
            spelt = {id: piece.decode(errors="replace") for id, piece in found.pieces.items()}
            texts = [spelt[id] for id in found.ids]
        return TokenList(tokens, len(tokens), found.context, texts)

    async def reply() -> None:
        route, found = await runtime.tokenize(job, wanted, literal=not request.parse_special)
        await responder.json(await if_large(listed, found), of_route(route))

    return reply()


def detokenize(runtime: Runtime, raw: RawRequest, responder: Responder) -> Awaitable[None]:
    """Turn the model's tokens into text."""
    tokens, size = parse(DetokenizeRequest, raw.fields).tokens, raw.model.vocabulary
    if size and max(tokens, default=0) >= size:
        raise invalid("tokens", f"The token ids of `{raw.model.shown_name}` end at {size - 1}.")

    job = raw.job(1)

    async def reply() -> None:
        route, text = await runtime.detokenize(job, tokens)
        await responder.json(TokenText(text, text), of_route(route))

    return reply()


def _chat(
    raw: RawRequest, request: TokenizeRequest, *, add_special: bool
) -> tuple[Job, Generation]:
    """The tokens are those that the model would read if it were sent this chat."""
    if raw.model.task is not Task.CHAT:
        raise invalid("messages", f"The task of `{raw.name}` is {raw.model.task}. Give a `prompt`.")
    if add_special:
        raise invalid("add_special_tokens", "A chat has those that its template writes.")
    if request.chat_template:
        raise invalid("chat_template", "Not supported. Set the variant's `chat_template`.")
    continued = request.continue_final_message
    if not (request.add_generation_prompt or continued):
        raise invalid("add_generation_prompt", "It can be false only to continue a final message.")
    prompt = ChatPrompt.read(raw.fields["messages"], may_fetch=raw.may_fetch, continued=continued)
    if prompt.outline.media:
        raise invalid("messages", "Images and sound have no token ids. Send the text alone.")
    fields = {name: raw.fields[name] for name in _CHAT_FIELDS if name in raw.fields}
    return translate_chat(raw, prompt, fields)[1].answers[0]


def _as_text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
