"""vLLM's tokenizer, through its routes: prompts as text or as tokens, and the control tokens."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from engines.errors import Fault
from engines.http import HttpClient, plain
from engines.templates.control_tokens import is_markup

_PROMPT_FIELDS = (
    *("model", "prompt", "messages", "tools"),
    *("continue_final_message", "add_generation_prompt"),
)
_IDS_AT_ONCE = 16_384
_MOST_IDS = 2**19  # Twice the largest vocabulary in use.


class _Tokens(Struct):
    tokens: list[int]


class _Text(Struct):
    prompt: str


class ExactPrompt(Struct):
    """As `kv_transfer_params`, this makes a chat's prompt these tokens. Old releases ignore it."""

    prompt_token_ids: list[int]


class _AddedToken(Struct):
    content: str
    special: bool = False


class _TokenizerFile(Struct):
    added_tokens: list[_AddedToken] = []
    added_tokens_decoder: dict[str, _AddedToken] = {}


def control_tokens_in(folder: Path, template: str | None) -> list[str]:
    """The special tokens of these weights, and the other added ones that the template writes."""
    added: list[_AddedToken] = []
    for path in (folder / "tokenizer.json", folder / "tokenizer_config.json"):
        with suppress(OSError, msgspec.DecodeError):  # Either may be absent, or hold Infinity.
            file = msgspec.json.decode(path.read_bytes(), type=_TokenizerFile)
            added += [*file.added_tokens, *file.added_tokens_decoder.values()]
    return [
        token.content
        for token in added
        if token.special or (is_markup(token.content) and token.content in (template or ""))
    ]


class VllmTokenizer:
    def __init__(self, client: HttpClient, model: str) -> None:
        self._client, self._model = client, model

    async def tokens(self, body: dict[str, Any], seam: str = "") -> list[int]:
        """The prompt of a request's body, less the tokens of its seams."""
        asked = {name: body[name] for name in _PROMPT_FIELDS if name in body}
        if "messages" in body:
            asked["chat_template_kwargs"] = _variables(body)
        tokens = (await self._client.call("/tokenize", asked, _Tokens)).tokens
        if not seam:
            return tokens
        word, seamed = await self._encode("a"), await self._encode(f"a{seam}")
        return _without(tokens, seamed[len(word) :]) if seamed[: len(word)] == word else tokens

    async def exact(self, body: dict[str, Any], seam: str) -> ExactPrompt | None:
        """`None` if the seams must stay: media have no tokens, and a proxy may pass only /v1."""
        if all(isinstance(message["content"], str) for message in plain(body["messages"])):
            with suppress(Fault):
                return ExactPrompt(await self.tokens(body, seam))
        return None

    async def text(self, tokens: list[int]) -> str:
        body = {"model": self._model, "tokens": tokens}
        return (await self._client.call("/detokenize", body, _Text)).prompt

    async def added_tokens(self) -> list[str]:
        """For a server whose files are out of reach. It does not say which of them are special."""
        line_break, found = (await self._encode("\n"))[-1:], set[str]()
        for start in range(0, _MOST_IDS, _IDS_AT_ONCE):
            ids = range(start, start + _IDS_AT_ONCE)
            if not (
                pieces := (await self.text([t for id in ids for t in (id, *line_break)])).split()
            ):
                break
            found.update(filter(is_markup, pieces))
        return list(found)

    async def _encode(self, text: str) -> list[int]:
        body = {"model": self._model, "prompt": text, "add_special_tokens": False}
        return (await self._client.call("/tokenize", body, _Tokens)).tokens


def _variables(body: dict[str, Any]) -> dict[str, Any]:
    """What the chat route would give the template. The tokenizer's route has only this field."""
    names = body.keys() & {"documents", "reasoning_effort"}
    variables: dict[str, Any] = {name: body[name] for name in names}
    if "reasoning_effort" in body:
        variables["enable_thinking"] = body["reasoning_effort"] != "none"
    return variables | dict(plain(body.get("chat_template_kwargs", {})))


def _without(tokens: list[int], run: list[int]) -> list[int]:
    kept: list[int] = []
    for token in tokens:
        kept.append(token)
        if run and token == run[-1] and kept[-len(run) :] == run:
            del kept[-len(run) :]
    return kept
