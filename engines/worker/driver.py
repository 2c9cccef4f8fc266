"""What a library must provide to be served: its vocabulary, and a `Driver` that runs jobs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from llguidance import LLMatcher, LLTokenizer

from engines.errors import Refused, Unenforceable
from engines.worker.request import SamplingParams


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    encode: Callable[[str], list[int]]
    """Reads special tokens as such, and adds none. Safe to call beside the generating thread."""
    pieces: LLTokenizer
    """Each token's exact bytes, in the form that grammars are matched against."""
    control: frozenset[int]
    """Tokens that are markup, not text."""
    end: frozenset[int]
    """The tokens that end a turn, according to the weights' own files."""
    bos: int | None
    eos: int | None
    adds_bos: bool

    def __len__(self) -> int:
        return self.pieces.vocab_size

    def bytes_of(self, token: int) -> bytes:
        # A model's output layer can be wider than its vocabulary.
        return self.pieces.decode_bytes([token]) if token < len(self) else b""

    def text_of(self, token: int | None) -> str:
        return "" if token is None else self.bytes_of(token).decode(errors="replace")


class GrammarMatcher:
    """Which tokens may come next. One that breaks allows only the end, and keeps its `error`."""

    def __init__(self, vocabulary: Vocabulary, grammar: str, prefix: str = "") -> None:
        self._matcher = LLMatcher(vocabulary.pieces, grammar, log_level=0)
        if self.error:
            raise Unenforceable(f"The constraint cannot be enforced: {self.error}")
        if not self._matcher.consume_tokens(vocabulary.pieces.tokenize_str(prefix)):
            raise Refused("The answer to be continued does not follow the constraint.")

    @property
    def error(self) -> str:
        # The lines after the reason quote the grammar and the text so far.
        return self._matcher.get_error().partition("\n")[0]

    def bitmask(self) -> bytes:
        """A bit for each token, the lowest first, set if it is allowed."""
        return self._matcher.compute_bitmask()

    def accept(self, token: int) -> None:
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token)


@dataclass(frozen=True, kw_only=True, eq=False)
class GenerationJob:
    """One answer to generate. With its prompt it fits the context, and every token id exists."""

    prompt: list[int]
    max_tokens: int
    end_tokens: frozenset[int]
    sampling: SamplingParams
    top_logprobs: int | None = None
    """`None` when no log probabilities are wanted."""
    constraint: GrammarMatcher | None = None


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
    """No more will come, even if no end token or stop string was seen."""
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
