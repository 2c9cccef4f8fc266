"""The routes that editors' autocomplete uses: llama-server's own two, and Mistral's."""

from collections.abc import Awaitable, Sequence
from time import monotonic
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct, field

from engines.messages import Delta, Finish, Infill, Usage
from engines.spec import Feature
from gateway.api.chat.reply import ChatReply
from gateway.api.completions import answers_to, translate_completion
from gateway.api.constraints import ConstrainedSampling
from gateway.api.endpoint import RawRequest
from gateway.api.errors import in_openai_shape
from gateway.api.headers import new_id
from gateway.api.reply import Reply, Responder, Translation, data, send_reply
from gateway.api.sampling import read_sampling
from gateway.api.validation import Token, decode, invalid
from gateway.errors import GatewayError
from gateway.runtime.runtime import Runtime

MAX_FILES = 1024  # llama.vim and llama.vscode send 16 by default.


class OtherFile(Struct):
    text: str
    filename: str = "tmp"


class NativeSettings(ConstrainedSampling, kw_only=True):
    response_fields: Annotated[
        list[str], Meta(max_length=64, description="Reply with only these, such as `timings/x`.")
    ] = field(default_factory=list)


class NativeRequest(NativeSettings, kw_only=True):
    """`n_predict` and `n_cmpl` are `max_tokens` and `n`. Other fields go to the engine."""

    prompt: str | list[Token]


class InfillRequest(NativeSettings, kw_only=True):
    """`n_predict` and `n_cmpl` are `max_tokens` and `n`. Other fields go to the engine."""

    feature: ClassVar[Feature | None] = Feature.INFILL

    input_prefix: str
    input_suffix: str
    prompt: Annotated[str, Meta(description="It follows `input_prefix`.")] = ""
    input_extra: Annotated[list[OtherFile], Meta(max_length=MAX_FILES)] = field(
        default_factory=list
    )
    n_indent: Annotated[int, Meta(ge=0, description="End at a line indented by less.")] = 0
    t_max_predict_ms: Annotated[int, Meta(description="End at a line break after this.")] = 0


class Timings(Struct):
    cache_n: int
    prompt_n: int
    prompt_ms: float
    prompt_per_token_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_token_ms: float
    predicted_per_second: float


class NativeChunk(Struct, gc=False):
    index: int
    content: str
    stop: bool


class NativeCompletion(NativeChunk):
    """With `n_cmpl`, the reply is a list of these."""

    model: str
    tokens_predicted: int
    tokens_evaluated: int
    tokens_cached: int
    generation_settings: dict[str, float]
    truncated: bool
    stop_type: Literal["eos", "limit", "word"]
    stopping_word: str
    timings: Timings


class NativeReply(Reply):
    def __init__(self, model: str, request: NativeSettings, *, silent: bool) -> None:
        """If `silent`, the client only wants its prompt in the cache."""
        self._model, self._request, self._silent = model, request, silent

    def whole(self, answers: Sequence[tuple[Delta, Finish]]) -> Any:
        replies = [self._last(i, answer.text, finish) for i, (answer, finish) in enumerate(answers)]
        return replies if len(replies) > 1 else replies[0]

    def begin(self) -> bytes:
        return b""

    def delta(self, index: int, delta: Delta) -> bytes:
        return b"" if self._silent else data(NativeChunk(index, delta.text, False))

    def finish(self, index: int, finish: Finish) -> bytes:
        return data(self._last(index, "", finish))

    def fail(self, error: GatewayError) -> bytes:
        return data(in_openai_shape(error))

    def _last(self, index: int, text: str, finish: Finish) -> Any:
        usage, request = finish.usage or Usage(0), self._request
        reply = NativeCompletion(
            index,
            "" if self._silent else text,
            True,
            model=self._model,
            tokens_predicted=usage.completion_tokens,
            tokens_evaluated=usage.prompt_tokens,
            tokens_cached=usage.prompt_tokens + usage.completion_tokens,
            generation_settings={"temperature": request.temperature, "top_p": request.top_p},
            truncated=finish.truncated,
            stop_type="limit" if finish.reason == "length" else "word" if finish.stop else "eos",
            stopping_word=finish.stop or "",
            timings=self._timings(usage),
        )
        return _only(request.response_fields, reply) if request.response_fields else reply

    def _timings(self, usage: Usage) -> Timings:
        def rates(tokens: int, seconds: float) -> tuple[int, float, float, float]:
            ms = 1000 * seconds
            return tokens, ms, ms / max(1, tokens), tokens / seconds if seconds else 0.0

        route = self.route
        assert route is not None
        read = rates(usage.prompt_tokens - usage.cached_tokens, route.prompt_seconds)
        written = rates(usage.completion_tokens, monotonic() - route.first_token_at)
        return Timings(usage.cached_tokens, *read, *written)


def _only(paths: Sequence[str], reply: Struct) -> dict[str, Any]:
    """A nested field is under its whole path, as `timings/prompt_n`."""
    found = msgspec.to_builtins(reply)
    found |= {
        f"{outer}/{name}": value
        for outer, members in found.items()
        if isinstance(members, dict)
        for name, value in members.items()
    }
    return {path: found[path] for path in paths if path in found}


def infill(runtime: Runtime, raw: RawRequest, responder: Responder) -> Awaitable[None]:
    """Fill in the middle, in llama-server's form."""
    fields, silent = _with_a_token(raw)
    request, body = read_sampling(InfillRequest, raw, fields)
    gap = Infill(
        request.input_suffix,
        tuple((file.filename, file.text) for file in request.input_extra),
        may_cut=True,  # As on llama-server, where editors count on it.
        indent=request.n_indent,
        seconds=max(0, request.t_max_predict_ms) / 1000,
    )
    answers = answers_to(raw, request, body, request.input_prefix + request.prompt, gap)
    reply = NativeReply(raw.name, request, silent=silent)
    return send_reply(runtime, Translation(answers, request.stream), reply, responder)


def complete_natively(runtime: Runtime, raw: RawRequest, responder: Responder) -> Awaitable[None]:
    """Continue a text, in llama-server's form."""
    fields, silent = _with_a_token(raw)
    request, body = read_sampling(NativeRequest, raw, fields)
    if not request.prompt:
        raise invalid("prompt", "It cannot be empty.")
    answers = answers_to(raw, request, body, request.prompt)
    reply = NativeReply(raw.name, request, silent=silent)
    return send_reply(runtime, Translation(answers, request.stream), reply, responder)


def fill_as_chat(runtime: Runtime, raw: RawRequest, responder: Responder) -> Awaitable[None]:
    """Fill in the middle, in Mistral's form: the reply is that of a chat."""
    decode(str, raw.fields.get("prompt", b'""'), "prompt")  # Its reply has room for only one.
    unlimited = {} if "max_tokens" in raw.model.defaults else {"max_tokens": -1}
    request, translation = translate_completion(raw, unlimited | raw.fields, always_infill=True)
    reply = ChatReply(new_id("cmpl-"), raw.name, request)
    return send_reply(runtime, translation, reply, responder)


def _with_a_token(raw: RawRequest) -> tuple[dict[str, Any], bool]:
    """Editors ask for no tokens to fill the cache ahead of time. Most engines must write one."""
    silent = bytes(raw.fields.get("max_tokens", b"")) == b"0"
    return raw.fields | ({"max_tokens": 1} if silent else {}), silent
