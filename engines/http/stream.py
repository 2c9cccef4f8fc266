"""Reads a streamed answer: bytes to server-sent events, and those to `Delta`s and a `Finish`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Struct

from engines.errors import Fault, Outage
from engines.http.failures import failure
from engines.messages import (
    LEAST_LOGPROB,
    Delta,
    Finish,
    FinishReason,
    Logprob,
    ToolCallDelta,
    Usage,
    new_call_id,
)

MAX_EVENT_BYTES = 16 * 2**20  # Far above any chunk; bounds memory if a server misbehaves.
_LF, _CR = b"\n\r"  # As integers, which `in` finds several times faster than bytes.
_BOM = b"\xef\xbb\xbf"
_BROKEN_OFF = {"abort", "aborted", "error", "cancelled"}
_REASONS: dict[str, FinishReason] = {
    "length": "length",
    "max_tokens": "length",
    "max_new_tokens": "length",
    "repetition": "length",
    "content_filter": "content_filter",
}


class EventFramer:
    """Works on bytes, so it does not matter where the network split the stream."""

    def __init__(self) -> None:
        self._unfinished = bytearray()
        self._after_cr = False

    def feed(self, data: bytes) -> list[bytes]:
        """The data of each event that these bytes complete."""
        if self._after_cr or _CR in data:
            data = self._with_plain_newlines(data)
        if unfinished := self._unfinished:
            # Looking only at what is new keeps the cost linear, however small the pieces.
            complete = b"\n\n" in unfinished[-1:] + data
            unfinished += data
            if not complete:
                if len(unfinished) > MAX_EVENT_BYTES:
                    raise Outage(f"The engine sent an event of over {MAX_EVENT_BYTES:,} bytes.")
                return []
            data = bytes(unfinished)
            unfinished.clear()
        elif data[:7] == b"data: {" and data[-2:] == b"\n\n" and _LF not in (event := data[6:-2]):
            return [event]  # Exactly one event, as for nearly every token.
        *events, rest = data.split(b"\n\n")
        unfinished += rest
        payloads = []
        for event in events:
            plain = event[:6] == b"data: " and _LF not in event
            if payload := event[6:] if plain else _data_of(event):
                payloads.append(payload)
        return payloads

    def _with_plain_newlines(self, data: bytes) -> bytes:
        if not data:
            return data
        after_cr, self._after_cr = self._after_cr, data.endswith(b"\r")
        if after_cr:
            data = data.removeprefix(b"\n")
        return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _data_of(event: bytes) -> bytes:
    lines = []
    for line in event.removeprefix(_BOM).split(b"\n"):
        field, _, value = line.partition(b":")
        if field == b"data":
            lines.append(value.removeprefix(b" "))
        elif field == b"error":  # How llama-server reported a failure until late 2025.
            return b'{"error":%b}' % value
    return b"\n".join(lines)


# Nearly every field is optional, because servers differ in what they leave out.
class _Function(Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _ToolCall(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Message(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _TokenLogprob(Struct):
    token: str = ""
    logprob: float | None = None
    bytes: list[int] | None = None
    top_logprobs: "list[_TokenLogprob] | None" = None


class _Logprobs(Struct):
    """`content` in a chat; the three parallel lists in a completion."""

    content: list[_TokenLogprob] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class _Choice(Struct, gc=False):
    delta: _Message | None = None
    message: _Message | None = None
    text: str | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class _CompletionDetails(Struct):
    reasoning_tokens: int | None = None


class TokenCounts(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None
    completion_tokens_details: _CompletionDetails | None = None

    def as_usage(self) -> Usage:
        written = self.completion_tokens or 0
        prompt, completion = self.prompt_tokens_details, self.completion_tokens_details
        return Usage(
            self.prompt_tokens or max(0, (self.total_tokens or 0) - written),
            written,
            (prompt.cached_tokens or 0) if prompt else 0,
            (completion.reasoning_tokens or 0) if completion else 0,
        )


class _PromptProgress(Struct):
    """What llama-server sends while it reads a prompt, if asked."""

    total: int = 0
    cache: int = 0


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: TokenCounts | None = None
    prompt_progress: _PromptProgress | None = None
    error: Any = None
    message: Any = None
    """With `code`, the flat form that errors have in vLLM before 0.10."""
    code: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode


class StreamParser:
    """Takes the chunks of one answer, in order."""

    cut_short = False
    """True once the answer is complete although the server is still writing."""

    def __init__(self, alternatives: int | None = None) -> None:
        """`alternatives` is how many each token's logprob has; `None` for no logprobs."""
        self._alternatives = alternatives
        self._calls: _ToolCalls | None = None
        self.reason: str | None = None
        self.stop: str | None = None
        self.usage: Usage | None = None
        self._usage_so_far: Usage | None = None

    def take(self, data: bytes) -> Delta | None:
        """Read one chunk, and return what it adds. Raises the error that it reports."""
        try:
            chunk = _decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise Fault(f"The engine sent a chunk that cannot be read: {error}") from None
        if chunk.error:
            raise failure(chunk.error)
        if chunk.usage is not None:
            self.usage = self._usage_so_far = chunk.usage.as_usage()
        elif progress := chunk.prompt_progress:
            self._usage_so_far = Usage(progress.total, cached_tokens=progress.cache)
        if not chunk.choices:
            if chunk.message and chunk.code:
                raise failure({"message": chunk.message, "code": chunk.code})
            return None
        choice = chunk.choices[0]
        if choice.finish_reason:
            if choice.finish_reason in _BROKEN_OFF:
                raise Outage(f"The engine broke off its answer ({choice.finish_reason}).")
            self.reason = choice.finish_reason
            if isinstance(choice.stop_reason, str):
                self.stop = choice.stop_reason
        logprobs = tuple(self._logprobs(choice.logprobs)) if choice.logprobs else ()
        message = choice.delta or choice.message
        if message is None:
            if not (choice.text or logprobs):
                return None
            return Delta(choice.text or "", "", (), logprobs, self._usage_so_far)
        text = message.content or choice.text or ""
        reasoning = message.reasoning or message.reasoning_content or ""
        if message.tool_calls:
            if self._calls is None:
                self._calls = _ToolCalls()
            if calls := self._calls.take(message.tool_calls):
                return Delta(text, reasoning, calls, logprobs, self._usage_so_far)
        if text or reasoning or logprobs:
            return Delta(text, reasoning, (), logprobs, self._usage_so_far)
        return None

    def ending(self) -> tuple[Delta | Finish, ...]:
        """The last events, once the stream is over."""
        if self.reason is None:
            raise Outage("The engine's stream ended before its answer did.")
        reason = _REASONS.get(self.reason, "stop")
        if reason != "stop" or not self._calls:
            return (Finish(reason, self.usage, self.stop),)
        finish = Finish("tool_calls", self.usage)
        return (Delta(tool_calls=rest), finish) if (rest := self._calls.close()) else (finish,)

    def _logprobs(self, given: _Logprobs) -> Iterator[Logprob]:
        if self._alternatives is None:
            return
        for token in given.content or _from_parallel_lists(given):
            others = sorted(map(_logprob, token.top_logprobs or ()), key=lambda t: -t.logprob)
            yield msgspec.structs.replace(
                _logprob(token), top_logprobs=others[: self._alternatives]
            )


