"""The `context` of /api/generate: a conversation, as numbers that the client sends back.

Ollama's are token ids, which only one tokenizer and one template can read. These are the messages
themselves, so any variant can go on from them, and the gateway stores nothing. A number either
begins a message and gives its role, or holds three bytes of its text.
"""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from gateway.api.chat.parts import Message, Role
from gateway.api.validation import MAX_VALUES, invalid

_WIDTH = 3  # Bytes in a number, which must fit a client's signed 32 bits.
_FIRST_ROLE = 256**_WIDTH
_ROLES: tuple[Role, ...] = ("system", "user", "assistant")
_PADDING = b"\xff"  # No UTF-8 text has it.
_MOST_NUMBERS = MAX_VALUES * 9 // 10  # Or the next request would be too large to take.

Context = list[Annotated[int, Meta(ge=0, lt=_FIRST_ROLE + len(_ROLES))]]


def as_context(messages: Sequence[Message]) -> list[int]:
    numbers = []
    for message in messages:
        assert isinstance(message.content, str)
        data = message.content.encode()[-_MOST_NUMBERS * _WIDTH :]
        data += _PADDING * (-len(data) % _WIDTH)
        numbers.append(_FIRST_ROLE + _ROLES.index(message.role))
        numbers += [int.from_bytes(data[at : at + _WIDTH]) for at in range(0, len(data), _WIDTH)]
    return numbers[-_MOST_NUMBERS:]


def read_context(numbers: Sequence[int]) -> list[Message]:
    """A client may keep only the end of it. A message that has lost its start is then skipped."""
    turns: list[tuple[Role, bytearray]] = []
    for number in numbers:
        if number >= _FIRST_ROLE:
            turns.append((_ROLES[number - _FIRST_ROLE], bytearray()))
        elif turns:
            turns[-1][1].extend(number.to_bytes(_WIDTH))
    if numbers and not turns:
        raise invalid(
            "context",
            "It did not come from this server, and another's token ids cannot be read. Begin "
            "again without it, or send the conversation to /api/chat.",
        )
    return [Message(role, data.rstrip(_PADDING).decode(errors="replace")) for role, data in turns]
