"""Works out how a template writes tool calls, by comparing calls that differ in one thing."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from engines.templates.markup import (
    CALL_ID,
    INDEX,
    KEY,
    MARKER,
    NAME,
    CallMarkup,
    Delimiters,
    TaggedArguments,
    atoms,
    shared_end,
    shared_start,
)
from engines.templates.samples import ANSWER, IDS, NAMES, Message, assistant, tool_calls

_KEYS = ("zqKeyA", "zqKeyB")
_WORD, _NUMBER = "zqValue", 73914
_JSON = re.compile(rf'\{{\s*"{_KEYS[0]}"\s*:\s*"{_WORD}"\s*\}}')
# A value of each type, and how to find it in the markup around it.
_VALUES: Mapping[str, tuple[object, str]] = {
    "string": (_WORD, _WORD),
    "number": (_NUMBER, f"{_NUMBER}"),
    "boolean": (True, "[Tt]rue"),
    "null": (None, "null|None"),
    "array": ([_NUMBER], rf"\[\s*{_NUMBER}\s*\]"),
    "object": ({_WORD: _NUMBER}, rf"\{{[^{{]*{_NUMBER}\s*\}}"),
}
_NEEDS_ESCAPING = f"{_WORD}<&\n{_WORD}"


class _Unknown(Exception):
    """The markup is of no form that can be parsed."""


@dataclass(frozen=True)
class CallSamples:
    turn: Callable[[Message], str]
    """Renders a turn, and leaves out all before its content and its ending."""
    as_text: bool = False
    named_by_id: bool = False

    def message(self, *arguments: Mapping[str, Any], content: str = "") -> Message:
        named = [f"functions.{name}:{index}" for index, name in enumerate(NAMES)]
        calls = tool_calls(arguments, as_text=self.as_text, ids=named if self.named_by_id else IDS)
        return assistant(content) | {"tool_calls": calls}

    def one(self) -> str:
        return self.markup({_KEYS[0]: _WORD})

    def markup(self, *arguments: Mapping[str, Any], content: str = "") -> str:
        """The rendered calls, with placeholders for their names, ids and numbers."""
        text = self.turn(self.message(*arguments, content=content))
        text = re.sub("|".join(IDS), CALL_ID, re.sub("|".join(NAMES), NAME, text))
        return "".join(INDEX if atom in ("0", "1", "2") else atom for atom in atoms(text))


def candidates(turn: Callable[[Message], str]) -> Iterator[tuple[CallMarkup, CallSamples]]:
    """The forms that the template's calls may have, for each way of passing calls to it."""
    for named_by_id in (False, True):
        for as_text in (False, True):
            samples = CallSamples(turn, as_text, named_by_id)
            try:
                calls = _calls(samples)
            except _Unknown:
                continue
            yield replace(calls, arguments_as_text=as_text, named_by_id=named_by_id), samples


def _calls(samples: CallSamples) -> CallMarkup:
    arguments = {_KEYS[0]: _WORD}
    one = samples.one()
    if repr(arguments) in one:  # It was expecting a string.
        raise _Unknown
    if found := _JSON.search(one):
        opener, closer, tagged = one[: found.start()], one[found.end() :], None
    else:
        opener, closer, tagged = _tagged(samples)
    if NAME not in opener:
        raise _Unknown
    written = one[len(opener) : len(one) - len(closer)]
    two = samples.markup(arguments, arguments).split(written)
    separator = two[1] if len(two) == 3 and NAME in two[1] else None
    after_content = ""
    if opener.startswith(NAME):
        rest = samples.markup(arguments, content=ANSWER).partition(ANSWER)[2]
        after_content = rest.partition(written)[0] if NAME in rest else ""
    return CallMarkup(
        openers=(opener, *_reordered(opener)),
        after_content=after_content,
        separator=separator,
        closer=closer,
        tagged=tagged,
    )


def _reordered(opener: str) -> Iterator[str]:
    """If a header names the tool and then a channel, as gpt-oss's does, models swap the two."""
    if found := re.fullmatch(rf"( [^<]*{NAME})((?:{MARKER.pattern})\w+)(.*)", opener):
        yield found[2] + found[1] + found[3]


def _tagged(samples: CallSamples) -> tuple[str, str, TaggedArguments]:
    """What comes before the arguments and after them, and the markup of the arguments."""
    pattern = rf"(.*?){_KEYS[0]}(.*?){_WORD}(.*?){_KEYS[1]}.*?{_WORD}(.*)"
    if not (parts := re.fullmatch(pattern, samples.markup(dict.fromkeys(_KEYS, _WORD)), re.S)):
        raise _Unknown
    start, _, between, end = (re.sub("|".join(_KEYS), KEY, part) for part in parts.groups())
    empty = samples.markup({})
    opener = shared_start(start, empty)
    # A tag's end is a better place to cut than wherever the two happen to differ.
    if (cut := opener.find(">", max(opener.rfind(NAME), opener.rfind(INDEX)))) >= 0:
        opener = opener[: cut + 1]
    before_key = start[len(opener) :]
    closer = shared_end(end, empty[len(opener) :])
    after_value = end[: len(end) - len(closer)]
    before_key = shared_end(before_key, between[len(after_value) :])
    if not between.startswith(after_value) or not after_value.strip():
        raise _Unknown
    separator = between[len(after_value) : len(between) - len(before_key)]

    def around(value: object, written: str) -> Delimiters | None:
        text = samples.markup({_KEYS[0]: value, _KEYS[1]: _WORD}).partition(_KEYS[1])[0]
        found = re.search(rf"{_KEYS[0]}(.*)(?:{written})(.*)", text, re.S)
        if not found or not found[2].endswith(separator + before_key):
            return None
        after = found[2].removesuffix(separator + before_key)
        return Delimiters(found[1], after.replace(_KEYS[0], KEY))

    known = {kind: found for kind, sample in _VALUES.items() if (found := around(*sample))}
    if not all(kind in known and known[kind].opener.strip() for kind in ("string", "number")):
        raise _Unknown
    if known["number"] == known["string"] and (quote := known["number"].closer) in ("'", '"'):
        # The template quotes every value, and the model only its strings.
        unquoted = Delimiters(known["number"].opener.removesuffix(quote))
        known = dict.fromkeys(_VALUES, unquoted) | {"string": known["string"]}
    item = ""
    if "array" not in known:
        nested = samples.markup({_KEYS[0]: [_NUMBER]})
        tag = re.search(rf"(\w+){re.escape(known['number'].opener)}{_NUMBER}", nested)
        item = tag[1] if tag else ""
    backwards = samples.markup(dict.fromkeys(reversed(_KEYS), _WORD))
    tagged = TaggedArguments(
        before_key=before_key,
        separator=separator,
        values={kind: known.get(kind, known["number"]) for kind in _VALUES},
        escaped=around(_NEEDS_ESCAPING, re.escape(_NEEDS_ESCAPING)) or known["string"],
        sorted_keys=backwards.find(_KEYS[0]) < backwards.find(_KEYS[1]),
        item=item,
    )
    return start.removesuffix(before_key), closer, tagged
