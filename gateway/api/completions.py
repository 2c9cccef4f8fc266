"""Text completions: a prompt with no template."""

from collections.abc import Awaitable, Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from engines.messages import Delta, Finish, Generation, Infill
from engines.spec import Feature
from gateway.api.chat.reply import ChoicesReply, CompletionUsage, Envelope, token_logprobs
from gateway.api.constraints import ConstrainedSampling
from gateway.api.endpoint import RawRequest, estimate_tokens
from gateway.api.headers import new_id
from gateway.api.reply import Responder, Translation, data, send_reply
from gateway.api.sampling import MAX_ANSWERS, Alternatives, Count, read_sampling
from gateway.api.validation import Prompts, invalid, list_prompts
from gateway.runtime.request import Job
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
    suffix: Annotated[str, Meta(description="The text after the gap that is to be filled.")] = ""

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None


class TextLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    """Nothing comes before a prompt's first token, so it has none."""
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(Struct, gc=False):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: Literal["stop", "length", "content_filter"] | None


class Completion(Envelope[TextChoice], tag_field="object", tag="text_completion"):
    pass


class CompletionReply(ChoicesReply):
    def __init__(self, model: str, request: CompletionRequest, echoes: Sequence[str]) -> None:
        super().__init__(new_id("cmpl-"), model, request)
        self._echoes = echoes
        self._scores_prompt = request.scores_prompt
        self._offsets: dict[int, int] = {}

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
            scored = index in self._offsets or not self._scores_prompt
            likeliest = {top.token: top.logprob for top in token.top_logprobs}
            if self._scores_prompt:  # A prompt's token need not be among them.
                likeliest.setdefault(token.token, token.logprob)
            columns.tokens.append(token.token)
            columns.token_logprobs.append(token.logprob if scored else None)
            columns.top_logprobs.append(likeliest if scored else None)
            columns.text_offset.append(self._offsets.setdefault(index, 0))
            self._offsets[index] += len(token.token)
        return columns


def complete(runtime: Runtime, raw: RawRequest, responder: Responder) -> Awaitable[None]:
    """Continue a text, or fill in between it and a `suffix`."""
    request, translation = translate_completion(raw, raw.fields)
    prompts = [generation.body["prompt"] for _, generation in translation.answers]
    echoes = prompts if request.echo and not request.scores_prompt else [""] * len(prompts)
    reply = CompletionReply(raw.name, request, echoes)
    return send_reply(runtime, translation, reply, responder)


def translate_completion(
    raw: RawRequest, fields: Mapping[str, Any], *, always_infill: bool = False
) -> tuple[CompletionRequest, Translation]:
    """`fields` are those of /v1/completions. There, an empty `suffix` is the same as none."""
    only_prompt = "echo" in fields and msgspec.json.encode(fields.get("max_tokens")) == b"0"
    request, body = read_sampling(
        CompletionRequest, raw, {**fields, "max_tokens": 1} if only_prompt else fields
    )
    gap = Infill(request.suffix) if request.suffix or always_infill else None
    limit = MAX_ANSWERS // request.n
    prompts = list_prompts(request.prompt, "prompt", limit, empty_texts=gap is not None)
    _refuse_what_cannot_be_served(request, prompts, gap)
    if request.logprobs is not None:
        body["logprobs"] = request.logprobs
    if request.scores_prompt:
        body["echo"] = True
    if only_prompt:
        if not request.scores_prompt:
            raise invalid("max_tokens", "It can be 0 only with `echo` and `logprobs`.")
        body["max_tokens"] = 0
    answers = [each for prompt in prompts for each in answers_to(raw, request, body, prompt, gap)]
    return request, Translation(answers, request.stream)


def answers_to(
    raw: RawRequest,
    settings: ConstrainedSampling,
    body: dict[str, Any],
    prompt: str | list[int],
    gap: Infill | None = None,
) -> list[tuple[Job, Generation]]:
    """The generations for one prompt. `body` is what `read_sampling` began."""
    constraint = settings.constraint(raw.fields)
    wanted = {
        Feature.COMPLETIONS: True,
        Feature.LOGPROBS: "logprobs" in body,
        Feature.PROMPT_LOGPROBS: body.get("echo") is True,
        Feature.JSON_SCHEMA: constraint is not None,
        Feature.INFILL: gap is not None,
    }
    others = [text for _, text in gap.files] if gap else []
    job = raw.job(
        sum(map(estimate_tokens, [*others, prompt, gap.suffix] if gap else [prompt])),
        needs=frozenset(feature for feature, needed in wanted.items() if needed),
        opening=str((others[0] if others else prompt)[:_OPENING_LENGTH]),
    )
    job = replace(job, seeded=settings.seeded)
    if gap and job.truncation:
        gap = replace(gap, may_cut=True)
    first = Generation("completion", {}, "", raw.model.adapter, constraint=constraint, infill=gap)
    return [
        (job, replace(first, body=body | seed | {"prompt": prompt})) for seed in settings.seeds()
    ]


def _refuse_what_cannot_be_served(
    request: CompletionRequest, prompts: Sequence[str | list[int]], gap: Infill | None
) -> None:
    only_texts = all(isinstance(prompt, str) for prompt in prompts)
    if request.best_of not in (None, request.n):
        raise invalid("best_of", "Not supported. Ask for `n` answers with `logprobs`, and choose.")
    if gap and not only_texts:
        raise invalid("suffix", "It goes only with a prompt that is text.")
    if gap and request.echo:
        raise invalid("echo", "A prompt with a `suffix` cannot be echoed. Drop one of the two.")
    if request.echo and not (only_texts or request.scores_prompt):
        raise invalid("echo", "A prompt of token ids is echoed only with `logprobs`.")
