"""Finds tool calls in what a model writes, which is less tidy than what its template prints."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import msgspec

from engines.messages import ToolCallDelta, new_call_id
from engines.templates.markup import CALL_ID, MARKER, NAME, CallMarkup, atoms
from engines.templates.scanner import AHEAD, ANY, Found, Pattern, Read, Scanner
from engines.templates.tagged import TaggedReader
from engines.templates.values import Schema

# The start of a call that is a JSON object, with its name and its arguments as members.
_OBJECT = re.compile(rf'\{{[^{{}}]*"(\w+)"\s*:\s*"{NAME}"[^{{}}]*"(\w+)"\s*:\s*$')
_BETWEEN_MEMBERS = re.compile(r"[\s,]+")
_STRAY = re.compile(r"[\s},;]+")
_OTHER_KEYS = ("type", "id")


@dataclass(frozen=True)
class Tools:
    """The calls to look for."""

    parameters: Mapping[str, Schema]
    """By the name of each tool."""
    parallel: bool = True


class CallPatterns:
    def __init__(self, calls: CallMarkup) -> None:
        self._calls = calls
        self.tagged = TaggedReader(calls) if calls.tagged else None
        self.keys = found.groups() if (found := _OBJECT.search(calls.openers[0])) else None
        """If a call is a JSON object, the keys of its name and of its arguments."""
        self.openers: dict[Pattern, bool] = {}
        """True for those that plain text could hold too, which count only for a tool on offer."""
        for opener in filter(None, (*calls.openers, calls.after_content)):
            for whole in self._ending(opener.lstrip()):
                self.openers[Pattern(whole)] = not MARKER.search(whole) or whole[0] == NAME
        for shorter in self._shortened(calls.openers[0].strip()):
            self.openers |= dict.fromkeys(map(Pattern, self._ending(shorter)), True)
        separator, closer = calls.separator or "", calls.closer
        if self.keys:
            separator, closer = separator.partition("}")[2], closer.partition("}")[2]
        wholes = self._ending(separator.lstrip()) if separator else ()
        # With no marker in it, a separator could as well be the start of plain text.
        self.separators = [Pattern(whole, expected=whole[0] != NAME) for whole in wholes]
        self.closer = [Pattern(atom, expected=True) for atom in atoms(closer) if atom.strip()]

    def _ending(self, opener: str) -> Iterator[str]:
        """An opener up to the arguments, or up to the call's object, with what must follow it."""
        tagged = self._calls.tagged
        if self.keys:
            yield _OBJECT.sub(AHEAD + "{", opener)
        elif not tagged and ANY not in opener:
            if not opener.rstrip().endswith(NAME):
                yield opener
            # What stands between the name and the arguments, such as an id, is often left out.
            if CALL_ID in opener.partition(NAME)[2]:
                yield re.sub(f"(?:{MARKER.pattern}){CALL_ID}", "", opener)
            yield opener[: opener.rindex(NAME) + 1] + AHEAD + "{"
        elif tagged and opener.rstrip().endswith(NAME):
            yield from (opener + AHEAD + after for after in (tagged.before_key, self._calls.closer))
        else:
            yield opener

    def _shortened(self, opener: str) -> Iterator[str]:
        """Other ways to begin: with a word or the first marker left out, or inside a header."""
        if self.keys:
            return
        before = opener[: opener.rindex(NAME)]
        if prefix := re.search(r">(\w+)[:.]$", before):  # such as `call:` and `functions.`
            head, tail = opener[: prefix.start(1)], opener[prefix.end(1) :]
            yield from (head + tail, head + tail[1:])
        if "<" in before[1:] and self.tagged:
            yield opener[before.rindex("<") :]
        elif len(markers := list(MARKER.finditer(before))) > 1:
            yield opener[markers[1].start() :]
        elif not MARKER.search(before) and MARKER.fullmatch(last := atoms(opener)[-1]):
            yield ANY + before + NAME + ANY + last


