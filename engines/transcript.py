"""What a client has been sent so far, and how another engine can carry on from there."""

from msgspec import structs

from engines.messages import Delta, Finish, Generation, Usage


def is_constrained(request: Generation) -> bool:
    """A second engine would start the grammar from its beginning, not from the middle."""
    must_call = request.body.get("tool_choice", "auto") not in ("auto", "none")
    return must_call or request.constraint is not None


class Transcript:
    def __init__(
        self, request: Generation, estimated_prompt_tokens: int, *, keeps_reasoning: bool = False
    ) -> None:
        """Without `keeps_reasoning`, the next engine is given the text alone."""
        self.request = request
        self.tokens = 0
        """Estimated as one for each delta, until an engine has counted them."""
        self._pieces: list[str] = []
        self._reasoning: list[str] | None = [] if keeps_reasoning else None
        self._reasoning_tokens = 0
        self._dropped_tokens = 0
        self._called_tools = False
        self._prefix_tokens = 0
        self._inherited_tokens = 0
        self._estimated_prompt_tokens = estimated_prompt_tokens
        self._counted: Usage | None = None

    def add(self, delta: Delta) -> None:
        self.tokens += 1
        if delta.text:
            self._pieces.append(delta.text)
        if delta.reasoning:
            self._reasoning_tokens += 1
            if self._reasoning is not None:
                self._reasoning.append(delta.reasoning)
            elif not delta.text:
                self._dropped_tokens += 1
        if delta.tool_calls:
            self._called_tools = True

    @property
    def obstacle(self) -> str | None:
        """Why an answer that has begun cannot be continued, if it cannot."""
        if self._called_tools:
            return "it was inside a tool call"
        if not (self._pieces or self._reasoning):
            return "it was still reasoning"
        return "its output is constrained" if is_constrained(self.request) else None

    @property
    def with_prefix(self) -> Generation:
        return structs.replace(
            self.request,
            prefix=self.request.prefix + "".join(self._pieces),
            reasoning="".join(self._reasoning or ()),
        )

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
