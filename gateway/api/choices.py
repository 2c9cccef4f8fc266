"""What the replies of chat and text completions share: an envelope around numbered choices."""

import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

from msgspec import Struct

from engines.messages import Finish
from gateway.api.errors import in_openai_shape
from gateway.api.reply import Reply, data
from gateway.api.sampling import Sampling
from gateway.errors import GatewayError

C = TypeVar("C")

_DONE = b"data: [DONE]\n\n"


class PromptDetails(Struct):
    cached_tokens: int


class CompletionUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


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
        prompt = cached = output = 0
        for index, finish in finishes.items():
            if finish.usage:
                output += finish.usage.completion_tokens
                if index % self._answers_per_prompt == 0:
                    prompt += finish.usage.prompt_tokens
                    cached += finish.usage.cached_tokens
        return CompletionUsage(prompt, output, prompt + output, PromptDetails(cached))

    def _total(self, answers: Sequence[tuple[object, Finish]]) -> CompletionUsage:
        return self._usage({index: finish for index, (_, finish) in enumerate(answers)})
