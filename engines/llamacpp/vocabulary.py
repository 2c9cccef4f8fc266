"""A llama-server's control tokens, asked of the server, since it may be somebody else's."""

from msgspec import Struct

from engines.http import HttpClient
from engines.templates.control_tokens import is_markup

_IDS_AT_ONCE = 16_384  # Their pieces take the event loop about 5 ms to sift.


class _Token(Struct, gc=False):
    piece: str | list[int]
    """Its bytes, if they are not whole characters."""


class _Tokens(Struct):
    tokens: list[_Token]


async def control_tokens(client: HttpClient, model: str) -> list[str]:
    """The special tokens, and those of the other added ones that the template writes.

    Some models have added tokens for ordinary text, such as Gemma's for HTML tags.
    """

    async def markup_in(content: str | list[int], *, special: bool = True) -> set[str]:
        body = {"model": model, "content": content, "with_pieces": True, "parse_special": special}
        pieces = (token.piece for token in (await client.call("/tokenize", body, _Tokens)).tokens)
        return {piece for piece in pieces if isinstance(piece, str) and is_markup(piece)}

    ids, added = range(await _vocabulary_size(client)), set[str]()
    for start in ids[::_IDS_AT_ONCE]:
        added |= await markup_in(list(ids[start : start + _IDS_AT_ONCE]))
    special = added - await markup_in("\n".join(added), special=False)
    properties = await client.look_up("/props")
    templates = [properties.get(name, "") for name in ("chat_template", "chat_template_tool_use")]
    written = await markup_in("\n".join(templates))
    return [*special, *written, properties.get("media_marker", "<__media__>")]


async def _vocabulary_size(client: HttpClient) -> int:
    match await client.look_up("models"):
        case {"data": [{"meta": {"n_vocab": int(size)}}]}:
            return size
    return 0
