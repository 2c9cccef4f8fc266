"""Finds out which histories an engine's template accepts, by having the engine render some.

A template refuses a history if it fails on it, or leaves out any of its text. The engine does the
rendering because each has a Jinja and work-arounds of its own, and some use no template at all.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from engines.errors import EngineError, Outage
from engines.messages import Generation
from engines.templates.history import Message, Messages, Repair, reshape

Render: TypeAlias = Callable[[Generation], Awaitable[str | None]]

_TOOL = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "Looks up a word.",
        "parameters": {
            "type": "object",
            "properties": {"word": {"type": "string", "description": "The word."}},
            "required": ["word"],
        },
    },
}
_NO_SYSTEM = Repair.SYSTEM_AS_USER | Repair.JOIN_USER


class _Trial(NamedTuple):
    histories: Sequence[str]
    """Each has a word for each message: see `_sample`."""
    remedies: Sequence[Repair]
    """To be tried in order, if the template refuses any of the histories."""


_PLAIN_TRIALS = [
    _Trial(["user assistant user"], [Repair.ADD_REASONING, Repair.ONE_MESSAGE]),
    _Trial(["system user", "system user assistant user"], [_NO_SYSTEM]),
]
# A remedy is judged together with those before it, so the simplest faults come first.
_OTHER_TRIALS = [
    _Trial(["user user assistant user user"], [Repair.JOIN_USER]),
    _Trial(["system system user"], [Repair.JOIN_SYSTEM, _NO_SYSTEM]),
    _Trial(
        ["user system", "system user assistant system user assistant user"],
        [Repair.LATER_SYSTEM_AS_USER],
    ),
    _Trial(["user assistant assistant user"], [Repair.JOIN_ASSISTANT]),
    _Trial(["assistant user", "system assistant user"], [Repair.USER_FIRST]),
    _Trial(["system", "assistant"], [Repair.SOME_USER]),
    _Trial(["system user assistant"], [Repair.USER_LAST, _NO_SYSTEM]),
    _Trial(["system- user- assistant- user assistant user-"], [Repair.FILL_EMPTY]),
    _Trial(
        ["user call1 result1", "user call1 result1 call2 result2 assistant user"],
        [Repair.SHORTEN_IDS, Repair.NAME_RESULTS, Repair.CALLS_AS_TEXT],
    ),
    _Trial(["system user call1 result1"], [_NO_SYSTEM]),
    _Trial(["call1 result1 user"], [Repair.USER_FIRST]),
    _Trial(["user call12 result1 result2"], [Repair.ONE_CALL, Repair.CALLS_AS_TEXT]),
    _Trial(["user call1 result1 user assistant user"], [Repair.ANSWER_RESULTS]),
    _Trial(
        ["user saying1 result1", "user saying1 result1 saying2 result2 assistant user"],
        [Repair.TEXT_BEFORE_CALLS, Repair.CALLS_AS_TEXT],
    ),
    _Trial(["user assistant call1 result1 assistant user"], [Repair.JOIN_ASSISTANT]),
    _Trial(["user call1 result1 system"], [Repair.LATER_SYSTEM_AS_USER]),
    _Trial(
        ["user call1", "user call1 user call2 assistant user", "user call12 result2 user"],
        [Repair.ANSWER_CALLS, Repair.ANSWER_CALLS | Repair.USER_LAST],
    ),
    _Trial(
        [
            "result1 user result2 assistant result3 user",
            "user call1 user result1",
            "user call12 result2 result3 result1",
        ],
        [Repair.PAIR_RESULTS],
    ),
]


async def repairs_needed(render: Render, *, tools: bool, plain: bool) -> Repair | None:
    """What a template needs for all histories, or for plain ones. `None` if it cannot be asked.

    Templates differ with `tools`, and some models have a second template for them.
    """

    async def accepts(histories: Sequence[str], repairs: Repair) -> bool:
        for history in histories:
            messages, texts = _sample(history)
            body: dict[str, Any] = {"messages": reshape(messages, repairs)}
            if tools:
                body["tools"] = [_TOOL]
            try:
                prompt = await render(Generation("chat", body))
            except Outage:
                raise
            except EngineError:  # llama-server answers 500 for most errors in a template.
                return False
            if prompt is None or not all(text in prompt for text in texts):
                return False
        return True

    repairs = Repair.NONE
    if not await accepts(["user"], repairs):
        return None
    for histories, remedies in _PLAIN_TRIALS if plain else _PLAIN_TRIALS + _OTHER_TRIALS:
        for remedy in (Repair.NONE, *remedies):
            if await accepts(histories, repairs | remedy):
                repairs |= remedy
                break
    return repairs


def _sample(history: str) -> tuple[Messages, list[str]]:
    """The messages that a history's words stand for, and the texts that a prompt must show.

    A role is a message of text, or an empty one if a dash follows. `call12` makes the calls 1 and
    2, `saying1` makes call 1 with reasoning and text beside it, and `result1` answers call 1.
    """
    texts: list[str] = []

    def fresh() -> str:
        texts.append(f"Sample{len(texts)}x")
        return texts[-1]

    def message(word: str) -> Message:
        kind = word.rstrip("-0123456789")
        ids = [f"call_{digit * 24}" for digit in word[len(kind) :]]
        if kind == "result":
            return {"role": "tool", "tool_call_id": ids[0], "content": fresh()}
        if kind not in ("call", "saying"):
            return {"role": kind, "content": "" if word.endswith("-") else fresh()}
        functions = [{"name": "look_up", "arguments": f'{{"word":"{fresh()}"}}'} for _ in ids]
        calls = [
            {"id": id, "type": "function", "function": function}
            for id, function in zip(ids, functions, strict=True)
        ]
        said = {"content": ""}
        if kind == "saying":
            said = {"content": fresh(), "reasoning": "Hmm.", "reasoning_content": "Hmm."}
        return {"role": "assistant", "tool_calls": calls, **said}

    return [message(word) for word in history.split()], texts
