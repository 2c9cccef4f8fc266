"""An inference route as plain ASGI. FastAPI's own handling would cost more than the whole relay."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeAlias

from starlette.types import Receive, Scope, Send

from engines.spec import Task
from gateway.api.call import Call
from gateway.api.errors import error_response, for_client
from gateway.api.guards.body import read_json
from gateway.api.headers import request_id
from gateway.api.refusals import record_refusal
from gateway.api.responder import Responder
from gateway.runtime.runtime import Runtime

Handler: TypeAlias = Callable[[Runtime, Call, Responder], Awaitable[None]]
"""Calling it validates the request; awaiting the result hands it to the runtime and replies.

Either may raise `GatewayError`, but not once the reply has started.
"""


@dataclass(frozen=True)
class InferenceEndpoint:
    runtime: Runtime
    task: Task
    handle: Handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = answering = None
        try:
            body, size_bytes = await read_json(scope, receive, self.runtime.config.limits)
            with Responder(receive, send) as responder:
                call = await Call.of(scope, body, size_bytes, self.runtime, self.task)
                answering = self.handle(self.runtime, call, responder)
                await answering
        except Exception as raised:
            error = for_client(raised, request_id(scope))
            if answering is None:
                record_refusal(self.runtime.events, scope, error, call.model.name if call else "")
            await error_response(error, scope)(scope, receive, send)
