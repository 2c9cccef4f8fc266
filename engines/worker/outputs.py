"""Turns one job's tokens into events."""

import codecs
from collections.abc import Iterator

import msgspec

from engines.errors import Fault, Unenforceable
from engines.messages import LEAST_LOGPROB, Delta, Finish, FinishReason, Logprob, Usage
from engines.templates.parser import Parser
from engines.worker.driver import GenerationJob, Step, Token, Vocabulary
from engines.worker.stops import Stops


class OutputProcessor:
    def __init__(
        self,
        job: GenerationJob,
        vocabulary: Vocabulary,
        stops: Stops,
        parser: Parser,
        *,
        early_usage: bool = False,
    ) -> None:
        self.job = job
        self.tokens = 0
        self._vocabulary = vocabulary
        self._stops = stops
        self._parser = parser
        self._owes_usage = early_usage
        # A character can span tokens.
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._logprobs: list[Logprob] = []

    def read(self, step: Step) -> Iterator[Delta | Finish]:
        """The events that a step brings. There is nothing to read after a `Finish`."""
        if step.error is not None:
            raise Fault(f"The engine failed on this request: {step.error}")
        if self.job.constraint and self.job.constraint.error:
            raise Unenforceable(
                f"The constraint could not be enforced: {self.job.constraint.error}"
            )
        for token in step.tokens:
            self.tokens += 1
            if token.id in self.job.end_tokens:
                return (yield from self._finish("stop", step))
            yield from self._write(self._text_of(token), step)
            if self._stops.found is not None or self._parser.done:
                return (yield from self._finish("stop", step))
            if self.tokens == self.job.max_tokens:
                return (yield from self._finish("length", step))
        if step.ended:
            yield from self._finish("length", step)
        return None

    def _text_of(self, token: Token) -> str:
        piece = self._vocabulary.bytes_of(token.id)
        if token.id in self._vocabulary.control and not self._is_marker(piece):
            return ""
        if token.logprob is not None:
            others = [self._logprob(*other) for other in token.alternatives]
            self._logprobs.append(self._logprob(token.id, token.logprob, others))
        return self._decoder.decode(piece)

    def _is_marker(self, control: bytes) -> bool:
        """Control tokens are hidden, except those that the parser or a stop string looks for."""
        text = control.decode(errors="replace")
        return text in self._parser.control or text in self._stops.strings

    def _logprob(self, token: int, logprob: float, others: list[Logprob] | None = None) -> Logprob:
        piece = self._vocabulary.bytes_of(token)
        logprob = max(LEAST_LOGPROB, logprob)
        return Logprob(piece.decode(errors="replace"), logprob, list(piece), others or [])

    def _write(self, text: str, step: Step, end: FinishReason | None = None) -> Iterator[Delta]:
        last = end is not None
        text = self._stops.feed(text, last=last)
        cut_off = end == "length" or (last and self._stops.found is not None)
        delta = self._parser.feed(text, last=last, cut_off=cut_off)
        # Log probabilities wait for their text, and are dropped with a stop string's.
        if delta or (last and self._logprobs and self._stops.found is None):
            usage = self._usage(step) if self._owes_usage else None
            yield msgspec.structs.replace(
                delta or Delta(), logprobs=tuple(self._logprobs), usage=usage
            )
            self._logprobs.clear()
            self._owes_usage = False

    def _usage(self, step: Step) -> Usage:
        return Usage(len(self.job.prompt), self.tokens, step.cached_tokens)

    def _finish(self, reason: FinishReason, step: Step) -> Iterator[Delta | Finish]:
        # Half a character is left out: whoever continues this answer will write all of it.
        yield from self._write("", step, reason)
        if reason == "stop" and self._parser.calls:
            reason = "tool_calls"
        yield Finish(reason, self._usage(step), self._stops.found)
