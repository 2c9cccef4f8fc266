"""A chat completion, whole or in chunks. Text completions share its envelope."""

import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Generic, Literal, TypeAlias, TypeVar

from msgspec import Struct
from msgspec.json import encode

from engines.messages import Delta, Finish, FinishReason, Logprob, ToolCallDelta
from gateway.api.chat.parts import FunctionCall, ToolCall
from gateway.api.errors import in_openai_shape
from gateway.api.reply import Reply, data
from gateway.api.sampling import Sampling
from gateway.errors import GatewayError

C = TypeVar("C")
ChatFinishReason: TypeAlias = Literal[FinishReason, "function_call"]

_DONE = b"data: [DONE]\n\n"


class PromptDetails(Struct):
    cached_tokens: int


class CompletionDetails(Struct):
    reasoning_tokens: int


class CompletionUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails


class Envelope(Struct, Generic[C], omit_defaults=True, gc=False):
    id: str
    created: int
    model: str
    system_fingerprint: str
    choices: list[C]
    usage: CompletionUsage | None = None


class ChoicesReply(Reply):
    def __init__(self, id: str, model: str, settings: Sampling) -> None:
        self._head = (id, int(time.time()), model)
        self._answers_per_prompt = settings.n
        self._wants_usage = settings.wants_usage
        self._finishes: dict[int, Finish] = {}

    @abstractmethod
    def _last_chunk(self, usage: CompletionUsage) -> Struct: ...

    def end(self) -> bytes:
        if not self._wants_usage:
            return _DONE
        return data(self._last_chunk(self._usage(self._finishes))) + _DONE

    def fail(self, error: GatewayError) -> bytes:
        """No `[DONE]` follows, and no choices come with it: either would hide the error."""
        return data(in_openai_shape(error))

    def _usage(self, finishes: Mapping[int, Finish]) -> CompletionUsage:
        """A prompt counts once, however many answers it has."""
        prompt = cached = output = reasoning = 0
        for index, finish in finishes.items():
            if finish.usage:
                output += finish.usage.completion_tokens
                reasoning += finish.usage.reasoning_tokens
                if index % self._answers_per_prompt == 0:
                    prompt += finish.usage.prompt_tokens
                    cached += finish.usage.cached_tokens
        details = PromptDetails(cached), CompletionDetails(reasoning)
        return CompletionUsage(prompt, output, prompt + output, *details)

    def _total(self, answers: Sequence[tuple[object, Finish]]) -> CompletionUsage:
        return self._usage({index: finish for index, (_, finish) in enumerate(answers)})


class Alternative(Struct, gc=False):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(Alternative):
    top_logprobs: list[Alternative]


class Logprobs(Struct):
    content: list[TokenLogprob]


class AssistantMessage(Struct, omit_defaults=True):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
    function_call: FunctionCall | None = None


class Choice(Struct):
    index: int
    message: AssistantMessage
    logprobs: Logprobs | None
    finish_reason: ChatFinishReason


class ChatCompletion(Envelope[Choice], tag_field="object", tag="chat.completion"):
    pass


class FunctionPiece(Struct, omit_defaults=True):
    arguments: str
    name: str | None = None


class CallPiece(Struct, omit_defaults=True):
    index: int
    function: FunctionPiece
    id: str | None = None
    type: Literal["function"] | None = None


class MessagePiece(Struct, omit_defaults=True, gc=False):
    content: str | None = None
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: list[CallPiece] = []
    function_call: FunctionPiece | None = None
    role: Literal["assistant"] | None = None


class ChunkChoice(Struct, gc=False):
    index: int
    delta: MessagePiece
    logprobs: Logprobs | None = None
    finish_reason: ChatFinishReason | None = None


class ChatCompletionChunk(Envelope[ChunkChoice], tag_field="object", tag="chat.completion.chunk"):
    pass


