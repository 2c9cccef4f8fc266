"""Cuts an input that is too long, for a client that has asked for that.

The text is cut, not its tokens, and the engine counts what is left. So the result is the same on
every engine, and keeps the template and the special tokens that a model expects around it.
"""

import itertools
import math
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from engines.errors import ContextOverflow, Refused
from engines.messages import Delta, Embeddings, Finish, Generation, Ranking
from engines.offload import decode, if_large

T = TypeVar("T")
AnyInput = TypeVar("AnyInput", str, list[int])
Side: TypeAlias = Literal["left", "right"]
Messages: TypeAlias = list[dict[str, Any]]
Events: TypeAlias = AsyncGenerator[Delta | Finish, None]

_CHARACTERS_PER_TOKEN = 6  # More than prose has, so an estimate errs towards cutting too little.
_TOKENS_PER_MEDIUM = 256
_SPECIAL_TOKENS = 4  # More than any tokenizer puts around a text.
_ANSWER_SHARE = 4  # At most a quarter of the context is kept free for the answer.
_BACK_OFF = 0.8
_MAX_ATTEMPTS = 12  # Enough to back off to two tokens for each character.
_UNKNOWN_CONTEXT = 2**31
_ONE_TOKEN = "a"


class Truncation(Struct, frozen=True, kw_only=True):
    """What a client has asked for. Whatever its limits, an input is also cut to fit the context."""

    prompt_tokens: int | None = None
    document_tokens: int | None = None
    query_tokens: int | None = None
    side: Side | None = None
    """The end of a text that is lost. Default: a prompt's left, and any other input's right."""


class CountingInstance(Protocol):
    """The part of an `Instance` that takes requests."""

    def generate(self, request: Generation) -> Events: ...
    async def embed(self, inputs: Sequence[str | list[int]]) -> Embeddings: ...
    async def rerank(self, query: str, documents: Sequence[str]) -> Ranking: ...
    async def count_tokens(self, request: Generation) -> int | None: ...


