"""An answer in Ollama's shape: one JSON object, or a line of JSON for each piece of it."""

from abc import abstractmethod
from collections.abc import Sequence
from datetime import UTC, datetime
from time import monotonic
from typing import Annotated, Any, Generic, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from engines.messages import Delta, Finish, Logprob, ToolCallDelta, Usage, new_call_id
from gateway.api.chat.parts import Message
from gateway.api.errors import in_ollama_shape
from gateway.api.ollama.context import as_context
from gateway.api.reply import Reply, joined_calls
from gateway.errors import GatewayError
from gateway.runtime.request import Route

JSON_LINES = "application/x-ndjson"

Nanoseconds = Annotated[int, Meta(description="In nanoseconds.")]


class OllamaLogprob(Struct, omit_defaults=True):
    token: str
    logprob: float
    bytes: list[int] | None = None
    top_logprobs: "list[OllamaLogprob]" = []


class OllamaResponse(Struct, kw_only=True, omit_defaults=True):
    """Only the last of a stream has the reason, the counts and the durations."""

    model: str
    created_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    done: bool
    done_reason: Literal["stop", "length", "content_filter", "load", "unload"] | None = None
    logprobs: list[OllamaLogprob] = []
    total_duration: Nanoseconds | None = None
    load_duration: Nanoseconds | None = None
    prompt_eval_count: int | None = None
    prompt_eval_duration: Nanoseconds | None = None
    eval_count: int | None = None
    eval_duration: Nanoseconds | None = None


class OllamaFunctionCall(Struct):
    index: int
    name: str
    arguments: dict[str, Any]


class OllamaCall(Struct):
    id: str
    function: OllamaFunctionCall


class AssistantMessage(Struct, omit_defaults=True):
    role: Literal["assistant"]
    content: str
    thinking: str = ""
    tool_calls: list[OllamaCall] = []


class OllamaChatResponse(OllamaResponse, kw_only=True):
    message: AssistantMessage


class GenerateResponse(OllamaResponse, kw_only=True):
    response: str
    thinking: str = ""
    context: Annotated[list[int], Meta(description="Send it back to go on from here.")] = []


R = TypeVar("R", bound=OllamaResponse)


class Timer:
    """Splits a request's time as Ollama does. Waiting for a slot counts as loading."""

    def __init__(self) -> None:
        self._began = monotonic()

    def total(self) -> int:
        return _nanoseconds(monotonic() - self._began)

    def loading(self, route: Route) -> int:
        return _nanoseconds(route.first_token_at - route.prompt_seconds - self._began)


def line(payload: Struct) -> bytes:
    return msgspec.json.encode(payload) + b"\n"


class OllamaReply(Reply, Generic[R]):
    media_type = JSON_LINES.encode()

    def __init__(self, model: str) -> None:
        self._model = model
        self._timer = Timer()

    @abstractmethod
    def _response(self, delta: Delta) -> R: ...

    def whole(self, answers: Sequence[tuple[Delta, Finish]]) -> R:
        [(answer, finish)] = answers
        return self._finished(self._response(answer), finish)

    def begin(self) -> bytes:
        return b""

    def delta(self, index: int, delta: Delta) -> bytes:
        return line(self._response(delta))

    def finish(self, index: int, finish: Finish) -> bytes:
        return line(self._finished(self._response(Delta()), finish))

    def fail(self, error: GatewayError) -> bytes:
        return line(in_ollama_shape(error))

    def filler(self, *, started: bool) -> bytes:
        """Some clients overlook an error in a stream, so the status waits for the first token."""
        return line(self._response(Delta())) if started else b""

    def _finished(self, response: R, finish: Finish) -> R:
        route, usage = self.route, finish.usage or Usage(0)
        assert route is not None
        return replace(
            response,
            done=True,
            done_reason="stop" if finish.reason == "tool_calls" else finish.reason,
            load_duration=self._timer.loading(route),
            prompt_eval_count=usage.prompt_tokens,
            prompt_eval_duration=_nanoseconds(route.prompt_seconds),
            eval_count=usage.completion_tokens,
            eval_duration=_nanoseconds(monotonic() - route.first_token_at),
            total_duration=self._timer.total(),
        )


class OllamaChatReply(OllamaReply[OllamaChatResponse]):
    """A client runs a call as soon as it sees it, so calls are held until they are whole."""

    def __init__(self, model: str) -> None:
        super().__init__(model)
        self._calls: list[ToolCallDelta] = []

    def delta(self, index: int, delta: Delta) -> bytes:
        if delta.tool_calls:
            self._calls += delta.tool_calls
            delta = replace(delta, tool_calls=())
            if not (delta.text or delta.reasoning or delta.logprobs):
                return b""
        return line(self._response(delta))

    def finish(self, index: int, finish: Finish) -> bytes:
        calls = Delta(tool_calls=joined_calls(self._calls))
        return (line(self._response(calls)) if self._calls else b"") + super().finish(index, finish)

    def _response(self, delta: Delta) -> OllamaChatResponse:
        message = AssistantMessage("assistant", delta.text, delta.reasoning)
        for call in delta.tool_calls:
            _add_call(message, call)
        logprobs = _logprobs(delta.logprobs)
        return OllamaChatResponse(model=self._model, message=message, logprobs=logprobs, done=False)


class GenerateReply(OllamaReply[GenerateResponse]):
    def __init__(self, model: str) -> None:
        super().__init__(model)
        self.history: Sequence[Message] = ()
        """What the answer follows in the reply's `context`. If empty, the reply has none."""
        self._texts: list[str] = []

    def _response(self, delta: Delta) -> GenerateResponse:
        self._texts.append(delta.text)
        return GenerateResponse(
            model=self._model,
            response=delta.text,
            thinking=delta.reasoning,
            logprobs=_logprobs(delta.logprobs),
            done=False,
        )

    def _finished(self, response: GenerateResponse, finish: Finish) -> GenerateResponse:
        response = super()._finished(response, finish)
        if self.history:
            answer = Message("assistant", "".join(self._texts))
            response.context = as_context([*self.history, answer])
        return response


def _add_call(message: AssistantMessage, call: ToolCallDelta) -> None:
    """Arguments must be an object here, so a call that is cut short or malformed comes as text."""
    name = call.name or ""
    try:
        arguments = msgspec.json.decode(call.arguments.strip() or "{}", type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        message.content += f"{name}({call.arguments})"
    else:
        function = OllamaFunctionCall(len(message.tool_calls), name, arguments)
        message.tool_calls.append(OllamaCall(call.id or new_call_id(), function))


def _logprobs(tokens: Sequence[Logprob]) -> list[OllamaLogprob]:
    return [
        OllamaLogprob(each.token, each.logprob, each.bytes, _logprobs(each.top_logprobs))
        for each in tokens
    ]


def _nanoseconds(seconds: float) -> int:
    """Never 0, since clients divide by these."""
    return max(1, round(seconds * 1e9))
