"""A chat in the terminal, through a server's API."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

import httpx
from rich.console import Console

from gateway.cli.client import TIMEOUT_SECONDS, address_of, error_in
from gateway.cli.tables import print_notes
from gateway.errors import Code, GatewayError

_FENCE = '"""'
_HELP = f"/clear forgets the chat, /bye or Ctrl-D ends it, and {_FENCE} encloses several lines."
# With those of Ollama's chat, which are not meant for the model.
_OTHER_COMMANDS = re.compile(r"/(help|\?|set|show|load|save|list)(\s|$)")
# What a model writes must not move the cursor, or set the terminal's title or clipboard.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Chat:
    def __init__(self, client: httpx.Client, model: str, system: str | None) -> None:
        self._client = client
        self._model = model
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._history: list[dict[str, str]] = []
        self._notes = Console(stderr=True)

    def converse(self) -> None:
        with suppress(ImportError):
            import_module("readline")  # It gives `input` editing and history.
        print_notes([_HELP], "dim")
        while True:
            try:
                match prompt := _read_prompt():
                    case "/bye" | "/exit":
                        return
                    case "/clear":
                        self._history.clear()
                    case _ if _OTHER_COMMANDS.match(prompt):
                        print_notes([_HELP], "dim")
                    case _ if prompt:
                        self.ask(prompt)
                        print()
            except EOFError:
                print()
                return
            except KeyboardInterrupt:  # It ends the answer or the line, and not the chat.
                print()
            except GatewayError as error:
                full = error.code is Code.CONTEXT_LENGTH_EXCEEDED
                print_notes([error.message + " /clear forgets the chat." * full], "red")

    def ask(self, prompt: str) -> None:
        """Print the answer as it comes. Reasoning goes to standard error."""
        # An argument's bytes that are not UTF-8 arrive as surrogates, which JSON cannot carry.
        question = {"role": "user", "content": prompt.encode(errors="replace").decode()}
        parts: list[str] = []
        thinking, finish = False, None
        try:
            for choice in self._choices([*self._opening, *self._history, question]):
                delta, finish = choice["delta"], choice.get("finish_reason") or finish
                if thought := delta.get("reasoning_content"):
                    self._notes.out(
                        _CONTROLS.sub("", thought), style="dim", end="", highlight=False
                    )
                    thinking = True
                if text := delta.get("content"):
                    if thinking and not parts:
                        self._notes.out("\n")
                    parts.append(text)
                    shown = _CONTROLS.sub("", text) if sys.stdout.isatty() else text
                    print(shown, end="", flush=True)
        finally:
            if parts:
                self._history += [question, {"role": "assistant", "content": "".join(parts)}]
                print(end="" if parts[-1].endswith("\n") else "\n", flush=True)
        if finish == "length":
            print_notes(["The answer was cut off at its limit of tokens."], "yellow")

    def _choices(self, messages: list[dict[str, str]]) -> Iterator[dict[str, Any]]:
        body = {"model": self._model, "messages": messages, "stream": True}
        timeout = httpx.Timeout(TIMEOUT_SECONDS, read=None)  # The server bounds every wait.
        try:
            with (
                self._notes.status("") as waiting,
                self._client.stream(
                    "POST", "/v1/chat/completions", json=body, timeout=timeout
                ) as r,
            ):
                if r.is_error:
                    r.read()
                    raise error_in(r) or httpx.HTTPError(f"HTTP {r.status_code}")
                for data in _events(r):
                    waiting.stop()
                    if data == b"[DONE]":
                        return
                    event = json.loads(data)
                    if error := event.get("error"):
                        raise GatewayError(Code(error["code"]), error["message"])
                    yield from event["choices"]
                raise httpx.HTTPError("its answer ended early")
        except httpx.HTTPError as error:
            message = f"The server at {address_of(self._client)} failed: {error}"
            raise GatewayError(Code.ENGINE_UNAVAILABLE, message) from None


def _events(response: httpx.Response) -> Iterator[bytes]:
    """httpx's `iter_lines` would also break at characters such as U+2028, inside an event."""
    rest = b""
    for chunk in response.iter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        yield from (line[5:].strip() for line in lines if line.startswith(b"data:"))


def _read_prompt() -> str:
    text = input(">>> ").strip()
    if not text.startswith(_FENCE):
        return text
    text = text.removeprefix(_FENCE)
    while not text.rstrip().endswith(_FENCE):
        text += "\n" + input("... ")
    return text.rstrip().removesuffix(_FENCE).strip("\n")
