"""The handler for Responses."""

import time
from collections.abc import Awaitable

from msgspec import Raw

from gateway.api.call import Call
from gateway.api.headers import new_id
from gateway.api.relay import relay
from gateway.api.responder import Responder
from gateway.api.responses.output import Response
from gateway.api.responses.reply import ResponseReply
from gateway.api.responses.request import ResponsesRequest, order_response, refuse_state
from gateway.api.validation import parse
from gateway.runtime.runtime import Runtime


def respond(runtime: Runtime, call: Call, responder: Responder) -> Awaitable[None]:
    """Answer a chat, in the Responses dialect."""
    refuse_state(call)
    request = parse(ResponsesRequest, call.fields)
    settings, order, toolbox = order_response(call, request)
    response = Response(
        id=new_id("resp_"),
        created_at=int(time.time()),
        model=call.name,
        instructions=request.instructions,
        max_output_tokens=settings.max_tokens,
        temperature=settings.temperature,
        top_p=settings.top_p,
        tools=call.fields.get("tools", Raw(b"[]")),
        tool_choice=call.fields.get("tool_choice", Raw(b'"auto"')),
        parallel_tool_calls=settings.parallel_tool_calls,
        text=call.fields.get("text", Raw(b'{"format":{"type":"text"}}')),
        metadata=request.metadata,
    )
    return relay(runtime, order, ResponseReply(response, toolbox), responder)
