"""The tools of a request in Responses or Messages: those in the prompt, and those deferred."""

import math
import re
from collections import Counter
from typing import Any

from msgspec import Raw

from engines import offload
from gateway.api.chat.request import AllowedChoice, Function, NamedChoice, Tool, ToolChoice

MAX_OFFERED_TOOLS = 10_000  # Anthropic's limit. Chat's own applies to those in the prompt.

_MAX_FOUND = 5  # As many as Anthropic's search gives.
_SEARCHED_CHARACTERS = 2_000_000  # Of all tools together. These are searched in 0.1 s.
_SEARCH_DESCRIPTION = (
    "More tools exist than are listed here. Whenever none of the listed tools fits the task, "
    "search for one with a few keywords. The tools that are found can then be called."
)
_SEARCH_PARAMETERS = {
    "type": Raw(b'"object"'),
    "properties": Raw(b'{"query":{"type":"string"}}'),
    "required": Raw(b'["query"]'),
}
# Splits snake_case and camelCase too, and takes each character of a script that has no spaces.
_WORD = re.compile(r"[\u3040-\u9fff]|[A-Z]+(?![a-z])|[A-Z]?[^\W_A-Z\u3040-\u9fff]+")
_STEM_CHARACTERS = 5  # So that "forecasts" finds "forecast", and "translation" "translate".


def search_function(name: str) -> Function:
    return Function(name, _SEARCH_DESCRIPTION, _SEARCH_PARAMETERS)


class Toolbox:
    def __init__(self) -> None:
        self.choice: ToolChoice = "auto"
        self.hosted_search: str | None = None
        """The name of the search function that the gateway runs itself, if one was asked for."""
        self._shown: dict[str, Function] = {}
        self._deferred: dict[str, Function] = {}
        self._skipped: set[str] = set()

    def offer(self, function: Function, *, deferred: bool = False) -> None:
        if deferred:
            self._deferred.setdefault(function.name, function)
        else:
            self._shown.setdefault(function.name, function)

    def offer_hosted_search(self, name: str) -> None:
        self.hosted_search = name
        self.offer(search_function(name))

    def skip(self, kind: str) -> None:
        """Note a type of tool that no engine could call, for the reply's header."""
        self._skipped.add(kind)

    def load(self, name: str) -> None:
        """Show a deferred tool. It goes last, so that the prompt before it stays cached."""
        if name in self._deferred:
            self._shown.setdefault(name, self._deferred[name])

    def unload(self, name: str) -> None:
        if name in self._shown:
            self._deferred.setdefault(name, self._shown.pop(name))

    def choose(self, choice: ToolChoice) -> None:
        """A deferred tool that `tool_choice` names is loaded by that."""
        self.choice = choice
        if isinstance(choice, NamedChoice):
            self.load(choice.function.name)
        elif isinstance(choice, AllowedChoice):
            for tool in choice.allowed_tools.tools:
                if tool.function:
                    self.load(tool.function.name)

    def searched(self, *, last: bool) -> None:
        """Free the model of a choice that only another search could meet."""
        choice = self.choice
        if isinstance(choice, NamedChoice) or (last and choice == "required"):
            self.choice = "auto"
        elif last and isinstance(choice, AllowedChoice):
            choice.allowed_tools.mode = "auto"
        if last and self.hosted_search:
            self.unload(self.hosted_search)

    @property
    def has_unloaded(self) -> bool:
        return not self._deferred.keys() <= self._shown.keys()

    def chat_fields(self) -> dict[str, Any]:
        tools = [Tool("function", function) for function in self._shown.values()]
        return {"tools": [*tools, *map(Tool, self._skipped)], "tool_choice": self.choice}

    def search(self, query: str) -> list[str]:
        """The deferred tools that best match some keywords. A rare word counts for more."""
        wanted, share = set(_stems(query)), _SEARCHED_CHARACTERS // (len(self._deferred) + 1)
        matches = {
            name: wanted.intersection(_stems(_searched_text(function)[:share]))
            for name, function in self._deferred.items()
            if name != self.hosted_search
        }
        counts = Counter(stem for stems in matches.values() for stem in stems)

        def score(name: str) -> float:
            in_name = matches[name].intersection(_stems(name))
            stems = (*matches[name], *in_name)
            return math.fsum(math.log(1 + len(matches) / counts[stem]) for stem in stems)

        return sorted(filter(matches.get, matches), key=score, reverse=True)[:_MAX_FOUND]


def _searched_text(function: Function) -> str:
    properties = (function.parameters or {}).get("properties")
    arguments = offload.decode(properties) if properties else None
    names = arguments if isinstance(arguments, dict) else ()
    return " ".join((function.name, function.description or "", *names))


def _stems(text: str) -> list[str]:
    return [word.lower().removesuffix("s")[:_STEM_CHARACTERS] for word in _WORD.findall(text)]
