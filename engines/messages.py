"""What goes to an engine and what comes back, with every engine's quirks already removed.

These are msgspec structs, not dataclasses, because one is made for every token.
"""

import secrets
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from msgspec import Struct

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for the logarithm of 0, which JSON cannot hold.


class SchemaConstraint(Struct, frozen=True, tag=True):
    """The answer is JSON that fits a JSON Schema."""

    schema: dict[str, Any]
    strict: bool = True
    """If false, what cannot be enforced is left out, and the answer is not checked."""
    envelope: dict[str, Any] = {}
    """The `name`, `description` and `strict` that came with it, for a server that reads them."""


class ChoiceConstraint(Struct, frozen=True, tag=True):
    """The answer is one of these texts."""

    choices: tuple[str, ...]


class RegexConstraint(Struct, frozen=True, tag=True):
    """The whole answer matches a regular expression."""

    pattern: str


class GrammarConstraint(Struct, frozen=True, tag=True):
    """The answer is a sentence of a context-free grammar."""

    grammar: str
    syntax: Literal["gbnf", "lark"] = "gbnf"


Constraint: TypeAlias = SchemaConstraint | ChoiceConstraint | RegexConstraint | GrammarConstraint


class Infill(Struct, frozen=True):
    """Makes a completion's prompt the text before a gap, which the answer is to fill."""

    suffix: str
    files: tuple[tuple[str, str], ...] = ()
    """The name and text of other code that the model should see, the oldest first."""
    may_cut: bool = False
    """Leave out what does not fit the context."""
    indent: int = 0
    """End the answer at a line that is indented by less."""
    seconds: float = 0.0
    """If set, end it at the first line break that comes so long after its first token."""


class Generation(Struct, frozen=True):
    """A request for one answer. The gateway serves `n` answers as `n` of these."""

    kind: Literal["chat", "completion"]
    body: dict[str, Any]
    """OpenAI's fields and any unknown ones; never to be changed in place.

    A value may be `msgspec.Raw`, except those of the sampling numbers, `max_tokens` (the only
    spelling here), `stop` (a list), `logprobs`, `top_logprobs` and `tool_choice`. There are no
    nulls, no `model`, `n`, `stream` or `stream_options`, and no field that makes a `constraint`.
    `echo` comes only with `logprobs`, and asks for the prompt's too, before the answer's.
    A trailing assistant message is a finished turn. Past reasoning is under both of its names.
    """
    prefix: str = ""
    """The start of the answer, already written. Only what follows it comes back."""
    adapter: str | None = None
    """The name of the LoRA adapter to apply."""
    reasoning: str = ""
    """The reasoning already written, for an engine that can continue it."""
    constraint: Constraint | None = None
    """The form of the answer's text. Reasoning and tool calls are not held to it."""
    strict_tools: dict[str, dict[str, Any]] = {}
    """By name, the parameters of those tools whose calls must fit them."""
    early_usage: bool = False
    """Ask the engine to count the prompt at the start of the answer, in `Delta.usage`."""
    seam: str = ""
    """A character that stands only inside quoted control tokens. An engine drops it if it can."""
    infill: Infill | None = None
    """`engines.infill` turns this into a plain prompt, so no adapter sees it."""


class Tokenization(Struct, frozen=True):
    """A request for the tokens of a prompt."""

    request: Generation
    add_special: bool = False
    """Put the model's own tokens, such as BOS, around a text. A chat has its template's."""
    spelt: bool = False


class Tokens(Struct, frozen=True):
    ids: list[int]
    pieces: dict[int, bytes] = {}
    """The bytes of each id, if they were to be `spelt`."""
    context: int | None = None


class ToolCallDelta(Struct, frozen=True):
    """A piece of a call. Indexes count from 0; a call's first piece alone has its id and name."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


class Logprob(Struct, frozen=True, gc=False):
    token: str
    logprob: float
    bytes: list[int] | None = None
    top_logprobs: "list[Logprob]" = []


class Usage(Struct, frozen=True):
    prompt_tokens: int
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    """The part of `completion_tokens` that was reasoning."""


class Delta(Struct, frozen=True, gc=False, tag=True, omit_defaults=True):
    """More of the answer. Never empty."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCallDelta, ...] = ()
    logprobs: tuple[Logprob, ...] = ()
    usage: Usage | None = None
    """The engine's count so far, if it has given one. It has the prompt's length."""


FinishReason: TypeAlias = Literal["stop", "length", "tool_calls", "content_filter"]


class Finish(Struct, frozen=True, tag=True):
    """The last event of a whole answer. A stream that lacks one raises `Fault` instead."""

    reason: FinishReason
    usage: Usage | None = None
    stop: str | None = None
    """The stop string that ended the answer, if the engine says."""
    truncated: bool = False
    """Some of an `Infill`'s text was left out."""


class Embeddings(Struct, frozen=True):
    vectors: Sequence[Sequence[float]]
    """In the order of the inputs."""
    usage: Usage


class Ranking(Struct, frozen=True):
    scores: list[float]
    """From 0 to 1, in the order of the documents."""
    usage: Usage


class EngineMetrics(Struct, frozen=True):
    """An engine's own view of its load, which includes clients other than the gateway."""

    running: int
    waiting: int
    kv_usage: float | None = None
    """From 0 to 1."""
    withheld: int = 0
    """Tokens written while some request was held back, which shows that it has not stalled."""
    steps: float | None = None
    """A figure that changes with each batch that it computes, even in the middle of a prompt."""
