"""A request in Responses or Messages, on its way to the chat that it amounts to."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from gateway.api.chat.parts import TextPart
from gateway.api.chat.prompt import ChatPrompt
from gateway.api.chat.request import ChatSettings, translate_chat
from gateway.api.chat.turns import Turns
from gateway.api.endpoint import RawRequest
from gateway.api.headers import ESTIMATED, of_route
from gateway.api.reply import Responder, Translation
from gateway.api.toolbox import Toolbox
from gateway.runtime.runtime import Runtime

MAX_SEARCH_ROUNDS = 4  # Each reads the prompt again, and a model that finds nothing may not stop.


class Typed(Struct):
    """The first look at an item of a history, since one of an unknown type may have any fields."""

    type: str | None = None


@dataclass
class Conversation:
    raw: RawRequest
    turns: Turns = field(default_factory=Turns)
    toolbox: Toolbox = field(default_factory=Toolbox)
    fields: dict[str, Any] = field(default_factory=dict)
    """Those of a chat completion, less its messages and tools."""
    thinking: bool | None = None
    continued: bool = False
    """The last assistant message is the start of the answer."""
    search_rounds: int = MAX_SEARCH_ROUNDS
    """How many more times the gateway will run the model's search for tools."""
    _max_tokens: int | None = None

    def call(self, id: str, name: str, arguments: str) -> None:
        """A tool that has been called stays loaded, even if the history has lost its search."""
        self.toolbox.load(name)
        self.turns.call(id, name, arguments)

    def load_tools(self, names: list[str]) -> TextPart:
        """Load what a search found, and return its result as the model reads it."""
        for name in names:
            self.toolbox.load(name)
        return TextPart(f"Tools now loaded: {', '.join(names)}" if names else "No tool was found.")

    def translate(self) -> tuple[ChatSettings, Translation]:
        prompt = ChatPrompt.of(self.turns.messages(), continued=self.continued)
        fields = self.fields | self.toolbox.chat_fields() | {"n": 1}
        settings, translation = translate_chat(self.raw, prompt, fields, thinking=self.thinking)
        self._max_tokens = translation.answers[0][1].body.get("max_tokens")
        return settings, translation

    def after_search(self, spent_tokens: int) -> Translation | None:
        """The request for the rest of the answer, or `None` if its length is spent."""
        self.search_rounds -= 1
        self.toolbox.searched(last=not self.search_rounds)
        if self._max_tokens:
            if self._max_tokens <= spent_tokens:
                return None
            self.fields["max_tokens"] = self._max_tokens - spent_tokens
        self.continued = False
        return self.translate()[1]


async def send_count(
    runtime: Runtime, translation: Translation, reply: Callable[[int], Struct], responder: Responder
) -> None:
    """Reply with the prompt's length, as the engine counts it if it can."""
    [(job, generation)] = translation.answers
    route, count = await runtime.count_tokens(job, generation)
    headers = of_route(route)
    if count is None:
        headers.append((ESTIMATED, b"true"))
    await responder.json(reply(job.prompt_tokens if count is None else count), headers)