def _logprob(token: _TokenLogprob) -> Logprob:
    logprob = LEAST_LOGPROB if token.logprob is None else max(token.logprob, LEAST_LOGPROB)
    return Logprob(token.token, logprob, token.bytes or list(token.token.encode()))


def _from_parallel_lists(given: _Logprobs) -> Iterator[_TokenLogprob]:
    tops = iter(given.top_logprobs or ())
    for token, logprob in zip(given.tokens or (), given.token_logprobs or (), strict=False):
        others = [_TokenLogprob(*pair) for pair in (next(tops, None) or {}).items()]
        yield _TokenLogprob(token, logprob, None, others)


@dataclass
class _Call:
    their_index: int | None
    their_id: str | None
    index: int | None = None
    """Given once its name is known, since a first piece must carry the name."""
    held: str = ""
    has_arguments: bool = False


class _ToolCalls:
    """Gives calls stable indexes and ids, since servers omit, repeat or reuse theirs."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._ids: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._ids)

    def take(self, pieces: list[_ToolCall]) -> tuple[ToolCallDelta, ...]:
        return tuple(delta for piece in pieces if (delta := self._take(piece)))

    def close(self) -> tuple[ToolCallDelta, ...]:
        """Clients parse arguments as JSON, so a call that had none gets an empty object."""
        return tuple(
            ToolCallDelta(call.index, arguments="{}")
            for call in self._calls
            if call.index is not None and not call.has_arguments
        )

    def _take(self, piece: _ToolCall) -> ToolCallDelta | None:
        function = piece.function or _Function()
        arguments = function.arguments or ""
        if not isinstance(arguments, str):
            arguments = msgspec.json.encode(arguments).decode()
        call = self._continued_by(piece, function)
        if call is None:
            self._calls.append(call := _Call(piece.index, piece.id))
        call.has_arguments |= bool(arguments)
        if call.index is not None:
            return ToolCallDelta(call.index, arguments=arguments) if arguments else None
        call.held += arguments
        if not function.name:
            return None
        call.index, call_id = len(self._ids), call.their_id or piece.id
        if not call_id or call_id in self._ids:
            call_id = new_call_id()
        self._ids.add(call_id)
        return ToolCallDelta(call.index, call_id, function.name, call.held)

    def _continued_by(self, piece: _ToolCall, function: _Function) -> _Call | None:
        for call in reversed(self._calls):
            if piece.index is not None and piece.index != call.their_index:
                continue
            if piece.id and piece.id == call.their_id:
                return call
            if piece.id and piece.index is None:
                continue
            # A name starts another call, unless a server just repeats it beside the same index.
            renamed = function.name and call.index is not None
            return None if renamed and (piece.id or piece.index is None) else call
        return None
