"""Fill-in-the-middle on any engine that can tokenise, from the model's own tokens.

The prompt goes to the engine as token ids, so code that quotes a marker stays code.
"""

import sys
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from time import monotonic
from typing import Self, TypeAlias

from msgspec.structs import replace

from engines.base import Instance
from engines.errors import Unenforceable
from engines.http import plain
from engines.infill_formats import END_MARKERS, FILE_MARKERS, FORMATS, REPOSITORY_MARKERS
from engines.messages import Delta, Finish, Generation, Infill, Tokenization, Tokens, Usage
from engines.offload import offload
from engines.templates.control_tokens import ControlTokens, unused_seam

Events: TypeAlias = AsyncGenerator[Delta | Finish, None]

_MARKERS = (
    *(marker for each in FORMATS for marker in (each.prefix, each.suffix, each.middle) if marker),
    *REPOSITORY_MARKERS,
    *FILE_MARKERS,
    *END_MARKERS,
)
# What llama-server writes for the names that editors do not send, and between unmarked files.
_REPOSITORY, _OPEN_FILE, _BETWEEN_FILES = "myproject\n", "filename\n", "\n\n--- snippet ---\n\n"
_ANSWER_SHARE = 4  # At most a quarter of the context is kept free for the answer.
_SUFFIX_SHARE = 4  # The code before a gap says more about it than the code after.
_CHARACTERS_PER_TOKEN = 16  # More than even deep indentation has, so less text could not be kept.
_INLINE_CHARACTERS = 2**18


