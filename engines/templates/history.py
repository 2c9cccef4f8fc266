"""Reshapes a history so that a template takes it, without losing any of its text.

Each repair decides by what came before a message, not by later turns. So as a conversation
grows, the start of its prompt stays the same, and stays in the engine's cache.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from enum import Flag, auto
from functools import partial
from itertools import groupby, pairwise
from typing import Any, TypeAlias

Message: TypeAlias = dict[str, Any]
"""In OpenAI's form, with content that is a string or a list of parts. Never changed in place."""
Messages: TypeAlias = list[Message]

MEDIA = {"image_url": "image", "video_url": "video", "audio_url": "audio", "input_audio": "audio"}
"""The kind of medium in each type of part."""

# What stands in for a turn that a template insists on.
_FILLERS = {"user": "...", "assistant": "OK."}
_NO_RESULT = "[This call was not answered.]"
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")  # The one form that Mistral's templates take.


class Repair(Flag):
    """A change to a history that some templates need."""

    NONE = 0
    ADD_REASONING = auto()
    """Every answer has a reasoning field, if only an empty one."""
    JOIN_SYSTEM = auto()
    """The leading system messages become one."""
    LATER_SYSTEM_AS_USER = auto()
    """A later system message is the user's. Moved to the top, it would void the cached prompt."""
    SYSTEM_AS_USER = auto()
    JOIN_USER = auto()
    JOIN_ASSISTANT = auto()
    FILL_EMPTY = auto()
    SOME_USER = auto()
    """`USER_FIRST`, but only until the user speaks, when the cached prompt is lost once."""
    USER_FIRST = auto()
    USER_LAST = auto()
    SHORTEN_IDS = auto()
    NAME_RESULTS = auto()
    ONE_CALL = auto()
    """Each call has a message of its own, followed by its result."""
    TEXT_BEFORE_CALLS = auto()
    """What an assistant says beside its calls is a message of its own."""
    ANSWER_RESULTS = auto()
    """The assistant speaks between a result and the user's next message."""
    PAIR_RESULTS = auto()
    """Results directly follow their calls, in order, and a result without a call is the user's."""
    ANSWER_CALLS = auto()
    """A call without a result gets a note that says so."""
    CALLS_AS_TEXT = auto()
    ONE_MESSAGE = auto()
    """The whole history is written out in one message from the user."""


def note_for(kind: str) -> str:
    """What a model reads in place of an image, a file or the like."""
    return f"[{kind.capitalize()} left out: it cannot be read here.]"


def reshape(messages: Messages, repairs: Repair) -> Messages:
    """A history that needs none of these repairs comes back equal to what it was."""
    for causes, step in _STEPS:
        if causes & repairs:
            messages = list(step(messages))
    return messages


def parts_of(message: Message) -> list[dict[str, Any]]:
    content = message["content"]
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    return list(content)


def content_of(parts: list[dict[str, Any]], separator: str = "\n") -> str | list[dict[str, Any]]:
    """Many templates take only a string, so a list is kept only for media.

    Neighbouring texts are joined even then, lest a template run them into a control token.
    """
    joined: list[dict[str, Any]] = []
    for is_text, run in groupby(parts, key=lambda part: part["type"] == "text"):
        if is_text:
            joined.append({"type": "text", "text": separator.join(part["text"] for part in run)})
        else:
            joined += run
    has_media = any(part["type"] != "text" for part in joined)
    return joined if has_media else "".join(part["text"] for part in joined)


def _filler(role: str) -> Message:
    return {"role": role, "content": _FILLERS[role]}


def _calls(message: Message) -> list[dict[str, Any]]:
    return message.get("tool_calls") or []


def _headed(role: str, heading: str, message: Message) -> Message:
    parts = [{"type": "text", "text": heading}, *parts_of(message)]
    return {"role": role, "content": content_of(parts)}


