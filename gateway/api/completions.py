"""Text completions: a prompt with no template."""

from collections.abc import Awaitable, Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from engines.messages import Delta, Finish, Generation
from engines.spec import Feature
from gateway.api.chat.reply import ChoicesReply, CompletionUsage, Envelope, token_logprobs
from gateway.api.constraints import ConstrainedSampling
from gateway.api.endpoint import RawRequest, estimate_tokens
from gateway.api.headers import new_id
from gateway.api.reply import Responder, Translation, data, send_reply
from gateway.api.sampling import MAX_ANSWERS, Alternatives, Count, Sampling, read_sampling
from gateway.api.validation import Prompts, invalid, list_prompts
from gateway.runtime.runtime import Runtime

_DEFAULT_TOKENS = 16  # OpenAI's, on this route alone.
_OPENING_LENGTH = 1024  # Characters or tokens: enough to tell one document from another.


class CompletionRequest(ConstrainedSampling, kw_only=True):
    """Fields that are not listed here go to the engine as they are."""

    prompt: Prompts
    max_tokens: Count | None = _DEFAULT_TOKENS
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: Annotated[int, Meta(description="Only equal to `n`.")] | None = None
    suffix: Annotated[str, Meta(description="Only empty.")] = ""


class TextLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]
    text_offset: list[int]


class TextChoice(Struct, gc=False):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: Literal["stop", "length", "content_filter"] | None


class Completion(Envelope[TextChoice], tag_field="object", tag="text_completion"):
    pass


class CompletionReply(ChoicesReply):
    def __init__(self, model: str, request: Sampling, echoes: Sequence[str]) -> None:
        super().__init__(new_id("cmpl-"), model, request)
        self._echoes = echoes
        self._offsets = [0] * len(echoes)

    def whole(self, answers: Sequence[tuple[Delta, Finish]]) -> Completion:
        choices = [
            self._choice(index, replace(answer, text=self._echoes[index] + answer.text), finish)
            for index, (answer, finish) in enumerate(answers)
        ]
        return Completion(*self._head, self.variant, choices, self._total(answers))

    def begin(self) -> bytes:
        echoes = enumerate(self._echoes)
        return b"".join([self.delta(index, Delta(echo)) for index, echo in echoes if echo])

    def delta(self, index: int, delta: Delta) -> bytes:
        return data(Completion(*self._head, self.variant, [self._choice(index, delta, None)]))

    def finish(self, index: int, finish: Finish) -> bytes:
        self._finishes[index] = finish
        return data(Completion(*self._head, self.variant, [self._choice(index, Delta(), finish)]))

    def _last_chunk(self, usage: CompletionUsage) -> Completion:
        return Completion(*self._head, self.variant, [], usage)

    def _choice(self, index: int, delta: Delta, finish: Finish | None) -> TextChoice:
        reason = finish.reason if finish else None
        logprobs = self._logprobs(index, delta) if delta.logprobs else None
        return TextChoice(index, delta.text, logprobs, "stop" if reason == "tool_calls" else reason)

    def _logprobs(self, index: int, delta: Delta) -> TextLogprobs:
        columns = TextLogprobs([], [], [], [])
        for token in token_logprobs(delta.logprobs):
            columns.tokens.append(token.token)
            columns.token_logprobs.append(token.logprob)
            columns.top_logprobs.append({top.token: top.logprob for top in token.top_logprobs})
            columns.text_offset.append(self._offsets[index])
            self._offsets[index] += len(token.token)
        return columns


def complete(runtime: Runtime, raw: RawRequest, responder: Responder) -> Awaitable[None]:
    """Continue a text."""
    request, body = read_sampling(CompletionRequest, raw, raw.fields)
    prompts = list_prompts(request.prompt, "prompt", MAX_ANSWERS // request.n)
    _refuse_what_engines_differ_on(request, prompts)
    needs = frozenset({Feature.COMPLETIONS})
    if request.logprobs is not None:
        needs |= {Feature.LOGPROBS}
        body["logprobs"] = request.logprobs
    if constraint := request.constraint(raw.fields):
        needs |= {Feature.JSON_SCHEMA}

    answers, echoes = [], []
    for prompt in prompts:
        job = raw.job(estimate_tokens(prompt), needs=needs, opening=str(prompt[:_OPENING_LENGTH]))
        for seed in request.seeds():
            fields = body | seed | {"prompt": prompt}
            generation = Generation(
                "completion", fields, adapter=raw.model.adapter, constraint=constraint
            )
            answers.append((job, generation))
            echoes.append(prompt if request.echo and isinstance(prompt, str) else "")
    reply = CompletionReply(raw.name, request, echoes)
    return send_reply(runtime, Translation(answers, request.stream), reply, responder)


def _refuse_what_engines_differ_on(
    request: CompletionRequest, prompts: Sequence[str | list[int]]
) -> None:
    if request.suffix:
        raise invalid("suffix", "Not supported. Put the model's own infill tokens in `prompt`.")
    if request.best_of not in (None, request.n):
        raise invalid("best_of", "Not supported. Ask for `n` answers with `logprobs`, and choose.")
    if request.echo and request.logprobs is not None:
        raise invalid("echo", "A prompt's own logprobs are not available. Drop one of the two.")
    if request.echo and not all(isinstance(prompt, str) for prompt in prompts):
        raise invalid("echo", "Only a prompt that is text can be echoed.")
