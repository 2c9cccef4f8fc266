"""The handler for chat completions."""

from collections.abc import Awaitable

from gateway.api.call import Call
from gateway.api.chat.reply import ChatReply
from gateway.api.chat.request import read_chat
from gateway.api.headers import new_id
from gateway.api.relay import relay
from gateway.api.responder import Responder
from gateway.runtime.runtime import Runtime


def chat(runtime: Runtime, call: Call, responder: Responder) -> Awaitable[None]:
    """Answer a chat."""
    settings, order = read_chat(call)
    return relay(runtime, order, ChatReply(new_id("chatcmpl-"), call.name, settings), responder)
