"""What a model writes before its answer, such as its reasoning, as llama-server's template has it.

llama-server holds a model to a `grammar` from its first token, so the grammar must allow for this.
"""

import re
from dataclasses import dataclass
from typing import Self

from engines.constraints.automata import PatternRecogniser, StepLimit, intersection
from engines.constraints.compiler import Gbnf
from engines.constraints.expressions import ANY_TEXT, Anchor, Concatenation, Lookahead, literal
from engines.constraints.gbnf import GbnfWriter, quoted

THOUGHT, ANSWER = "AThought", "AnAnswer"
_TAG = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")
_MAX_STEPS = 1_000_000


@dataclass(frozen=True)
class Preamble:
    opener: str = ""
    """What begins the reasoning, unless the prompt has begun it. With no reasoning, the answer."""
    closer: str = ""
    """What stands between the reasoning and the answer. Empty if there is no reasoning."""

    @classmethod
    def between(cls, prompt: str, continued: str) -> Self | None:
        """From a prompt, and the same with a `THOUGHT` and an `ANSWER` to be continued."""
        if not continued.endswith(ANSWER):
            return None
        before, thought, closer = continued.removesuffix(ANSWER).partition(THOUGHT)
        if not before.startswith(prompt.rstrip()):  # The prompt has closed the reasoning.
            return cls()
        opener = before.removeprefix(prompt if before.startswith(prompt) else prompt.rstrip())
        if not thought:
            return cls(opener)
        if not closer.strip() or prompt.rstrip().endswith(closer.strip()):
            return cls()
        return cls(opener, closer)

    @property
    def end_tag(self) -> str:
        """The part of the closer by which a model shows that it has finished reasoning."""
        tag = _TAG.match(closer := self.closer.strip())
        return tag[0] if tag else closer

    def before(self, answer: Gbnf) -> str:
        """The whole grammar."""
        writer = GbnfWriter("p")
        preamble = quoted(self.opener)
        if self.closer:
            tag = Concatenation((ANY_TEXT, literal(self.end_tag)))
            free = Concatenation((Anchor.START, Lookahead(tag, negated=True)))
            limit = StepLimit(_MAX_STEPS)
            thought = writer.automaton(intersection([PatternRecogniser(free, limit)], limit))
            preamble = f"{quoted(self.opener.strip())} {thought} {quoted(self.closer.lstrip())}"
            # A longer closer holds the header of the answer, which cannot be left out.
            if self.opener.strip() and self.end_tag == self.closer.strip():
                preamble = f"({preamble})?"
        return f"root ::= {preamble} {answer.start}\n{writer.rules()}{answer.rules}"
