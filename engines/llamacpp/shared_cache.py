"""Keeps answers whole when a llama-server's slots share one KV cache.

When that cache fills, llama-server fails every request in it. Most answers end long before their
limit, so requests are let in on their likely length, and one that the engine then fails is
continued once there is room for all that it could write. While the cache could fill, whatever could
not be continued from, such as half a tool call, is withheld until its answer is whole.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass

from engines.errors import EngineError, Fault
from engines.http import Events, plain
from engines.messages import Delta, Finish, Generation
from engines.transcript import Transcript, is_constrained

_FULL = "Context size has been exceeded"
# In public traces of chat and coding traffic, over nine answers in ten are shorter than this.
_LIKELY_ANSWER_TOKENS = 1024


@dataclass(eq=False)
class _Claim:
    """One attempt's share of the cache."""

    request: Generation
    counted: bool = False
    prompt_tokens: int | None = None
    """`None` until it is counted, and always for a prompt with images."""
    written_tokens: int = 0
    must_not_fail: bool = False
    running: bool = False
    at_risk: bool = False
    """The cache could have filled while it ran, so a failure may be on its way."""


class SharedCache:
    def __init__(
        self,
        tokens: int,
        stream: Callable[[Generation], Events],
        count_tokens: Callable[[Generation], Awaitable[int | None]],
        *,
        continues_text: bool,
        continues_reasoning: bool,
    ) -> None:
        self.withheld_tokens = 0
        self._tokens = tokens
        self._stream, self._count_tokens = stream, count_tokens
        self._continues_text, self._continues_reasoning = continues_text, continues_reasoning
        self._claims: list[_Claim] = []
        """In order of arrival."""
        self._changed = asyncio.Event()

    async def generate(self, request: Generation) -> Events:
        transcript = Transcript(request, 0)
        claim = _Claim(request)
        self._claims.append(claim)
        try:
            while True:
                await self._admit(claim)
                try:
                    async with aclosing(self._attempt(claim)) as events:
                        async for event in events:
                            if isinstance(event, Finish):
                                yield transcript.settle(event) if event.usage else event
                            else:
                                transcript.add(event)
                                yield event
                    return
                except Fault as error:
                    if _FULL not in str(error) or claim.must_not_fail:
                        raise
                claim.running, claim.at_risk, claim.must_not_fail = False, False, True
                self._mark_risk()
                if not await self._resume(claim, transcript):
                    yield transcript.settle(Finish("length"))
                    return
        finally:
            self._claims.remove(claim)
            self._mark_risk()

    async def _admit(self, claim: _Claim) -> None:
        while True:
            others = [other for other in self._claims if other.running]
            # A request that runs alone always fits, so its tokens are not counted.
            if others and (uncounted := [c for c in (*others, claim) if not c.counted]):
                await asyncio.gather(*map(self._count, uncounted))
            elif claim is next(c for c in self._claims if not c.running) and self._has_room(
                [*others, claim]
            ):
                claim.running = True
                self._mark_risk()
                return
            else:
                await self._changed.wait()

    async def _attempt(self, claim: _Claim) -> Events:
        withheld: list[Delta] = []
        continuable = self._can_continue(claim.request)
        async with aclosing(self._stream(claim.request)) as events:
            async for event in events:
                if isinstance(event, Delta):
                    claim.written_tokens += 1
                    continuable = continuable and not (
                        event.tool_calls or (event.reasoning and not self._continues_reasoning)
                    )
                    if withheld or not all(each.running for each in self._claims):
                        self.withheld_tokens += 1
                    if not continuable and claim.at_risk:
                        withheld.append(event)
                        continue
                    claim.must_not_fail |= not continuable
                for delta in withheld:
                    yield delta
                withheld.clear()
                yield event

    async def _resume(self, claim: _Claim, transcript: Transcript) -> bool:
        """Point the claim at the rest of the answer. False if nothing is left to write."""
        if not transcript.tokens:
            claim.written_tokens = 0
            return True
        before = await self._count_tokens(transcript.request)
        after = await self._count_tokens(transcript.with_prefix)
        if rest := transcript.remainder(max(0, after - before) if before and after else None):
            claim.request, claim.prompt_tokens, claim.written_tokens = rest, after, 0
        return rest is not None and (after or 0) < self._tokens

    async def _count(self, claim: _Claim) -> None:
        try:
            claim.prompt_tokens = await self._count_tokens(claim.request)
        except EngineError:
            claim.prompt_tokens = 0  # The engine will refuse it too, to its own client.
        claim.counted = True

    def _can_continue(self, request: Generation) -> bool:
        if is_constrained(request):
            return False
        if request.kind == "chat":
            return self._continues_text
        return isinstance(plain(request.body["prompt"]), str)

    def _has_room(self, claims: list[_Claim]) -> bool:
        if not self._could_fill(claims):
            return True
        likely = sum(map(self._likely_tokens, claims))
        return likely <= self._tokens and not any(claim.must_not_fail for claim in claims)

    def _could_fill(self, claims: list[_Claim]) -> bool:
        return len(claims) > 1 and sum(map(self._most_tokens, claims)) > self._tokens

    def _most_tokens(self, claim: _Claim) -> int:
        limit: int | None = claim.request.body.get("max_tokens")
        if claim.prompt_tokens is None or limit is None:
            return self._tokens
        return claim.prompt_tokens + limit

    def _likely_tokens(self, claim: _Claim) -> int:
        prompt_tokens = self._tokens // 4 if claim.prompt_tokens is None else claim.prompt_tokens
        likely = prompt_tokens + claim.written_tokens + _LIKELY_ANSWER_TOKENS
        return min(likely, self._most_tokens(claim))

    def _mark_risk(self) -> None:
        if self._could_fill(running := [claim for claim in self._claims if claim.running]):
            for claim in running:
                claim.at_risk = True
        self._changed.set()
        self._changed.clear()
