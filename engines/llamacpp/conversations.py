"""The conversations that a llama-server has lately had, and whether saving their caches pays."""

from dataclasses import dataclass, field

import msgspec

from engines.llamacpp.parsers import LlamaCppParser
from engines.messages import Generation

# llama-server's cache in RAM seldom holds more long prompts than this.
_MOST_CONVERSATIONS = 16
_MOST_BYTES = 16 * 2**20
_SHORT_BYTES = 1024  # A title or a greeting, which is forgotten before any longer prompt.
_BYTES_PER_TOKEN = 3  # Fewer than prose or code has.
_NOTICEABLE_SECONDS = 0.25
_MOST_STOPS_SKIPPED = 16


@dataclass(eq=False)
class Conversation:
    request: Generation
    text: bytes
    """Its messages or its prompt as JSON, which a later turn will begin with."""
    answer: LlamaCppParser
    saved_tokens: int = 0
    """The length of its prompt, if that has been saved."""

    @property
    def tokens(self) -> int:
        if usage := self.answer.usage:
            return usage.prompt_tokens + usage.completion_tokens
        size_bytes = len(self.text) + len(self.request.prefix) + len(self.request.reasoning)
        return size_bytes // _BYTES_PER_TOKEN + len(self.answer.deltas)


@dataclass
class History:
    """It holds for one build, with one set of weights and settings."""

    settings: object
    conversations: list[Conversation] = field(default_factory=list)
    """The latest first."""
    read_tokens: float = 0.0
    read_seconds: float = 0.0
    """With `read_tokens`, the engine's own count of all its reading."""
    copy_seconds: float = 0.0
    """What the last save and its restore took."""
    restored_tokens: int = 0
    stops_to_skip: int = 0
    _setbacks: int = 0
    _resumed: list[tuple[int, LlamaCppParser]] = field(default_factory=list)
    """For each restored conversation that has gone on: what should be cached, and the answer."""

    def remember(self, request: Generation, answer: LlamaCppParser) -> None:
        """This is on the path of every request."""
        text = msgspec.json.encode(request.body["messages" if request.kind == "chat" else "prompt"])
        kept = [Conversation(request, text[:-1], answer)]
        for earlier in self.conversations:
            if not text.startswith(earlier.text):
                kept.append(earlier)
            elif earlier.saved_tokens:
                self._resumed.append((earlier.saved_tokens, answer))
        if len(kept) > _MOST_CONVERSATIONS:
            short = [each for each in kept[1:] if len(each.text) < _SHORT_BYTES]
            kept.remove((short or kept)[-1])
        while len(kept) > 1 and sum(len(each.text) for each in kept) > _MOST_BYTES:
            kept.pop()
        self.conversations = kept

    def forget_saved(self) -> None:
        for conversation in self.conversations:
            conversation.saved_tokens = 0

    def judge_restore(self) -> str | None:
        """Why the last restore was not worth making, if it was not. Call it once, at the stop."""
        resumed, self._resumed = self._resumed, []
        tokens, self.restored_tokens = self.restored_tokens, 0
        hits = [a.usage.cached_tokens >= saved / 2 for saved, a in resumed if a.usage]
        if hits and not any(hits):
            return "llama-server read the restored prompts again, as it does for some models"
        if tokens and self.read_tokens:
            read_seconds = tokens * self.read_seconds / self.read_tokens
            if self.copy_seconds > read_seconds + _NOTICEABLE_SECONDS:
                return f"copying took {self.copy_seconds:.1f} s, and reading {read_seconds:.1f} s"
        if any(hits):
            self._setbacks = 0
        return None

    def note_setback(self) -> None:
        """One may be chance. After more, saving is tried again only at longer intervals."""
        self._setbacks = min(self._setbacks + 1, _MOST_STOPS_SKIPPED)
        self.stops_to_skip = min(2**self._setbacks - 2, _MOST_STOPS_SKIPPED)
