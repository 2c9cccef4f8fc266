"""Reads arguments that are written one by one, in tags or as in Python, into a JSON object."""

from dataclasses import dataclass, field

from engines.templates.markup import KEY, NAME, CallMarkup, Delimiters, atoms, shared_start
from engines.templates.scanner import AHEAD, Pattern, Read, Scanner, Sink
from engines.templates.values import Schema, member, string, typed, types_of, unescaped

_BACKSLASHES = [Pattern("\\" + escaped) for escaped in "\\'\""]
_EMPTY = {"array": "[]", "object": "{}", "null": "null"}
_MOST_DEPTH = 64  # Each level of nested tags copies the levels inside it.


@dataclass(frozen=True)
class _Form:
    """One way to write a value."""

    space: str
    """The white space between its opener and the value."""
    closers: list[Pattern]
    is_string: bool | None
    """`None` if strings and other values look alike, so that only the schema can tell."""


@dataclass
class _Element:
    key: str
    schema: object
    text: list[str] = field(default_factory=list)
    children: list[tuple[str, str]] = field(default_factory=list)


class TaggedReader:
    """It holds no state of a call, so one serves all requests."""

    def __init__(self, calls: CallMarkup) -> None:
        assert calls.tagged
        self._calls = calls
        self._tagged = tagged = calls.tagged
        text, number = tagged.values["string"], tagged.values["number"]
        self._raw_quote = "" if number.closer or tagged.quoted else text.closer
        strings = [text, tagged.escaped]
        if tagged.quoted:
            strings = [Delimiters(number.opener + quote, quote) for quote in "'\""]
        others = [around for kind, around in tagged.values.items() if kind != "string"]
        self._forms: dict[Pattern, _Form] = {}
        for around in sorted(dict.fromkeys(strings + others), key=lambda d: -len(d.opener)):
            is_string = None if around in strings and around in others else around in strings
            opener = around.opener.rstrip()
            form = _Form(around.opener[len(opener) :], self._closers(around.closer), is_string)
            self._forms[Pattern(tagged.before_key.lstrip() + KEY + opener, expected=True)] = form
        if tagged.item:
            self._tags = [Pattern(tagged.before_key + KEY + text.opener), Pattern(text.closer)]

    def _closers(self, closer: str) -> list[Pattern]:
        """A closer counts only if markup follows it, so a string may hold one."""
        if not closer.strip():
            return []
        calls, tagged = self._calls, self._tagged
        another = tagged.separator + tagged.before_key
        if tagged.quoted:
            another += NAME + tagged.values["number"].opener
            following = [another, calls.closer, calls.separator or calls.closer]
            return [Pattern(closer + AHEAD + after, expected=True) for after in following]
        alike = len(atoms(shared_start(another.strip(), calls.closer.strip())))
        last = "".join(atoms(calls.closer.strip())[: alike + 1])
        closers = [Pattern(closer + AHEAD + after, expected=True) for after in (another, last)]
        # Where each tag has a line to itself, models sometimes forget the closer.
        tags = [after for after in (another, calls.closer) if after.strip()]
        forgotten = (tag.lstrip() for tag in tags if closer[0] == tag[0] == "\n")
        return closers + [Pattern(f"\n{AHEAD}{tag}") for tag in forgotten]

    def read(self, scan: Scanner, parameters: Schema, sink: Sink) -> Read[None]:
        """Strings stream out as they come. Arguments that were cut off are left unclosed."""
        comma = ""
        sink("{")
        while True:
            yield from scan.skip()
            yield from scan.accept(self._tagged.separator.strip())
            yield from scan.skip()
            if not (found := (yield from scan.match(*self._forms))):
                break
            form, key = self._forms[found.pattern], found.word.strip()
            if not self._tagged.before_key:
                key = key.replace(self._raw_quote, "").strip("'\"")
            sink(f"{comma}{string(key)}: ")
            comma = ", "
            yield from scan.accept(form.space)
            element = _Element(key, member(parameters, key, parameters))
            yield from self._value(scan, form, element, parameters, sink)
        if (yield from _is_whole(scan)):
            sink("}")

    def _value(
        self, scan: Scanner, form: _Form, element: _Element, root: Schema, sink: Sink
    ) -> Read[None]:
        by_schema = form.is_string is None or self._tagged.quoted
        types = types_of(element.schema, root) if by_schema else frozenset()
        if not form.closers:
            yield from scan.skip()
            yield from scan.value(element.text.append, quotes="'\"", raw_quote=self._raw_quote)
            value = typed("".join(element.text), raw_quote=self._raw_quote)
        elif self._tagged.quoted:
            patterns = [*_BACKSLASHES, *form.closers]
            while found := (yield from scan.until(patterns, element.text.append)):
                if found.pattern in form.closers:
                    break
                element.text.append(found.text)
            text = "".join(element.text)
            value = typed(text, types) if types and "string" not in types else unescaped(text)
        elif form.is_string or types == {"string"}:
            sink('"')
            yield from scan.until(form.closers, lambda text: sink(string(text)[1:-1]))
            value = '"'
        elif self._tagged.item:
            value = yield from self._nested(scan, element, root)
        else:
            yield from scan.until(form.closers, element.text.append)
            value = typed("".join(element.text), types)
        if (yield from _is_whole(scan)):
            sink(value)

    def _nested(self, scan: Scanner, outermost: _Element, root: Schema) -> Read[str]:
        path = [outermost]
        while True:
            element = path[-1]
            found = yield from scan.until(self._tags, element.text.append)
            if found and found.pattern is self._tags[0] and len(path) < _MOST_DEPTH:
                path.append(_Element(found.word, member(element.schema, found.word, root)))
                continue
            value = self._json_of(path.pop(), root)
            if not path:
                return value
            path[-1].children.append((element.key, value))

    def _json_of(self, element: _Element, root: Schema) -> str:
        types, text = types_of(element.schema, root), "".join(element.text)
        keys = {key for key, _ in element.children}
        if not keys:
            empty = next((_EMPTY[kind] for kind in _EMPTY if kind in types), "")
            return typed(text, types) if text.strip() or not empty else empty
        if keys == {self._tagged.item} and "object" not in types:
            return f"[{', '.join(value for _, value in element.children)}]"
        members = (f"{string(key)}: {value}" for key, value in element.children)
        return f"{{{', '.join(members)}}}"


def _is_whole(scan: Scanner) -> Read[bool]:
    return bool((yield from scan.peek())) or not scan.cut_off
