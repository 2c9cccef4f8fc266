"""What a llama-server's vocabulary holds, asked of the server, since it may be somebody else's."""

import re

from msgspec import Struct

from engines.constraints.compiler import Gbnf
from engines.errors import Refused, Unenforceable
from engines.http import HttpClient
from engines.messages import Tokens
from engines.offload import if_large
from engines.templates.control_tokens import drop_seams, is_markup

_IDS_AT_ONCE = 16_384  # Their pieces take the event loop about 5 ms to sift.
_ID = re.compile(r"<\[([0-9]{1,9})\]>")


class _Token(Struct, gc=False):
    piece: str | list[int]
    """Its bytes, if they are not whole characters."""
    id: int = 0

    def as_bytes(self) -> bytes:
        return self.piece.encode() if isinstance(self.piece, str) else bytes(self.piece)


class _Tokens(Struct):
    tokens: list[_Token]


class _Ids(Struct):
    tokens: list[int]


class _Text(Struct):
    content: str


class _Ending(Struct):
    finish_reason: str


class _Completion(Struct):
    choices: list[_Ending]


async def encode(
    client: HttpClient, model: str, text: str, seam: str = "", *, add_special: bool = False
) -> list[int]:
    body = {"model": model, "content": text, "add_special": add_special}
    tokens = (await client.call("/tokenize", body, _Ids)).tokens
    return await drop_seams(tokens, seam, lambda sample: encode(client, model, sample))


async def spelt(client: HttpClient, model: str, ids: list[int]) -> Tokens:
    tokens = await _tokens(client, model, await if_large(_distinct, ids))
    return Tokens(ids, {token.id: token.as_bytes() for token in tokens})


def _distinct(ids: list[int]) -> list[int]:
    found: set[int] = set()
    for start in range(0, len(ids), _IDS_AT_ONCE):
        found.update(ids[start : start + _IDS_AT_ONCE])
    return list(found)


async def decode(client: HttpClient, model: str, ids: list[int]) -> str:
    if (size := await _vocabulary_size(client)) and max(ids, default=0) >= size:
        raise Refused(f"`tokens` has a token id outside this model's 0 to {size - 1:,}.")
    return (await client.call("/detokenize", {"model": model, "tokens": ids}, _Text)).content


async def control_tokens(client: HttpClient, model: str) -> list[str]:
    """The special tokens, and those of the other added ones that the template writes.

    Some models have added tokens for ordinary text, such as Gemma's for HTML tags.
    """

    async def markup_in(content: str | list[int], *, special: bool = True) -> set[str]:
        pieces = (token.piece for token in await _tokens(client, model, content, special=special))
        return {piece for piece in pieces if isinstance(piece, str) and is_markup(piece)}

    ids, added = range(await _vocabulary_size(client)), set[str]()
    for start in ids[::_IDS_AT_ONCE]:
        added |= await markup_in(list(ids[start : start + _IDS_AT_ONCE]))
    special = added - await markup_in("\n".join(added), special=False)
    properties = await client.look_up("/props")
    templates = [properties.get(name, "") for name in ("chat_template", "chat_template_tool_use")]
    written = await markup_in("\n".join(templates))
    return [*special, *written, properties.get("media_marker", "<__media__>")]


async def refuse_unwritable(client: HttpClient, model: str, grammar: Gbnf) -> None:
    """Older builds abort, with every request in them, if a grammar leaves no token to write."""
    if grammar.characters:
        tokens = await _tokens(client, model, " ".join(grammar.characters))
        spelt = set(b"".join(token.as_bytes() for token in tokens).decode(errors="ignore"))
        if lacking := grammar.characters - (spelt - {"\0"}):  # To a grammar, NUL ends a text.
            raise Unenforceable(
                f"The constraint asks for U+{ord(min(lacking)):04X}, a character that this model "
                "cannot write on llama.cpp. Take it out."
            )
    size = await _vocabulary_size(client) if grammar.tokens else 0
    for term in grammar.tokens:
        name = term.removeprefix("!")
        if not name.startswith("<["):
            tokens = await _tokens(client, model, name)
        elif (number := _ID.fullmatch(name)) and not 0 < size <= int(number[1]):
            tokens = await _tokens(client, model, [int(number[1])])
        else:
            tokens = []
        if len(tokens) != 1:
            raise Refused(f"The `grammar` names `{name}`, which is not a token of this model.")
        if term == name and await _ends_an_answer(client, model, tokens[0]):
            raise Refused(
                f"The `grammar` names `{name}`, which ends an answer. Take it out: an answer ends "
                "by itself where its grammar does."
            )


async def _ends_an_answer(client: HttpClient, model: str, token: _Token) -> bool:
    """No route lists such tokens, so the model is made to write it."""
    if not (isinstance(token.piece, str) and is_markup(token.piece)):
        return False
    trial = {"prompt": "A", "max_tokens": 1, "temperature": 0, "logit_bias": [[token.id, 1000]]}
    reply = await client.call("completions", {"model": model, **trial}, _Completion)
    return reply.choices == [_Ending("stop")]


async def _tokens(
    client: HttpClient, model: str, content: str | list[int], *, special: bool = True
) -> list[_Token]:
    body = {"model": model, "content": content, "with_pieces": True, "parse_special": special}
    return (await client.call("/tokenize", body, _Tokens)).tokens


async def _vocabulary_size(client: HttpClient) -> int:
    match await client.look_up("models"):
        case {"data": [{"meta": {"n_vocab": int(size)}}]}:
            return size
    return 0
