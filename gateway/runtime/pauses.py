"""Takes an answer off its engine part way, and gets the rest of it from the same or another.

Nothing here runs for an answer that is never interrupted. The work that an engine had not yet sent
is thrown away, so the transcript is all that there is to carry over.
"""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress
from time import monotonic

from engines.errors import ContextOverflow, EngineError, Refused
from engines.messages import Delta, Finish, Generation
from engines.transcript import Diverged, Events, Transcript
from gateway.runtime.events import Paused, Resumed
from gateway.runtime.failover import CannotContinue
from gateway.runtime.prompts import Prompter
from gateway.runtime.request import Answer, Attempt, Job
from gateway.scheduling.types import Reason, Sample

# A prompt that ends inside a word is tokenised as no model would write it. White space at its end
# may be trimmed by the template, and then written twice. So a pause waits this long for the end of
# a word: a few tokens, on all but the slowest engines.
WORD_SECONDS = 0.25


class PauseReached(Exception):
    """Ends an attempt that has been paused."""


class PendingPause:
    """A pause that waits for a good place in its answer."""

    def __init__(self, reason: Reason, transcript: Transcript) -> None:
        self.reason = reason
        self.reached = False
        self._transcript = transcript
        self._overdue = False

    def check(self, event: Delta | Finish) -> None:
        """Raise `PauseReached` if the answer should stop before this event."""
        if isinstance(event, Finish):
            return
        # A call could not be continued, so this is the last chance.
        if self.reached or event.tool_calls:
            raise PauseReached
        transcript = self._transcript
        word_ends = (event.text or event.reasoning).startswith(" ") and not transcript.ends_in_space
        if (word_ends or self._overdue) and transcript.ends_cleanly:
            raise PauseReached

    async def stop(self, attempt: Attempt, *, keeps_text: bool) -> bool:
        """See that the attempt ends. True if it was ended here, since it waits for its client."""
        attempt.pause, attempt.needs_attention = self, True
        if keeps_text:
            await asyncio.sleep(WORD_SECONDS)
        self._overdue = True
        if keeps_text and not self._transcript.ends_cleanly:
            return False
        if attempt.watch.waiting_since is not None or attempt.events is None:
            attempt.watch.interrupt(PauseReached())
            return False
        self.reached = True
        await attempt.events.aclose()
        return True


async def can_go_on(transcript: Transcript, engine: Prompter) -> bool:
    """True if the engine that is writing an answer could continue it, so that one surely can."""
    with suppress(EngineError):
        if not transcript.obstacle and await engine.can_continue(transcript.with_prefix):
            return not transcript.obstacle  # A call may have begun meanwhile.
    return False


def sample_of(answer: Answer, attempt: Attempt, earlier_tokens: int) -> Sample | None:
    """What a paused attempt has added. No engine has counted it, so no speed is learnt."""
    if answer.begins_again or attempt.first_event is None:
        return None
    return Sample(
        prompt_tokens=attempt.watch.prompt_tokens,
        cached_tokens=0,
        output_tokens=max(1, answer.transcript.tokens - earlier_tokens),
        first_token_seconds=attempt.first_event - attempt.began,
        total_seconds=0.0,
    )


def paused_event(job: Job, answer: Answer, attempt: Attempt) -> Paused:
    assert attempt.pause
    spec = attempt.replica.spec
    return Paused(
        id=job.id,
        model=spec.model,
        variant=spec.variant,
        engine=spec.engine,
        reason=attempt.pause.reason,
        output_tokens=answer.transcript.tokens,
    )


def resumed_event(job: Job, answer: Answer, attempt: Attempt) -> Resumed:
    assert answer.paused_on and answer.paused_at
    spec = attempt.replica.spec
    return Resumed(
        id=job.id,
        model=spec.model,
        variant=spec.variant,
        engine=spec.engine,
        source=answer.paused_on.spec.variant,
        seconds=monotonic() - answer.paused_at,
    )


async def rest_of(
    answer: Answer,
    attempt: Attempt,
    engine: Prompter,
    generate: Callable[[Generation], Events],
    context: int | None,
) -> Events:
    """The events that follow those in the transcript. `context` is this engine's."""
    transcript = answer.transcript
    if answer.seeded:
        # No engine can take up a sampler's state, so the seed must begin at the beginning.
        again = transcript.skipping_sent(generate(transcript.request), attempt.watch.listen)
        with suppress(Diverged):
            async with aclosing(again):
                async for event in again:
                    yield event
            return

    await _fit_transcript(answer, attempt, engine)
    before = await engine.count_tokens(transcript.request)
    after = await engine.count_tokens(transcript.with_prefix)
    rest = transcript.remainder(after - before if before and after and after > before else None)
    if rest is None:
        yield Finish("length")
        return
    shorter = context is not None and context < answer.longest_context
    try:
        async with aclosing(generate(rest)) as events:
            async for event in events:
                if shorter and isinstance(event, Finish) and _ran_out_of_context(transcript, event):
                    raise ContextOverflow("The answer has filled the context.", context=context)
                yield event
    except Refused as error:
        if (
            attempt.first_event
            or isinstance(error, ContextOverflow)
            or not _is_move(answer, attempt)
        ):
            raise
        raise CannotContinue from None  # The variant that it left had accepted the request.


def _is_move(answer: Answer, attempt: Attempt) -> bool:
    source = answer.paused_on
    return source is not None and source.spec.variant != attempt.replica.spec.variant


async def _fit_transcript(answer: Answer, attempt: Attempt, engine: Prompter) -> None:
    """A move by choice must lose nothing. After a failure, the text alone is better than none."""
    transcript, by_choice = answer.transcript, _is_move(answer, attempt)
    if (by_choice or transcript.reasoning) and not await engine.can_continue(
        transcript.with_prefix
    ):
        if by_choice or not transcript.text:
            raise CannotContinue
        transcript.drop_reasoning()


def _ran_out_of_context(transcript: Transcript, finish: Finish) -> bool:
    if finish.reason != "length" or finish.usage is None or transcript.obstacle:
        return False
    return transcript.has_budget_after(finish.usage)
