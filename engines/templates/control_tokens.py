"""Keeps a model's control tokens as text wherever a request only quotes them.

Engines render a template to one string, and then take every control token in it for the real thing.
So a quoted one gets a seam: an invisible character that the tokenizer cannot match across. An
engine that can be given tokens drops the seam once it has done its work. If the model does see one
and copies it, it is taken out of the answer, so that quoted text comes back byte for byte.
"""

import json
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator
from itertools import groupby
from typing import Any, AnyStr

import msgspec
from msgspec.structs import replace

from engines.messages import Delta, Generation
from engines.offload import decode, if_large

# Each has no width. The first is the commonest on the web, so most vocabularies have it whole.
SEAMS = "\u200b\u2060\u2063\u2062\u2061\u2064\u180e\ufeff"
PROMPT_FIELDS = ("messages", "tools", "documents", "chat_template_kwargs")
"""The fields of a chat whose text a template may print."""

# Tokenizers part letters from the punctuation after them, so no ordinary token has this form.
_MARKUP = re.compile(r"[^\w\s\ufffd](?:.*[^\W_].*|\|.+\|)[^\w\s\ufffd]")
# For the same reason, a seam here leaves the tokens on either side as they would be in plain text.
_LAST_WORD = re.compile(r".*[^\W_](?=[\W_])", re.S)
_NUMBER = re.compile(r"[0-9]+|.", re.S)
# A reasoning block that a client has left at the start of an answer, or has begun for the model.
_OPENS_REASONING = re.compile(r"\s*([<\[])([\w:|]{0,16}think\w{0,16}[>\]])", re.I)
_SLICE = 2**18  # A search holds the interpreter, so a long text is searched a slice at a time.
_LONGEST_TOKEN = 1024


def is_markup(piece: str) -> bool:
    """True if a token of a vocabulary must have been added to it, like `<think>` or `[INST]`."""
    return _MARKUP.fullmatch(piece) is not None


class ControlTokens:
    def __init__(self, tokens: Iterable[str]) -> None:
        """A token that is a plain word or one character cannot be told from text."""
        tokens = sorted({t for t in map(str.strip, tokens) if len(t) > 1 and re.search(r"\W", t)})
        self._pattern = re.compile(_any_of(tokens)) if tokens else None
        self.signs = _signs(tokens)
        """JSON in which none of these is found quotes no control token."""

    def seamed(self, request: Generation) -> Generation:
        """A chat with a seam in each control token that it quotes; the same object if none."""
        texts = {name: request.body[name] for name in PROMPT_FIELDS if name in request.body}
        source = msgspec.json.encode([texts, request.prefix, request.reasoning])
        if not any(next(_starts(sign, source), None) for sign in self.signs):
            return request
        texts, prefix, reasoning = decode(source)
        seam = unused_seam(source + msgspec.json.encode(request.constraint))
        seamed = {name: self._within(value, seam) for name, value in texts.items()}
        seamed_prefix = self._in_answer(prefix, seam)
        seamed_reasoning = self.in_text(reasoning, seam)
        if (seamed, seamed_prefix, seamed_reasoning) == (texts, prefix, reasoning):
            return request
        encoded = {name: msgspec.Raw(msgspec.json.encode(seamed[name])) for name in seamed}
        changed = {name: encoded[name] for name in texts if seamed[name] != texts[name]}
        return replace(
            request,
            body=request.body | changed,
            prefix=seamed_prefix,
            reasoning=seamed_reasoning,
            seam=seam,
        )

    def in_text(self, text: str, seam: str = SEAMS[0]) -> str:
        if self._pattern is None:
            return text
        places = set()
        for match in _starts(self._pattern, text):
            word = _LAST_WORD.match(match[0])
            places.add(match.start() + (word.end() if word else 1))
        cuts = [0, *sorted(places), len(text)]
        return seam.join(text[cuts[at] : cuts[at + 1]] for at in range(len(cuts) - 1))

    def _within(self, value: Any, seam: str) -> Any:
        match value:
            case str():
                return self.in_text(value, seam)
            case list():
                return [self._within(each, seam) for each in value]
            case dict():
                return {
                    self.in_text(name, seam): self._in_field(value, name, seam) for name in value
                }
        return value

    def _in_field(self, owner: dict[str, Any], name: str, seam: str) -> Any:
        value = owner[name]
        if name == "content" and owner.get("role") == "assistant" and isinstance(value, str):
            return self._in_answer(value, seam)
        if name == "arguments" and isinstance(value, str):  # Engines decode these once more.
            try:
                arguments = decode(value)
                seamed = self._within(arguments, seam)
            except (msgspec.DecodeError, RecursionError):
                return self.in_text(value, seam)
            return value if seamed == arguments else msgspec.json.encode(seamed).decode()
        return self._within(value, seam)

    def _in_answer(self, text: str, seam: str) -> str:
        """The tags of an answer's own reasoning are not quotations, and templates look for them."""
        if not (opening := _OPENS_REASONING.match(text)):
            return self.in_text(text, seam)
        thought, closer, rest = text[opening.end() :].partition(f"{opening[1]}/{opening[2]}")
        return opening[0] + self.in_text(thought, seam) + closer + self.in_text(rest, seam)


