"""The handlers for Messages."""

from collections.abc import Awaitable

from msgspec import Struct

from gateway.api.call import Call
from gateway.api.headers import ESTIMATED, of_route
from gateway.api.messages.reply import MessageReply
from gateway.api.messages.request import CountRequest, MessagesRequest, order_message
from gateway.api.relay import relay
from gateway.api.responder import Responder
from gateway.api.validation import parse
from gateway.runtime.runtime import Runtime


class TokenCount(Struct):
    input_tokens: int


def create_message(runtime: Runtime, call: Call, responder: Responder) -> Awaitable[None]:
    """Answer a chat, in Anthropic's dialect."""
    order = order_message(call, parse(MessagesRequest, call.fields))
    return relay(runtime, order, MessageReply(call.name), responder)


def count_tokens(runtime: Runtime, call: Call, responder: Responder) -> Awaitable[None]:
    """Measure a prompt, with the model's template applied."""
    [(job, generation)] = order_message(call, parse(CountRequest, call.fields)).work

    async def answer() -> None:
        route, count = await runtime.count_tokens(job, generation)
        responder.headers = of_route(route)
        if count is None:
            responder.headers.append((ESTIMATED, b"true"))
        await responder.json(TokenCount(job.prompt_tokens if count is None else count))

    return answer()
