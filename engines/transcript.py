"""What a client has been sent so far, and how another engine can carry on from there."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import TypeAlias

from msgspec import structs

from engines.messages import Delta, Finish, Generation, Usage
from engines.worker.stops import Stops

Events: TypeAlias = AsyncGenerator[Delta | Finish, None]


class Diverged(Exception):
    """An answer that was written again is not the one that had been sent."""


def is_constrained(request: Generation) -> bool:
    """A second engine would start the grammar from its beginning, not from the middle."""
    must_call = request.body.get("tool_choice", "auto") not in ("auto", "none")
    return must_call or request.constraint is not None


def is_continuable(request: Generation) -> bool:
    """True if nothing that it asks for would be lost where its answer is cut and continued."""
    body = request.body
    if "stop" in body and "logprobs" in body:  # Engines hold text back, but not its logprobs.
        return False
    return not (is_constrained(request) or _echoes(request) or isinstance(body.get("prompt"), list))


def _echoes(request: Generation) -> bool:
    return request.kind == "completion" and "echo" in request.body


class Transcript:
    def __init__(self, request: Generation, estimated_prompt_tokens: int) -> None:
        self.request = request
        self._estimated_prompt_tokens = estimated_prompt_tokens
        self.clear()

    def clear(self) -> None:
        """The answer begins again."""
        self.tokens = 0
        """Estimated as one for each delta, until an engine has counted them."""
        self._pieces: list[str] = []
        self._reasoning: list[str] = []
        self._reasoning_tokens = 0
        self._dropped_tokens = 0
        self._called_tools = False
        self._last_wordless = -1
        self._prefix_tokens = 0
        self._inherited_tokens = 0
        self._counted: Usage | None = None

    def add(self, delta: Delta) -> None:
        self.tokens += 1
        if delta.text:
            self._pieces.append(delta.text)
        elif not delta.reasoning:
            self._last_wordless = self.tokens
        if delta.reasoning:
            self._reasoning_tokens += 1
            self._reasoning.append(delta.reasoning)
        if delta.tool_calls:
            self._called_tools = True

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

    @property
    def obstacle(self) -> str | None:
        """Why an answer that has begun cannot be continued, if it cannot."""
        if self._called_tools:
            return "it was inside a tool call"
        if not (self._pieces or self._reasoning):
            return "it had sent logprobs, and none of their text"
        if _echoes(self.request):
            return "it echoes its prompt"
        return "its output is constrained" if is_constrained(self.request) else None

    @property
    def ends_cleanly(self) -> bool:
        """False after the logprob of half a character, or what could begin a stop string."""
        text, stops = self.text, Stops(self.request.body.get("stop", ()))
        return self._last_wordless != self.tokens and stops.feed(text) == text

    @property
    def ends_in_space(self) -> bool:
        pieces = self._pieces or self._reasoning
        return bool(pieces) and pieces[-1][-1].isspace()

    def drop_reasoning(self) -> None:
        """For an engine that can only be given the text. The reasoning still counts as written."""
        self._dropped_tokens = self._reasoning_tokens
        self._reasoning.clear()

    @property
    def with_prefix(self) -> Generation:
        prefix = self.request.prefix + self.text
        return structs.replace(self.request, prefix=prefix, reasoning=self.reasoning)

    async def skipping_sent(self, events: Events, working: Callable[[], None]) -> Events:
        """What is new in an answer that is written again. Raises `Diverged` if the rest differs.

        `working` is called for each token that is skipped, so that no one takes it for a stall.
        """
        text, reasoning = self.text, self.reasoning
        self._prefix_tokens = self._inherited_tokens = 0
        async with aclosing(events):
            async for event in events:
                if not (text or reasoning):
                    yield event
                    continue
                if isinstance(event, Finish) or event.tool_calls:
                    raise Diverged
                text, new_text = _without_shared_start(text, event.text)
                reasoning, new_reasoning = _without_shared_start(reasoning, event.reasoning)
                if not (new_text or new_reasoning):
                    working()
                elif text or reasoning or event.logprobs:
                    raise Diverged
                else:
                    yield Delta(new_text, new_reasoning)

    def remainder(self, prefix_tokens: int | None) -> Generation | None:
        """The request for the rest, or `None` if the budget is spent.

        `prefix_tokens` is the length of the text sent, if the next engine could count it.
        """
        if prefix_tokens:
            self.tokens = prefix_tokens + self._dropped_tokens
        self._prefix_tokens = self.tokens - self._dropped_tokens
        self._inherited_tokens = self.tokens
        rest = self.with_prefix
        if (budget := rest.body.get("max_tokens")) is None:
            return rest
        if budget <= self.tokens:
            self.tokens = budget
            return None
        return structs.replace(rest, body=rest.body | {"max_tokens": budget - self.tokens})

    def has_budget_after(self, usage: Usage) -> bool:
        """True if `max_tokens` is not what ended the answer with the engine that counted this."""
        budget = self.request.body.get("max_tokens")
        return budget is None or self._inherited_tokens + usage.completion_tokens < budget

    @property
    def usage(self) -> Usage:
        """Exact once settled by an engine that counts; until then, an estimate."""
        return self._counted or Usage(
            self._estimated_prompt_tokens, self.tokens, 0, min(self._reasoning_tokens, self.tokens)
        )

    def settle(self, finish: Finish) -> Finish:
        """Give the usage of the whole answer. The last engine counted the prefix as prompt.

        Most engines do not count reasoning apart, but they send a delta for each token of it.
        """
        self._counted = usage = finish.usage
        uncounted_reasoning = usage and self._reasoning_tokens and not usage.reasoning_tokens
        if usage and not (self._inherited_tokens or uncounted_reasoning):
            return finish
        if usage:
            prompt_tokens = max(1, usage.prompt_tokens - self._prefix_tokens)
            output_tokens = usage.completion_tokens + self._inherited_tokens
            cached_tokens = min(usage.cached_tokens, prompt_tokens)
            reasoning_tokens = min(self._reasoning_tokens, output_tokens)
            self._counted = Usage(prompt_tokens, output_tokens, cached_tokens, reasoning_tokens)
        return structs.replace(finish, usage=self.usage)


def _without_shared_start(sent: str, written: str) -> tuple[str, str]:
    """One of the two must begin with the other."""
    shared = min(len(sent), len(written))
    if sent[:shared] != written[:shared]:
        raise Diverged
    return sent[shared:], written[shared:]