def _result_as_text(result: Message) -> Message:
    return _headed("user", f"[Result of {result.get('name') or 'a tool call'}]", result)


def _name_results(messages: Messages) -> Iterator[Message]:
    names: dict[str, str] = {}
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in _calls(message)}
        if message["role"] == "tool" and not message.get("name"):
            message = message | {"name": names.get(message["tool_call_id"], "tool")}
        yield message


def _pair_results(messages: Messages) -> Iterator[Message]:
    """A result counts for its call until the assistant has spoken again."""
    for turn in _split_before(messages, "assistant"):
        calls = _calls(turn[0])
        places: dict[str, list[int]] = {}
        for place, call in reversed(list(enumerate(calls))):  # Some clients use one id for all.
            places.setdefault(call["id"], []).append(place)
        results: dict[int, Message] = {}
        others = []
        for message in turn:
            if message["role"] != "tool":
                others.append(message)
            elif free := places.get(message["tool_call_id"]):
                results[free.pop()] = message
            else:
                others.append(_result_as_text(message))
        yield others[0]
        yield from (results[place] for place in sorted(results))
        yield from others[1:]


def _split_before(messages: Messages, role: str) -> Iterator[Messages]:
    starts = [i for i, message in enumerate(messages) if message["role"] == role or not i]
    return (messages[start:end] for start, end in pairwise([*starts, len(messages)]))


def _with_results(messages: Messages) -> Iterator[tuple[Message, list[Message | None]]]:
    """Each message but the results, with what answers each of its calls. They must be paired."""
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        results: list[Message | None] = []
        for call in _calls(message):
            answered = at < len(messages) and messages[at].get("tool_call_id") == call["id"]
            results.append(messages[at] if answered else None)
            at += answered
        yield message, results


def _answer_calls(messages: Messages) -> Iterator[Message]:
    for message, results in _with_results(messages):
        yield message
        for call, result in zip(_calls(message), results, strict=True):
            yield result or {"role": "tool", "tool_call_id": call["id"], "content": _NO_RESULT}


def _one_call(messages: Messages) -> Iterator[Message]:
    for message, results in _with_results(messages):
        if not results:
            yield message
        for call, result in zip(_calls(message), results, strict=True):
            yield message | {"tool_calls": [call]}
            if result:
                yield result
            message = {"role": "assistant", "content": ""}


def _calls_as_text(messages: Messages) -> Iterator[Message]:
    for message in _name_results(messages):
        if message["role"] == "tool":
            message = _result_as_text(message)
        elif calls := _calls(message):
            parts = parts_of(message) + [
                {"type": "text", "text": "[Called {name} with {arguments}]".format_map(function)}
                for function in (call["function"] for call in calls)
            ]
            message = _without(message, "tool_calls") | {"content": content_of(parts)}
        yield message


def _without(message: Message, name: str) -> Message:
    return {key: value for key, value in message.items() if key != name}


def _text_before_calls(messages: Messages) -> Iterator[Message]:
    """The reasoning stays with the calls, where templates show it until the turn is over."""
    for message in messages:
        if _calls(message) and message["content"]:
            yield {"role": "assistant", "content": message["content"]}
            message = message | {"content": ""}
        yield message


def _shorten_ids(messages: Messages) -> Iterator[Message]:
    def short(id: str) -> str:
        return id if _SHORT_ID.fullmatch(id) else hashlib.sha256(id.encode()).hexdigest()[:9]

    for message in messages:
        if message["role"] == "tool":
            message = message | {"tool_call_id": short(message["tool_call_id"])}
        elif calls := _calls(message):
            message = message | {"tool_calls": [call | {"id": short(call["id"])} for call in calls]}
        yield message


def _system_as_user(messages: Messages, *, leading: bool) -> Iterator[Message]:
    begun = leading
    for message in messages:
        begun = begun or message["role"] != "system"
        yield message | {"role": "user"} if begun and message["role"] == "system" else message


