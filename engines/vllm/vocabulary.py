"""vLLM's tokenizer, through its routes: prompts as text or as tokens, and the control tokens."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from engines.errors import Fault, Unenforceable
from engines.http import HttpClient, plain
from engines.messages import Tokens
from engines.offload import if_large
from engines.templates.control_tokens import drop_seams, is_markup

_PROMPT_FIELDS = (
    *("model", "prompt", "messages", "tools"),
    *("continue_final_message", "add_generation_prompt", "add_special_tokens"),
)
_IDS_AT_ONCE = 16_384
_MOST_IDS = 2**19  # Twice the largest vocabulary in use.
# A byte-level vocabulary spells each byte as one visible character: itself, or the next from U+100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + at): byte for at, byte in enumerate(sorted({*range(0x100)} - {*_VISIBLE}))
}


class _Tokens(Struct):
    tokens: list[int]
    token_strs: list[str] | None = None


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
        return (await self.tokenize(body, seam)).ids

    async def tokenize(
        self, body: dict[str, Any], seam: str = "", *, spelt: bool = False
    ) -> Tokens:
        asked = {name: body[name] for name in _PROMPT_FIELDS if name in body}
        if "messages" in body:
            asked["chat_template_kwargs"] = await if_large(_variables, body)
        reply = await self._client.call("/tokenize", asked | {"return_token_strs": spelt}, _Tokens)
        pieces = {}
        if spelt:
            space = {"model": self._model, "prompt": "a a", "return_token_strs": True}
            sample = await self._client.call("/tokenize", space, _Tokens)
            if reply.token_strs is None or sample.token_strs is None:
                raise Unenforceable("This vLLM is too old to spell out tokens. Upgrade it.")
            byte_level = "Ġ" in "".join(sample.token_strs)
            spellings = dict(zip(reply.tokens, reply.token_strs, strict=False))
            pieces = {id: _bytes_of(text, byte_level=byte_level) for id, text in spellings.items()}
        return Tokens(await drop_seams(reply.tokens, seam, self._encode), pieces)

    async def exact(self, body: dict[str, Any], seam: str) -> ExactPrompt | None:
        """`None` if the seams must stay: media have no tokens, and a proxy may pass only /v1."""
        messages = await if_large(plain, body["messages"])
        if all(isinstance(message["content"], str) for message in messages):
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


def _bytes_of(spelling: str, *, byte_level: bool) -> bytes:
    """vLLM gives a token as its vocabulary spells it. An added token is spelt as it is."""
    if byte_level:
        known = _BYTE_OF.keys() >= set(spelling)
        return bytes(map(_BYTE_OF.__getitem__, spelling)) if known else spelling.encode()
    if match := re.fullmatch(r"<0x([0-9A-F]{2})>", spelling):
        return bytes.fromhex(match[1])
    return spelling.replace("▁", " ").encode()
