"""What a model writes around its reasoning, its content and its tool calls.

Markup is held as the template prints it, with a placeholder wherever a turn has words of its own.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import takewhile

# The placeholders are characters for private use, which no template prints.
NAME = "\ue000"
CALL_ID = "\ue001"
INDEX = "\ue002"
KEY = "\ue003"

MARKER = re.compile(r"<[^<>\s\ue000-\ue00f]+>|\[/?[A-Z][A-Z_ ]*\]")
"""Text in the shape of a special token, such as `<|end|>`, `</think>` or `[TOOL_CALLS]`."""
_ATOM = re.compile(rf"{MARKER.pattern}|\w+|.", re.S)


def atoms(markup: str) -> list[str]:
    """Markers, words and single characters. Markup is only ever cut between these."""
    return _ATOM.findall(markup)


def shared_start(*markups: str) -> str:
    return "".join(_shared([atoms(markup) for markup in markups]))


def shared_end(*markups: str) -> str:
    return "".join(reversed(_shared([atoms(markup)[::-1] for markup in markups])))


def _shared(lists: Sequence[list[str]]) -> list[str]:
    return [same[0] for same in takewhile(lambda s: len(set(s)) == 1, zip(*lists, strict=False))]


@dataclass(frozen=True)
class Delimiters:
    opener: str = ""
    closer: str = ""


@dataclass(frozen=True, kw_only=True, eq=False)
class TaggedArguments:
    """Arguments that are written one by one, each with markup of its own, and not as JSON."""

    before_key: str
    separator: str
    values: Mapping[str, Delimiters]
    """What stands around a value of each JSON type, from the end of its key."""
    escaped: Delimiters
    """What stands around a string that holds markup, such as XML's CDATA."""
    sorted_keys: bool
    item: str = ""
    """The key of an array's items, if arrays and objects are nested tags."""

    @property
    def quoted(self) -> bool:
        """True if strings are as in Python, with quotes and backslashes."""
        return self.values["string"].closer in ("'", '"')


@dataclass(frozen=True, kw_only=True, eq=False)
class CallMarkup:
    openers: tuple[str, ...]
    """The ways to begin, up to the first call's arguments. The template's own comes first."""
    after_content: str = ""
    """The opener after content, if the template's own begins with the tool's name."""
    separator: str | None
    """From one call's arguments to the next one's. `None` if a turn has only one call."""
    closer: str
    """From the last call's arguments to the end of the turn."""
    tagged: TaggedArguments | None = None
    """`None` if the arguments are a JSON object."""
    arguments_as_text: bool = False
    """The template wants past arguments as a string of JSON, and not as an object."""
    named_by_id: bool = False
    """The template prints a call's id in place of its name, and wants `functions.NAME:INDEX`."""


class ReasoningState(Enum):
    """Whether the model is reasoning at the end of the prompt."""

    UNSUPPORTED = auto()
    """The template knows nothing of reasoning, though the model may."""
    POSSIBLE = auto()
    BEGUN = auto()
    OVER = auto()


@dataclass(frozen=True, kw_only=True, eq=False)
class Markup:
    header: str = ""
    """What stands between the user's words and the model's turn."""
    reasoning: Delimiters = Delimiters("<think>", "</think>")
    """Many models write the default although their templates never mention it."""
    reasons: bool = False
    """The template shows that the model reasons."""
    declined: str = ""
    """What the prompt has after the header when reasoning is switched off."""
    thinks_unasked: bool | None = None
    """If reasoning can be switched, whether it is on by default."""
    opens_reasoning: bool = False
    """With reasoning switched on, the prompt begins it."""
    content: Delimiters = Delimiters()
    needs_parts: bool = False
    """The template prints only content that is a list of parts, as some for vision models do."""
    shows_tools: bool = False
    sample_call: str = ""
    """How the template prints a call to `NAME` with an argument, even if that cannot be parsed."""
    calls: CallMarkup | None = None
    """`None` unless the template shows the tools, and its own calls were parsed back exactly."""
    endings: tuple[str, ...] = ()
    """The markers with which the template closes a turn."""

    def state_after(self, prompt: str) -> ReasoningState:
        def ends_with(markup: str) -> bool:
            return bool(markup.strip()) and prompt.rstrip().endswith(markup.strip())

        if not self.reasons:
            return ReasoningState.UNSUPPORTED
        if ends_with(self.reasoning.opener):
            return ReasoningState.BEGUN
        # Where a turn is a series of messages, reasoning is closed by the next one's header.
        if not ends_with(self.header) and any(
            map(ends_with, (self.reasoning.closer, self.declined))
        ):
            return ReasoningState.OVER
        return ReasoningState.POSSIBLE

    def before_content(self, state: ReasoningState) -> str:
        """What must follow a prompt for the next text to be content."""
        closer = self.reasoning.closer if state is ReasoningState.BEGUN else ""
        return closer + self.content.opener

    def turn_so_far(self, state: ReasoningState, reasoning: str, text: str) -> str:
        """What must follow a prompt for a model to go on from this reasoning and content."""
        if reasoning and state is not ReasoningState.BEGUN:
            reasoning, state = self.reasoning.opener + reasoning, ReasoningState.BEGUN
        return reasoning + (self.before_content(state) + text if text else "")

    def texts(self) -> Iterator[str]:
        """All that can stand inside a turn."""
        around = [self.reasoning, self.content]
        if calls := self.calls:
            yield from (*calls.openers, calls.after_content, calls.separator or "", calls.closer)
            if tagged := calls.tagged:
                yield from (tagged.before_key, tagged.separator)
                around += [*tagged.values.values(), tagged.escaped]
        for delimiters in around:
            yield from (delimiters.opener, delimiters.closer)