def _join(messages: Messages, *, role: str) -> Iterator[Message]:
    for speaker, group in groupby(messages, key=lambda message: message["role"]):
        run = list(group)
        yield from [_joined(run)] if speaker == role and len(run) > 1 else run


def _joined(run: Messages) -> Message:
    joined = {key: value for message in run for key, value in message.items()}
    joined["content"] = content_of([part for each in run for part in parts_of(each)], "\n\n")
    if calls := [call for message in run for call in _calls(message)]:
        joined["tool_calls"] = calls
    if thoughts := [each["reasoning"] for each in run if each.get("reasoning")]:
        joined["reasoning"] = joined["reasoning_content"] = "\n\n".join(thoughts)
    return joined


def _fill_between(messages: Messages, *, roles: tuple[str, str], filler: str) -> Iterator[Message]:
    yield messages[0]
    for before, message in pairwise(messages):
        if (before["role"], message["role"]) == roles:
            yield _filler(filler)
        yield message


def _fill_empty(messages: Messages) -> Iterator[Message]:
    for message in messages:
        is_empty = not (message["content"] or _calls(message))
        yield message | {"content": _FILLERS["user"]} if is_empty else message


def _user_first(messages: Messages) -> Messages:
    roles = [message["role"] for message in messages]
    first = next((at for at, role in enumerate(roles) if role != "system"), len(roles))
    if roles[first : first + 1] == ["user"]:
        return messages
    return [*messages[:first], _filler("user"), *messages[first:]]


def _some_user(messages: Messages) -> Messages:
    return messages if any(each["role"] == "user" for each in messages) else _user_first(messages)


def _user_last(messages: Messages) -> Messages:
    return [*messages, _filler("user")] if messages[-1]["role"] == "assistant" else messages


def _add_reasoning(messages: Messages) -> Iterator[Message]:
    empty = {"reasoning": "", "reasoning_content": ""}
    return (empty | message if message["role"] == "assistant" else message for message in messages)


def _one_message(messages: Messages) -> Messages:
    if [message["role"] for message in messages] == ["user"]:
        return messages
    headed = [_headed("user", f"[{each['role']}]", each) for each in _calls_as_text(messages)]
    return [_joined(headed)]


# In this order, no step makes a fault that an earlier one would have mended.
_STEPS: list[tuple[Repair, Callable[[Messages], Iterable[Message]]]] = [
    (Repair.ONE_MESSAGE, _one_message),
    (Repair.CALLS_AS_TEXT, _calls_as_text),
    (Repair.SYSTEM_AS_USER, partial(_system_as_user, leading=True)),
    (Repair.LATER_SYSTEM_AS_USER, partial(_system_as_user, leading=False)),
    (Repair.JOIN_ASSISTANT, partial(_join, role="assistant")),
    (Repair.PAIR_RESULTS | Repair.ANSWER_CALLS | Repair.ONE_CALL, _pair_results),
    (Repair.ANSWER_CALLS, _answer_calls),
    (Repair.ONE_CALL, _one_call),
    (Repair.TEXT_BEFORE_CALLS, _text_before_calls),
    (Repair.NAME_RESULTS, _name_results),
    (Repair.SHORTEN_IDS, _shorten_ids),
    (Repair.JOIN_SYSTEM, partial(_join, role="system")),
    (Repair.JOIN_USER, partial(_join, role="user")),
    (Repair.JOIN_ASSISTANT, partial(_fill_between, roles=("assistant",) * 2, filler="user")),
    (Repair.ANSWER_RESULTS, partial(_fill_between, roles=("tool", "user"), filler="assistant")),
    (Repair.FILL_EMPTY, _fill_empty),
    (Repair.SOME_USER, _some_user),
    (Repair.USER_FIRST, _user_first),
    (Repair.USER_LAST, _user_last),
    (Repair.ADD_REASONING, _add_reasoning),
]
