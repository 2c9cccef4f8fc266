"""Holds a key to its budget of tokens, by charging each request while it runs.

A prompt is charged when it gets a slot, and an answer token by token. So requests that run at once
see each other's use, and nothing has to be set aside for an answer of unknown length.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from math import ceil
from time import time
from typing import TypeVar

from engines.messages import Delta, Usage
from gateway.config.units import TokenRate
from gateway.errors import Code, GatewayError
from gateway.runtime.events import Served
from gateway.runtime.key_store import Spent

E = TypeVar("E")

# The length of a prompt is an estimate until an engine has read it, so a near miss is let in.
_MARGIN_TOKENS = 64

CUT_SHORT = "The answer was cut short, as the key has used its budget of `tokens`."


class QuotaSpent(Exception):
    """Ends an answer in its middle."""

    def __init__(self, usage: Usage) -> None:
        self.usage = usage


def batch_tokens(longest_tokens: int, lengths: Sequence[int]) -> int:
    """An estimate for all of an encoder's inputs, from the one that routing has for the longest."""
    return longest_tokens * sum(lengths) // max([1, *lengths])


@dataclass
class Quota:
    """A period begins with the first token that is charged after the last period has ended."""

    name: str
    limit: TokenRate
    spent: Spent

    @property
    def renews_at(self) -> float | None:
        """Unix seconds, or `None` between periods."""
        end = self.spent.since + self.limit.seconds
        return end if time() < end else None

    @property
    def used_tokens(self) -> int:
        return self.spent.tokens if self.renews_at else 0

    def charge(self, tokens: int) -> None:
        """A negative number gives back what was overestimated."""
        if tokens > 0 and not self.renews_at:
            self.spent.since, self.spent.tokens = time(), 0
        self.spent.tokens = max(0, self.spent.tokens + tokens)

    def check(self, prompt_tokens: int) -> None:
        """Refuse a prompt that what is left does not cover."""
        left = self.limit.tokens - self.used_tokens
        if left > 0 and prompt_tokens <= left + _MARGIN_TOKENS:
            return
        budget, prompt = f"its budget of {self.limit}", f"a prompt of about {prompt_tokens:,}"
        if not (renews_at := self.renews_at) or prompt_tokens > self.limit.tokens + _MARGIN_TOKENS:
            raise self._refusal(f"cannot send {prompt} within {budget}. Shorten it", None)
        problem = f"has used {budget}"
        if left > 0:
            problem = f"has {left:,} left of {budget}, too few for {prompt}"
        when = f"{datetime.fromtimestamp(ceil(renews_at), UTC):%Y-%m-%d %H:%M:%S} UTC"
        raise self._refusal(f"{problem}. It renews at {when}. Wait until then", renews_at - time())

    def _refusal(self, problem: str, retry_seconds: float | None) -> GatewayError:
        message = f"The key '{self.name}' {problem}, or raise its `tokens` in server.api_keys."
        return GatewayError(
            Code.INSUFFICIENT_QUOTA, message, retry_seconds=retry_seconds, for_log=message
        )


class Meter:
    """What one request has been charged. Making it refuses a request that need not even queue."""

    def __init__(self, quota: Quota, estimated_prompt_tokens: int) -> None:
        quota.check(estimated_prompt_tokens)
        self.cut_short = False
        self._quota = quota
        self._prompt_tokens, self._output_tokens = estimated_prompt_tokens, 0
        self._counted: Usage | None = None
        self._charged_tokens = 0

    @property
    def usage(self) -> Usage:
        """So far, for an answer that the engine will not finish and count."""
        cached_tokens = self._counted.cached_tokens if self._counted else 0
        return Usage(self._prompt_tokens, self._output_tokens, cached_tokens)

    def start(self) -> None:
        """It has a slot. Others may have spent the quota while it waited."""
        if not self._charged_tokens:
            self._quota.check(self._prompt_tokens)
            self._charge_up_to(self._prompt_tokens)

    def counting(self, emit: Callable[[E], Awaitable[None]]) -> Callable[[E], Awaitable[None]]:
        """Like `emit`, but raises `QuotaSpent` in place of a token that cannot be paid for."""

        def counted(event: E) -> Awaitable[None]:
            if isinstance(event, Delta):
                if self._output_tokens and self._quota.used_tokens >= self._quota.limit.tokens:
                    self.cut_short = True
                    raise QuotaSpent(self.usage)
                self._add(event)
            return emit(event)

        return counted

    def settle(self, served: Served) -> None:
        """Put the final count in place of the estimates."""
        self._charge_up_to(served.prompt_tokens + served.output_tokens if served.ran else 0)

    def _add(self, delta: Delta) -> None:
        self._output_tokens += 1
        if usage := delta.usage:
            self._output_tokens = max(self._output_tokens, usage.completion_tokens)
            if not self._counted:  # An engine that continues an answer counts it as prompt.
                self._counted, self._prompt_tokens = usage, usage.prompt_tokens
        self._charge_up_to(self._prompt_tokens + self._output_tokens)

    def _charge_up_to(self, tokens: int) -> None:
        self._quota.charge(tokens - self._charged_tokens)
        self._charged_tokens = tokens