class Infiller:
    """Writes the prompts of one run of an engine."""

    def __init__(
        self, instance: Instance, control: ControlTokens, ids: Mapping[str, int], lead: list[int]
    ) -> None:
        """`ids` has the markers that are tokens of the model, and `lead` its BOS, if it has one."""
        self._instance, self._control, self._ids, self._lead = instance, control, ids, lead
        self._markers = ControlTokens(ids)
        self._format = next((f for f in FORMATS if {f.prefix, f.suffix} <= ids.keys()), None)
        self._repository = next((each for each in REPOSITORY_MARKERS if each in ids), "")
        self._file = next((each for each in FILE_MARKERS if each in ids), "")

    @classmethod
    async def of(cls, instance: Instance, control: ControlTokens) -> Self | None:
        """`None` for a server that cannot tokenise."""
        if not (found := await _tokenize(instance, "\n".join(_MARKERS), spelt=True)):
            return None
        by_text = {_spaced(text.decode(errors="replace")): id for id, text in found.pieces.items()}
        ids = {each: by_text[_spaced(each)] for each in _MARKERS if _spaced(each) in by_text}
        bare, whole = [await _tokenize(instance, "a", add_special=add) for add in (False, True)]
        assert bare and whole
        return cls(instance, control, ids, whole.ids[: whole.ids.index(bare.ids[0])])

    async def fill(self, request: Generation) -> tuple[Generation, bool]:
        """The plain completion that writes what belongs in the gap, and whether it was cut."""
        gap, form, context = request.infill, self._format, self._instance.loaded.context
        assert gap is not None
        if form is None:
            raise Unenforceable(
                "This model has no tokens for filling in the middle. Use one that was trained for "
                "it, such as Qwen2.5-Coder."
            )
        texts = [request.body["prompt"], gap.suffix, *(text for file in gap.files for text in file)]
        most = context * _CHARACTERS_PER_TOKEN if context and gap.may_cut else sys.maxsize
        if sum(map(len, texts)) > _INLINE_CHARACTERS:
            parts, seam = await offload(self._seamed, [*texts, request.prefix], most)
        else:
            parts, seam = self._seamed([*texts, request.prefix], most)
        files, before, after, written = parts

        sides = [form.prefix + before, form.suffix + after][:: -1 if form.suffix_first else 1]
        tokens = await self._encode(files + "".join(sides) + form.middle, seam)
        answer = await self._encode(written, seam) if written else []
        kept = tokens
        if context and gap.may_cut:
            room = min(request.body.get("max_tokens", context), context // _ANSWER_SHARE)
            kept = self._cut(tokens, context - room - len(answer) - len(self._lead))
        ends = [*self._ids.values(), *plain(request.body.get("stop_token_ids", ()))]
        body = request.body | {"prompt": self._lead + kept + answer, "stop_token_ids": ends}
        return replace(request, body=body, prefix="", infill=None), len(kept) < len(tokens)

    def _seamed(self, texts: list[str], most: int) -> tuple[list[str], str]:
        """The other files as one text, the prefix, the suffix, and the answer so far."""
        seam = unused_seam("".join(texts).encode())

        def quoted(text: str) -> str:
            return self._markers.in_text(self._control.in_text(text, seam), seam)

        before, after, *files, written = texts
        listed = [
            (f"{self._file}{quoted(name)}\n" if self._file else _BETWEEN_FILES) + quoted(text)
            for name, text in zip(files[::2], files[1::2], strict=True)
        ]
        if listed and self._file:
            heading = [self._repository + _REPOSITORY] if self._repository else []
            listed = [*heading, *listed, self._file + _OPEN_FILE]
        others = "".join(listed)[-most:]
        return [others, quoted(before[-most:]), quoted(after[:most]), quoted(written)], seam

    async def _encode(self, text: str, seam: str) -> list[int]:
        found = await _tokenize(self._instance, text, seam if seam in text else "")
        if found is None:
            raise Unenforceable("This variant's server no longer tokenises.")
        return found.ids

    def _cut(self, tokens: list[int], limit: int) -> list[int]:
        """The other files go first, the oldest first, and then the code farthest from the gap."""
        form = self._format
        assert form is not None
        if len(tokens) <= limit:
            return tokens
        prefix_id, suffix_id = self._ids[form.prefix], self._ids[form.suffix]
        first, second = sorted((tokens.index(prefix_id), tokens.index(suffix_id)))
        if len(tokens) - first <= limit:
            start = len(tokens) - limit
            # From the start of a file, so that the next request finds this one in the cache.
            whole = (at for at in range(start, first) if tokens[at] == self._ids.get(self._file))
            return tokens[next(whole, first if self._file else start) :]
        end = len(tokens) - bool(form.middle)
        order = -1 if form.suffix_first else 1
        before, after = [tokens[first + 1 : second], tokens[second + 1 : end]][::order]
        room = max(0, limit - 3)
        after = after[: max(room // _SUFFIX_SHARE, room - len(before))]
        before = before[max(0, len(before) - (room - len(after))) :]
        one, other = [[prefix_id, *before], [suffix_id, *after]][::order]
        return one + other + tokens[end:]


async def generate(instance: Instance, infiller: Infiller | None, request: Generation) -> Events:
    """Without an `infiller`, the server is sent OpenAI's `suffix`, and writes the prompt itself."""
    gap, was_cut = request.infill, False
    assert gap is not None
    if infiller:
        sent, was_cut = await infiller.fill(request)
    else:
        files = "".join(text + _BETWEEN_FILES for _, text in gap.files)
        fields = {"prompt": files + request.body["prompt"], "suffix": gap.suffix or "\n"}
        sent = replace(request, body=request.body | fields, infill=None)
    lines = _Lines(gap, request.prefix)
    usage, tokens = Usage(len(sent.body["prompt"])) if infiller else None, 0
    may_end = bool(gap.indent or gap.seconds)
    sent = replace(sent, early_usage=sent.early_usage or may_end)
    async with aclosing(instance.generate(sent)) as events:
        async for event in events:
            if isinstance(event, Finish):
                yield replace(event, truncated=was_cut)
                return
            usage, tokens = event.usage or usage, tokens + 1
            if may_end and (end := lines.end_in(event.text)) is not None:
                if end:
                    yield replace(event, text=event.text[:end])
                usage = usage and replace(usage, completion_tokens=tokens)
                yield Finish("length", usage, truncated=was_cut)
                return
            yield event


class _Lines:
    """Finds where a suggestion should end: where the block does, or at a line that comes late."""

    def __init__(self, gap: Infill, written: str) -> None:
        self._gap = gap
        self._began: float | None = None
        self._indent: int | None = None
        """That of the line being written, until its first word. The first line has none."""
        self.end_in(written)

    def end_in(self, text: str) -> int | None:
        """How much of this text belongs to the answer, if the answer ends in it."""
        now = monotonic()
        if text and self._began is None:
            self._began = now
        for at, character in enumerate(text):
            if self._indent is not None:
                if character in " \t":
                    self._indent += 1
                    continue
                if self._indent < self._gap.indent:
                    return at
                self._indent = None
            if character == "\n":
                if self._gap.seconds and now - (self._began or now) > self._gap.seconds:
                    return at + 1
                self._indent = 0
        return None


async def _tokenize(
    instance: Instance, text: str, seam: str = "", *, add_special: bool = False, spelt: bool = False
) -> Tokens | None:
    request = Generation("completion", {"prompt": text}, seam=seam)
    return await instance.tokenize(Tokenization(request, add_special, spelt))


def _spaced(text: str) -> str:
    """Engines differ on whether a piece has SentencePiece's sign for a space, or the space."""
    return text.replace("▁", " ")
