"""What a model writes before its answer, such as its reasoning.

llama-server holds a model to a `grammar` from its first token, so the grammar must allow for this.
The template shows the markup, but whether a build's parser knows it can only be tried.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import msgspec
from msgspec import Struct

from engines.constraints.automata import PatternRecogniser, StepLimit, intersection
from engines.constraints.compiler import Gbnf
from engines.constraints.expressions import absent, literal
from engines.constraints.gbnf import GbnfWriter, quoted
from engines.errors import EngineError, Fault
from engines.http import HttpClient
from engines.messages import Generation
from engines.templates.analysis import markup_of
from engines.templates.markup import MARKER, Markup, ReasoningState

PARSE_ERROR = re.compile(
    r"Failed to parse input at pos \d+: (.*)|The model produced output that does not match"
    r"|Invalid diff|Unexpected empty grammar stack",
    re.S,
)
"""What llama-server says of a turn that it cannot parse. Older builds quote the rest of it."""

_SAMPLE_QUESTION, _SAMPLE_ANSWER = [{"role": "user", "content": "Ready?"}], "Yes"
_TEMPLATE_SETTINGS = ("chat_template_kwargs", "reasoning_effort", "reasoning_format")
_KEPT, _KEPT_SETTINGS_BYTES = 16, 1000
_MAX_STEPS = 1_000_000  # Far more than any closer takes.


@dataclass(frozen=True)
class Preamble:
    opener: str = ""
    """What begins the reasoning. Empty if the prompt has begun it."""
    closer: str = ""
    """What ends the reasoning. Empty if there can be none."""
    header: str = ""
    """What begins the answer."""

    @classmethod
    def after(cls, prompt: str, markup: Markup) -> Self:
        reasoning, header = markup.reasoning, markup.content.opener
        match markup.state_after(prompt):
            case ReasoningState.POSSIBLE:
                return cls(reasoning.opener.rstrip(), reasoning.closer.lstrip(), header)
            case ReasoningState.BEGUN:
                return cls("", reasoning.closer.lstrip(), header)
        return cls(header=header)

    def fallbacks(self) -> list["Preamble"]:
        """Itself, and then ever less of it, for a parser that would not know the rest."""
        tight = replace(self, closer=self.closer.rstrip())
        return list(dict.fromkeys([self, tight, Preamble(header=self.header), Preamble()]))

    @property
    def sample(self) -> str:
        """A whole turn, with a word of reasoning and one of answer."""
        return f"{self.opener}{self.closer and 'Hm'}{self.closer}{self.header}{_SAMPLE_ANSWER}"

    @property
    def end_marker(self) -> str:
        """The start of the closer, by which a model shows that it has finished reasoning."""
        marker = MARKER.match(self.closer)
        return marker[0] if marker else self.closer.rstrip()

    def before(self, answer: Gbnf) -> str:
        """The whole grammar."""
        reasoning, rules = self._reasoning
        return f"root ::= {reasoning} {quoted(self.header)} {answer.start}\n{rules}{answer.rules}"

    @cached_property
    def _reasoning(self) -> tuple[str, str]:
        """A term, and the rules that it needs."""
        if not self.end_marker:
            return "", ""
        writer, limit = GbnfWriter("p"), StepLimit(_MAX_STEPS)
        free_text = PatternRecogniser(absent(literal(self.end_marker)), limit)
        thought = writer.automaton(intersection([free_text], limit))
        term = f"{quoted(self.opener)} {thought} {quoted(self.closer)}"
        return f"({term})?" if self.opener else term, writer.rules()


class _Tokens(Struct):
    tokens: list[int]


class _Message(Struct):
    content: str | None = None


class _Choice(Struct):
    message: _Message


class _Reply(Struct):
    choices: list[_Choice]


async def tokenize(client: HttpClient, model: str, text: str) -> list[int]:
    """Empty if the server cannot say."""
    with suppress(Fault):  # A proxy before it may pass only /v1.
        return (await client.call("/tokenize", {"model": model, "content": text}, _Tokens)).tokens
    return []


class PreambleFinder:
    """Its methods give `None` if the server cannot say."""

    def __init__(
        self, client: HttpClient, model: str, render: Callable[[Generation], Awaitable[str]]
    ) -> None:
        self._client, self._model, self._render = client, model, render
        self._parsed: dict[bytes, Preamble | None] = {}

    async def shown(self, request: Generation) -> Preamble | None:
        """What the template shows, with this request's settings."""
        if request.kind == "completion":
            return Preamble()
        with suppress(EngineError):
            prompt = await self._render(Generation("chat", _question(request)))
            template = (await self._client.look_up("/props")).get("chat_template")
            if isinstance(template, str):
                return Preamble.after(prompt, await asyncio.to_thread(markup_of, template))
        return None

    async def parsed(self, request: Generation) -> Preamble | None:
        """As much of that as the server tells from the answer. It is tried once."""
        body = _question(request)
        if (key := msgspec.json.encode([request.kind, body])) in self._parsed:
            return self._parsed[key]
        if (found := await self.shown(request)) is None:
            return None
        if found != Preamble():
            found = await self._first_parsed(found.fallbacks(), body)
        if len(self._parsed) < _KEPT and len(key) < _KEPT_SETTINGS_BYTES:
            self._parsed[key] = found
        return found

    async def _first_parsed(
        self, preambles: list[Preamble], body: dict[str, Any]
    ) -> Preamble | None:
        """Make the model write each one's sample, in its usual tokens, and see what comes out."""
        for preamble in preambles:
            tokens = await tokenize(self._client, self._model, preamble.sample)
            trial = body | {
                "model": self._model,
                "grammar": f"root ::= {quoted(preamble.sample)}",
                "logit_bias": [[token, 100] for token in set(tokens)],
                "max_tokens": len(preamble.sample.encode()) + 1,
                "temperature": 0,
            }
            try:
                reply = await self._client.call("chat/completions", trial, _Reply)
            except EngineError as error:
                if not PARSE_ERROR.search(str(error)):
                    raise
            else:
                if reply.choices == [_Choice(_Message(_SAMPLE_ANSWER))]:
                    return preamble
        return None


def _question(request: Generation) -> dict[str, Any]:
    settings = {name: request.body[name] for name in _TEMPLATE_SETTINGS if name in request.body}
    return settings | {"messages": _SAMPLE_QUESTION}