class Truncator:
    """Stands before an instance for one request, and cuts that request's inputs to size."""

    def __init__(
        self,
        instance: CountingInstance,
        truncation: Truncation,
        context: int | None,
        *,
        may_grow: bool = False,
    ) -> None:
        """With `may_grow`, the instance has less than `context`, and an overflow gets it more."""
        self._may_grow = may_grow
        self._instance, self._asked = instance, truncation
        self._context = context or _UNKNOWN_CONTEXT
        self._overflowed = self._estimated = False

    async def generate(self, request: Generation) -> Events:
        async def begin(limit: int) -> tuple[Events, Delta | Finish]:
            cut = self._cut_chat if request.kind == "chat" else self._cut_completion
            events = self._instance.generate(await cut(request, limit))
            return events, await anext(events)

        events, first = await self._until_it_fits(begin, request.body.get("max_tokens", math.inf))
        async with aclosing(events):
            yield first
            async for event in events:
                yield event

    async def embed(self, inputs: Sequence[str | list[int]]) -> Embeddings:
        async def send(limit: int) -> Embeddings:
            return await self._instance.embed([await self._cut(each, limit) for each in inputs])

        return await self._until_it_fits(send)

    async def rerank(self, query: str, documents: Sequence[str]) -> Ranking:
        # A count includes the tokens around a lone text, and a pair has others in their place.
        pair = await self._instance.rerank(_ONE_TOKEN, [_ONE_TOKEN])
        around_pair = max(0, pair.usage.prompt_tokens - 2)
        around_text = (await self._instance.count_tokens(_completion(_ONE_TOKEN)) or 1) - 1

        async def length(text: str) -> int:
            return await self._count(_completion(text)) - around_text

        async def cut(text: str, *limits: int | None) -> str:
            limit = min(each for each in limits if each is not None)
            return await self._cut_text(text, limit + around_text, self._asked.side or "right")

        async def send(limit: int) -> Ranking:
            """A long query may take half of the room, and more if no document needs it."""
            if (room := limit - around_pair) < 2:
                raise _no_room(limit, "the model's special tokens")
            asked = await cut(query, room - 1, self._asked.query_tokens)
            tokens = await length(asked)
            most = room - min(tokens, room // 2)
            kept = [await cut(each, most, self._asked.document_tokens) for each in documents]
            if tokens > room // 2:
                asked = await cut(asked, room - max([await length(each) for each in kept]))
            return await self._instance.rerank(asked, kept)

        return await self._until_it_fits(send)

    async def _until_it_fits(self, send: Callable[[int], Awaitable[T]], answer: float = 0) -> T:
        """The engine has the last word, since some cannot count, or cannot count images."""
        limit = self._limit(answer)
        for _ in range(_MAX_ATTEMPTS - 1):
            try:
                return await send(limit)
            except ContextOverflow as overflow:
                self._context = min(self._context, overflow.context or self._context)
                if self._may_grow or self._context == _UNKNOWN_CONTEXT:
                    raise
                if self._limit(answer) < limit:
                    limit = self._limit(answer)
                elif overflow.prompt_tokens and not (self._estimated or self._overflowed):
                    limit -= max(1, overflow.prompt_tokens - self._context)
                else:
                    limit = int(limit * _BACK_OFF)
                self._overflowed = True
        return await send(limit)

    def _limit(self, answer_tokens: float) -> int:
        asked = self._asked.prompt_tokens
        if asked and asked < self._context:
            return asked
        return self._context - int(min(answer_tokens, self._context // _ANSWER_SHARE))

    async def _cut_completion(self, request: Generation, limit: int) -> Generation:
        prompt = await self._cut(await if_large(_decoded, request.body["prompt"]), limit, "left")
        return _with(request, prompt=prompt)

    async def _cut_chat(self, request: Generation, limit: int) -> Generation:
        """Old turns go first, whole. Only if the last is too long by itself are its texts cut."""
        messages: Messages = await if_large(_decoded, request.body["messages"])
        starts = await if_large(_starting_points, messages, limit)

        def since(steps: int) -> Generation:
            return _with(request, messages=_from(messages, starts[-1 - steps]))

        steps = await _most(
            len(starts) - 1, _CHARACTERS_PER_TOKEN, limit, lambda n: self._count(since(n))
        )
        if steps >= 0:
            return since(steps)
        last, stated = since(0), limit == self._asked.prompt_tokens
        if not (stated or self._overflowed) and await self._count(last) < self._context:
            return last  # A shorter answer is the lesser loss.
        kept, side = last.body["messages"], self._asked.side or "left"

        def within(size: int) -> Generation:
            return _with(request, messages=[_shortened(each, size, side) for each in kept])

        longest = max((len(text) for each in kept for text in _texts(each)), default=0)
        guess = limit * _CHARACTERS_PER_TOKEN
        size = await _most(longest, guess, limit, lambda n: self._count(within(n)))
        if size < 1:
            raise _no_room(limit, "the template, the tools and the last turn's images and calls")
        return within(size)

    async def _cut(
        self, prompt: str | list[int], limit: int, usual: Side = "right"
    ) -> str | list[int]:
        side = self._asked.side or usual
        if isinstance(prompt, str):
            return await self._cut_text(prompt, limit, side)
        return _end(prompt, limit, side)

    async def _cut_text(self, text: str, limit: int, side: Side) -> str:
        if not text or len(text[:limit].encode()) + _SPECIAL_TOKENS <= limit:
            return text  # A token is at least a byte.
        guess = max(1, limit) * _CHARACTERS_PER_TOKEN
        size = await _most(
            len(text),
            guess,
            limit,
            lambda n: self._count(_completion(_end(text, n, side))),
            least=1,
        )
        if size < 1:
            raise _no_room(limit, "the model's special tokens")
        return _end(text, size, side)

    async def _count(self, request: Generation) -> int:
        """An estimate is no ground for cutting, until the engine has refused the whole."""
        if (tokens := await self._instance.count_tokens(request)) is not None:
            return tokens
        stated = self._asked.prompt_tokens, self._asked.document_tokens, self._asked.query_tokens
        if any(limit and limit < self._context for limit in stated):
            raise Refused(
                "This engine cannot count the tokens of this input, so it cannot be cut to a given "
                "number. Send `truncate: true` instead, which cuts it to fit the context."
            )
        self._estimated = True
        return await if_large(_estimate, request) if self._overflowed else 0


async def _most(
    whole: int, guess: int, limit: int, count: Callable[[int], Awaitable[int]], least: int = 0
) -> int:
    """The largest size up to `whole` that counts at most `limit` tokens, or else `least - 1`.

    It works up from the guess, so a huge input is never tokenised whole. Tokens are about in
    proportion to size, so interpolation takes a few counts; every third step bisects, as a bound.
    """
    low, low_tokens, high, high_tokens = least - 1, 0, whole + 1, 0
    size, steps = min(guess, whole), itertools.count(1)
    while True:
        if (tokens := await count(size)) <= limit:
            low, low_tokens = size, tokens
        else:
            high, high_tokens = size, tokens
        if high - low <= 1 or (low_tokens >= limit and high <= whole):
            return low
        if high > whole:
            size *= 2
        elif next(steps) % 3:
            size = low + round((high - low) * (limit - low_tokens) / (high_tokens - low_tokens))
        else:
            size = (low + high) // 2
        size = min(max(size, low + 1), high - 1)


def _starting_points(messages: Messages, step_characters: int) -> list[int]:
    """Where a shortened history may begin, in order. A result is never parted from its call.

    The points are a step apart, and stay put as a conversation grows. So several turns in a row
    begin at the same one, and find their prompt in the engine's cache.
    """
    starts, characters, last = [0], 0, 0
    for index, message in enumerate(messages):
        if message["role"] in ("user", "assistant"):
            last = index
            if characters >= step_characters:
                starts.append(index)
                characters = 0
        characters += len(msgspec.json.encode(message))
    return starts if starts[-1] == last else [*starts, last]


def _from(messages: Messages, start: int) -> Messages:
    """The leading system messages stay, and so does the user's message that began the turn."""
    head = list(itertools.takewhile(lambda each: each["role"] == "system", messages[:start]))
    if messages[start]["role"] != "user":
        head += [each for each in messages[:start] if each["role"] == "user"][-1:]
    return head + messages[start:]


def _texts(message: dict[str, Any]) -> list[str]:
    content = message.get("content") or ""
    return [content] if isinstance(content, str) else [part.get("text", "") for part in content]


def _shortened(message: dict[str, Any], size: int, side: Side) -> dict[str, Any]:
    content = message.get("content") or ""
    if isinstance(content, str):
        return message | {"content": _end(content, size, side)}
    parts = [p | {"text": _end(p["text"], size, side)} if "text" in p else p for p in content]
    return message | {"content": parts}


def _estimate(request: Generation) -> int:
    if request.kind == "completion":
        return len(request.body["prompt"]) // _CHARACTERS_PER_TOKEN
    characters = media = 0
    for message in request.body["messages"]:
        texts = _texts(message)
        characters += sum(map(len, texts)) + len(str(message.get("tool_calls", "")))
        media += texts.count("") if isinstance(message.get("content"), list) else 0
    return characters // _CHARACTERS_PER_TOKEN + media * _TOKENS_PER_MEDIUM


def _end(whole: AnyInput, size: int, lost: Side) -> AnyInput:
    return whole[:size] if lost == "right" else whole[max(0, len(whole) - size) :]


def _completion(text: str) -> Generation:
    return Generation("completion", {"prompt": text})


def _with(request: Generation, **fields: object) -> Generation:
    return replace(request, body=request.body | fields)


def _decoded(value: object) -> Any:
    return decode(msgspec.json.encode(value))


def _no_room(limit: int, fixed: str) -> Refused:
    return Refused(f"The input cannot be cut to {limit} tokens: {fixed} leave no room for text.")
