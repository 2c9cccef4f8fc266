"""Gets from any engine an answer that fits its constraint, and calls that fit strict tools."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any, TypeAlias

from msgspec.structs import replace

from engines.constraints.check import check_for
from engines.constraints.cut_grammar import problem_of_cut
from engines.errors import Fault, Refused
from engines.messages import (
    Constraint,
    Delta,
    Finish,
    Generation,
    GrammarConstraint,
    SchemaConstraint,
    ToolCallDelta,
    Usage,
)
from engines.offload import compute

Events: TypeAlias = AsyncGenerator[Delta | Finish, None]

# Models announce a call in a sentence or two. One that has written more than this is answering.
_ANNOUNCEMENT_CHARACTERS = 600


def checked(
    generate: Callable[[Generation], Events], request: Generation, working: Callable[[], None]
) -> Events:
    """Like `generate`, but raises `Refused` in place of the finish of an answer that does not fit.

    `working` is called for each token that is held back, so that no one takes it for a stall.
    """
    return _CheckedAnswer(generate, working).events(request)


class _CheckedAnswer:
    def __init__(
        self, generate: Callable[[Generation], Events], working: Callable[[], None]
    ) -> None:
        self._generate, self._working = generate, working

    async def events(self, request: Generation) -> Events:
        constraint = request.constraint
        has_check = constraint is not None and await compute(_has_check, constraint)
        may_call = "tools" in request.body and request.body.get("tool_choice", "auto") == "auto"
        if may_call and constraint:
            events = self._call_or_answer(request)
        else:
            events = self._generate(request)
        if request.strict_tools and "tools" in request.body:
            events = self._strict_calls(events, request, may_redo=may_call)

        pieces, called = [request.prefix], False
        async with aclosing(events):
            async for event in events:
                if isinstance(event, Delta):
                    pieces.append(event.text)
                    called = called or bool(event.tool_calls)
                elif has_check and event.reason == "stop" and not called:
                    problem = await compute(_problem, constraint, "".join(pieces))
                    if problem:
                        raise _misfit(f"The answer {problem}", event)
                elif event.reason == "stop" and not called:
                    await _check_if_cut(request, "".join(pieces), event)
                yield event

    async def _call_or_answer(self, request: Generation) -> Events:
        """Under a grammar, a model cannot write the markup of a call. So it first chooses freely.

        If it makes no call, its text is thrown away and it answers again under the grammar. By then
        the engine has the prompt cached.
        """
        characters = reasoning_tokens = 0
        called = False
        async with aclosing(self._generate(replace(request, constraint=None))) as events:
            async for event in events:
                if isinstance(event, Finish):
                    if called or (event.reason != "stop" and not characters):
                        yield event
                        return
                    break
                characters += len(event.text)
                reasoning_tokens += bool(event.reasoning)
                called = called or bool(event.tool_calls)
                if event.tool_calls or event.reasoning:
                    # Clients parse any text as the answer, even beside a call.
                    yield replace(event, text="", logprobs=())
                elif characters > _ANNOUNCEMENT_CHARACTERS and not called:
                    break
                else:
                    self._working()

        body: dict[str, Any] = request.body | {"tool_choice": "none"}
        if "max_tokens" in body:
            body["max_tokens"] = max(1, body["max_tokens"] - reasoning_tokens)
        async with aclosing(self._generate(replace(request, body=body))) as events:
            async for event in events:
                if isinstance(event, Finish) and event.usage:
                    yield replace(event, usage=_with_more(event.usage, reasoning_tokens))
                else:
                    yield event

    async def _strict_calls(self, events: Events, request: Generation, *, may_redo: bool) -> Events:
        """A call that the model chose to make is in its own markup, which engines hold loosely.

        So if `may_redo`, its arguments are held back until they are known to fit.
        """
        calls: dict[int, list[ToolCallDelta]] = {}
        first_held: int | None = None
        async with aclosing(events):
            async for event in events:
                if isinstance(event, Finish):
                    break
                passed = []
                for piece in event.tool_calls:
                    calls.setdefault(piece.index, []).append(piece)
                    if first_held is None and may_redo and piece.name in request.strict_tools:
                        first_held = piece.index
                        passed.append(replace(piece, arguments=""))
                    elif first_held is None or piece.index < first_held:
                        passed.append(piece)
                if passed or event.text or event.reasoning or event.logprobs:
                    yield replace(event, tool_calls=tuple(passed))
                else:
                    self._working()
            else:
                return

        whole = [replace(c[0], arguments="".join(p.arguments for p in c)) for c in calls.values()]
        if event.reason in ("tool_calls", "stop"):
            names = [call.name for call in whole]
            for at, call in enumerate(whole):
                # Asked again, a model could not tell which of two calls to one tool was meant.
                redo = may_redo and names.count(call.name) == 1
                whole[at] = await self._fitting(call, request, event, redo=redo)
        for call in whole:
            if call.index == first_held and call.arguments:
                yield Delta(tool_calls=(ToolCallDelta(call.index, arguments=call.arguments),))
            elif first_held is not None and call.index > first_held:
                yield Delta(tool_calls=(call,))
        yield event

    async def _fitting(
        self, call: ToolCallDelta, request: Generation, finish: Finish, *, redo: bool
    ) -> ToolCallDelta:
        schema = request.strict_tools.get(call.name or "")
        if schema is None or not (problem := await compute(_call_problem, schema, call.arguments)):
            return call
        if not redo:
            raise _misfit(f"The call to `{call.name}` {problem}", finish)
        # A call that is demanded is written as JSON, under a grammar for the whole schema.
        choice = {"type": "function", "function": {"name": call.name}}
        body = request.body | {"tool_choice": choice}
        again = replace(request, body=body, prefix="", constraint=None)
        pieces: list[str] = []
        async with aclosing(self._generate(again)) as events:
            async for event in events:
                self._working()
                if isinstance(event, Finish):
                    call = replace(call, arguments="".join(pieces))
                    return await self._fitting(call, request, event, redo=False)
                pieces += [piece.arguments for piece in event.tool_calls if piece.index == 0]
        raise Fault("The engine's stream ended before its answer did.")


async def _check_if_cut(request: Generation, text: str, finish: Finish) -> None:
    grammar, cut = request.constraint, finish.stop is not None
    may_be_cut = request.body.get("stop") or request.body.get("stop_token_ids")
    if not (may_be_cut and isinstance(grammar, GrammarConstraint)):
        return
    if problem := await asyncio.to_thread(problem_of_cut, grammar, text, surely_cut=cut):
        raise Refused(f"The answer {problem}.")


def _has_check(constraint: Constraint) -> bool:
    """A check cannot leave the process that compiled it, so it is made again for the answer."""
    return check_for(constraint) is not None


def _problem(constraint: Constraint, text: str) -> str | None:
    return check(text) if (check := check_for(constraint)) else None


def _call_problem(schema: dict[str, Any], arguments: str) -> str | None:
    try:
        check = check_for(SchemaConstraint(schema))
    except Refused:  # A schema that is not valid has nothing to say of a call.
        return None
    return check(arguments) if check else None


def _with_more(usage: Usage, reasoning_tokens: int) -> Usage:
    """Where the engine counts no reasoning, the transcript does, and it has seen it all."""
    return replace(
        usage,
        completion_tokens=usage.completion_tokens + reasoning_tokens,
        reasoning_tokens=usage.reasoning_tokens and usage.reasoning_tokens + reasoning_tokens,
    )


def _misfit(problem: str, finish: Finish) -> Refused:
    if finish.stop is not None:
        return Refused(f"{problem}, because one of `stop` cut it short. Leave that out.")
    if finish.reason == "length":
        return Refused(f"{problem}, because it ran out of tokens. Raise `max_tokens`.")
    return Refused(
        f"{problem}, which the engine could not enforce as it wrote. State that rule in the prompt "
        'and try again. A schema that comes with `"strict": false` is not checked.'
    )
