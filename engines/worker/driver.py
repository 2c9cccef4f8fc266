"""What the core asks of a library."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from engines.worker.grammar import Constraint
from engines.worker.vocabulary import Vocabulary


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The defaults change nothing: they sample the model's own distribution."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class GenerationJob:
    """One answer to generate. With its prompt it fits the context, and every token id exists."""

    prompt: list[int]
    max_tokens: int
    end_tokens: frozenset[int]
    sampling: SamplingParams
    top_logprobs: int | None = None
    """`None` when no log probabilities are wanted."""
    constraint: Constraint | None = None


@dataclass(frozen=True)
class Token:
    id: int
    logprob: float | None = None
    alternatives: Sequence[tuple[int, float]] = ()
    """The likeliest tokens in this place, with their log probabilities."""


@dataclass(frozen=True, kw_only=True)
class Step:
    """How one job advanced."""

    job: GenerationJob
    tokens: Sequence[Token] = ()
    cached_tokens: int = 0
    ended: bool = False
    """No more will come, whether or not the core has seen a reason to finish."""
    error: str | None = None


class Driver(Protocol):
    """A loaded model. Only the thread that made it may call its methods."""

    vocabulary: Vocabulary
    context: int
    slots: int
    cache_tokens: int
    warnings: tuple[str, ...]

    def add(self, job: GenerationJob) -> None:
        """Begin a job. There are never more than `slots`."""

    def step(self) -> Sequence[Step]:
        """Do a short stretch of work: one piece of a prompt, or a token or so for each job."""

    def remove(self, job: GenerationJob) -> None:
        """Forget a job, finished or not."""

    def reset(self) -> None:
        """Forget all jobs and cached prompts, after a failure. Raise if the model is lost."""

    def close(self) -> None:
        """Free the model's memory."""