class ChatReply(ChoicesReply):
    def __init__(self, id: str, model: str, settings: Sampling) -> None:
        super().__init__(id, model, settings)
        self._frames: dict[tuple[int, str], tuple[bytes, bytes]] = {}

    def whole(self, answers: Sequence[tuple[Delta, Finish]]) -> ChatCompletion:
        choices = [
            Choice(index, _message(answer), _logprobs(answer), finish.reason)
            for index, (answer, finish) in enumerate(answers)
        ]
        return ChatCompletion(*self._head, self.variant, choices, self._total(answers))

    def begin(self) -> bytes:
        """OpenAI's stream helper fails unless choices first appear in order."""
        opening = MessagePiece("", role="assistant")
        indexes = range(self._answers_per_prompt)
        return b"".join([self._chunk(ChunkChoice(index, opening)) for index in indexes])

    def delta(self, index: int, delta: Delta) -> bytes:
        if not (delta.reasoning or delta.tool_calls or delta.logprobs):
            # Nearly every token is text alone, and its chunk differs from the last only in that.
            before, after = self._frames.get((index, self.variant)) or self._frame(index)
            return b"".join((before, encode(delta.text), after))
        piece = MessagePiece(delta.text or None, delta.reasoning, delta.reasoning)
        if delta.tool_calls:
            piece.tool_calls = [_piece(call) for call in delta.tool_calls]
        return self._chunk(ChunkChoice(index, piece, _logprobs(delta)))

    def finish(self, index: int, finish: Finish) -> bytes:
        self._finishes[index] = finish
        return self._chunk(ChunkChoice(index, MessagePiece(), None, finish.reason))

    def _frame(self, index: int) -> tuple[bytes, bytes]:
        """What surrounds the text in a chunk. No string follows the text."""
        before, _, after = self._chunk(ChunkChoice(index, MessagePiece(""))).rpartition(b'""')
        self._frames[index, self.variant] = before, after
        return before, after

    def _chunk(self, choice: ChunkChoice) -> bytes:
        return data(ChatCompletionChunk(*self._head, self.variant, [choice]))

    def _last_chunk(self, usage: CompletionUsage) -> ChatCompletionChunk:
        return ChatCompletionChunk(*self._head, self.variant, [], usage)


class FunctionCallReply(ChatReply):
    """For a client that sent `functions`, the form from before `tool_calls`."""

    def whole(self, answers: Sequence[tuple[Delta, Finish]]) -> ChatCompletion:
        completion = super().whole(answers)
        for choice in completion.choices:
            if calls := choice.message.tool_calls:
                choice.message.function_call, choice.message.tool_calls = calls[0].function, []
            choice.finish_reason = _legacy_reason(choice.finish_reason)
        return completion

    def _chunk(self, choice: ChunkChoice) -> bytes:
        if pieces := [piece.function for piece in choice.delta.tool_calls if piece.index == 0]:
            arguments = "".join(piece.arguments for piece in pieces)
            choice.delta.function_call = FunctionPiece(arguments, pieces[0].name)
        choice.delta.tool_calls = []
        choice.finish_reason = choice.finish_reason and _legacy_reason(choice.finish_reason)
        return super()._chunk(choice)


def _legacy_reason(reason: ChatFinishReason) -> ChatFinishReason:
    return "function_call" if reason == "tool_calls" else reason


def token_logprobs(logprobs: Sequence[Logprob]) -> list[TokenLogprob]:
    return [
        TokenLogprob(*_scored(token), [Alternative(*_scored(top)) for top in token.top_logprobs])
        for token in logprobs
    ]


def _scored(token: Logprob) -> tuple[str, float, list[int]]:
    # JSON has no infinity; OpenAI writes -9999 for a token that cannot occur.
    return token.token, max(-9999.0, token.logprob), token.bytes or list(token.token.encode())


def _logprobs(delta: Delta) -> Logprobs | None:
    return Logprobs(token_logprobs(delta.logprobs)) if delta.logprobs else None


def _message(answer: Delta) -> AssistantMessage:
    calls = [
        ToolCall(call.id or "", FunctionCall(call.name or "", call.arguments))
        for call in answer.tool_calls
    ]
    content = None if calls and not answer.text else answer.text
    return AssistantMessage("assistant", content, answer.reasoning, answer.reasoning, calls)


def _piece(call: ToolCallDelta) -> CallPiece:
    function = FunctionPiece(call.arguments, call.name)
    return CallPiece(call.index, function, call.id, "function" if call.id else None)