class CallReader:
    """Reads the calls of one answer into `pieces`. Arguments stream out as they come."""

    def __init__(self, scan: Scanner, patterns: CallPatterns, tools: Tools) -> None:
        self._scan, self._patterns, self._tools = scan, patterns, tools
        self._heads: list[ToolCallDelta] = []
        self._arguments: list[list[str]] = []
        self.count = 0

    def pieces(self) -> tuple[ToolCallDelta, ...]:
        """What has been read since the last time."""
        pairs = zip(self._heads, self._arguments, strict=True)
        pieces = tuple(msgspec.structs.replace(h, arguments="".join(parts)) for h, parts in pairs)
        self._heads, self._arguments = [], []
        return pieces

    def read(self, found: Found, *, offered_only: bool = False) -> Read[str]:
        """Read the calls that an opener begins. If it begins none, return the text passed over."""
        scan, patterns = self._scan, self._patterns
        offered_only = offered_only or patterns.openers[found.pattern]
        if text := (yield from self._call(found, offered_only)):
            return text
        while self._tools.parallel:
            yield from scan.skip()
            if not (another := (yield from scan.match(*patterns.separators))):
                break
            if text := (yield from self._call(another, offered_only=False)):
                return text
        for part in patterns.closer if self._tools.parallel else ():
            yield from scan.skip()
            if not (yield from scan.match(part)):
                yield from scan.skip(_STRAY)
                yield from scan.match(part)
        return ""

    def _call(self, found: Found, offered_only: bool) -> Read[str]:
        scan, parameters = self._scan, self._tools.parameters
        if keys := self._patterns.keys:
            scan.record = passed = [found.text]
            called = yield from self._object(keys, offered_only)
            scan.record = None
            was_cut = not (offered_only or called or (yield from scan.peek())) and scan.cut_off
            return "" if called or was_cut else "".join(passed)
        if offered_only and found.word not in parameters:
            return found.text
        self._begin(found.word)
        if tagged := self._patterns.tagged:
            yield from tagged.read(scan, parameters.get(found.word, {}), self._add)
        else:
            yield from self._json_arguments()
        return ""

    def _object(self, keys: tuple[str, ...], offered_only: bool) -> Read[bool]:
        """Read a call written as JSON. With no marker it may be a plain answer, so be strict."""
        scan = self._scan
        name_key, argument_keys = keys[0], (keys[1], "arguments", "parameters")
        name, arguments, called = None, "", False
        yield from scan.accept("{")
        while True:
            yield from scan.skip(_BETWEEN_MEMBERS)
            if (yield from scan.peek()) != '"':
                break
            key = _string((yield from self._json_value()))
            yield from scan.skip()
            foreign = key not in (name_key, *argument_keys, *_OTHER_KEYS)
            if (offered_only and foreign and not called) or not (yield from scan.accept(":")):
                return called
            yield from scan.skip()
            if key in argument_keys and name and not called:
                self._begin(name)
                yield from self._json_arguments()
                called = True
                continue
            value = yield from self._json_value()
            if key in argument_keys:
                arguments = value
            elif key == name_key and not name:
                name = _string(value)
                if not name or (offered_only and name not in self._tools.parameters):
                    return False
        if (yield from scan.accept("}")) and name and not called:
            self._begin(name)
            self._add(_as_object(arguments))
            return True
        return called

    def _json_arguments(self) -> Read[None]:
        scan = self._scan
        yield from scan.skip()
        if (first := (yield from scan.peek())) == "{":
            yield from scan.value(self._add)
        elif first or not scan.cut_off:
            self._add(_as_object((yield from self._json_value()) if first in '"n' else ""))

    def _json_value(self) -> Read[str]:
        parts: list[str] = []
        yield from self._scan.value(parts.append)
        return "".join(parts)

    def _begin(self, name: str) -> None:
        self._heads.append(ToolCallDelta(self.count, new_call_id(), name))
        self._arguments.append([])
        self.count += 1

    def _add(self, text: str) -> None:
        if not self._heads:
            self._heads, self._arguments = [ToolCallDelta(self.count - 1)], [[]]
        self._arguments[-1].append(text)


def _string(value: str) -> str | None:
    try:
        return msgspec.json.decode(value, type=str)
    except msgspec.DecodeError:
        return None


def _as_object(arguments: str) -> str:
    """Models also write arguments as null, or as JSON inside a string."""
    if arguments.strip() in ("", "null", '""'):
        return "{}"
    return _string(arguments) or arguments