def encode_apart(text: str, seam: str, encode: Callable[[str], list[int]]) -> list[int]:
    """The tokens of a text as if it had no seams, and its quoted control tokens were ordinary."""
    first, *rest = text.split(seam) if seam else [text]
    # Some tokenizers put a space before a text, so each piece is encoded as if it followed a digit.
    tokens, lead = encode(first), encode("0") if rest else []
    for piece in rest:
        led = encode(f"0{piece}")
        tokens += led[len(lead) :] if led[: len(lead)] == lead else encode(piece)
    return tokens


async def drop_seams(
    tokens: list[int], seam: str, encode: Callable[[str], Awaitable[list[int]]]
) -> list[int]:
    """Take the tokens of a seam out of a text's, for a server that is asked once for them all."""
    if not seam:
        return tokens
    word, seamed = await encode("a"), await encode(f"a{seam}")
    run = seamed[len(word) :] if seamed[: len(word)] == word else []
    return await if_large(_without, tokens, run)


def _without(tokens: list[int], run: list[int]) -> list[int]:
    kept: list[int] = []
    for token in tokens:
        kept.append(token)
        if run and token == run[-1] and kept[-len(run) :] == run:
            del kept[-len(run) :]
    return kept


def without_seams(delta: Delta, seam: str) -> Delta | None:
    """`None` if it held nothing else."""
    calls = [
        replace(
            call,
            name=call.name and call.name.replace(seam, ""),
            arguments=call.arguments.replace(seam, ""),
        )
        for call in delta.tool_calls
    ]
    delta = replace(
        delta,
        text=delta.text.replace(seam, ""),
        reasoning=delta.reasoning.replace(seam, ""),
        tool_calls=tuple(call for call in calls if call.arguments or call.name),
    )
    return None if delta == Delta() else delta


def unused_seam(source: bytes) -> str:
    """One that the request does not hold, so that each one in the answer is known to be ours."""
    source = source.lower()
    for seam in SEAMS:
        if seam.encode() not in source and _escaped(seam) not in source:
            break
    return seam


def _escaped(character: str) -> bytes:
    """How JSON may spell it. Of a surrogate pair, this is the first half."""
    return rb"\u" + character.encode("utf-16-be")[:2].hex().encode()


def _starts(pattern: re.Pattern[AnyStr], text: AnyStr) -> Iterator[re.Match[AnyStr]]:
    """Every match, even those that overlap."""
    for start in range(0, len(text), _SLICE):
        at, end = start, start + _SLICE
        while (match := pattern.search(text, at, end + _LONGEST_TOKEN)) and match.start() < end:
            yield match
            at = match.start() + 1


def _any_of(tokens: Iterable[str]) -> str:
    """A pattern in the form of a trie. Any number matches, as reserved tokens come in thousands."""

    def trie(spellings: list[tuple[str, ...]]) -> str:
        if not spellings[0]:
            return ""  # A seam in this token is also in every longer one that starts with it.
        branches = [
            first + trie([spelling[1:] for spelling in group])
            for first, group in groupby(spellings, key=lambda spelling: spelling[0])
        ]
        return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"

    def spelling(token: str) -> tuple[str, ...]:
        units = _NUMBER.findall(token)
        return tuple("[0-9]{1,9}" if unit[0] in "0123456789" else re.escape(unit) for unit in units)

    return trie(sorted(set(map(spelling, tokens))))


def _signs(tokens: list[str]) -> list[re.Pattern[bytes]]:
    """A pattern is quickest if it starts with a fixed byte, so there is one for each such start."""
    if not tokens:
        return []
    spelt = {json.dumps(token, ensure_ascii=False)[1:-1] for token in tokens}
    spelt |= {json.dumps(token, ensure_ascii=False)[1:-1] for token in spelt}  # within arguments
    signs = [_any_of(group).encode() for _, group in groupby(sorted(spelt), key=lambda t: t[0])]
    codes = sorted({_escaped(character)[2:] for token in tokens for character in token})
    signs.append(rb"\\(?:/|u(?i:%b))" % b"|".join(codes))
    return [re.compile(sign) for sign in signs]
