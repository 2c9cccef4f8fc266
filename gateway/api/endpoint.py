"""An inference route as plain ASGI. FastAPI's own handling would cost more than the whole relay."""

from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Annotated, Self, TypeAlias
from urllib.parse import unquote

from msgspec import Meta, Raw, Struct
from starlette.types import Receive, Scope, Send

from engines.spec import Feature, Task
from gateway.api import headers
from gateway.api.errors import error_response, for_client, record_refusal
from gateway.api.headers import request_id
from gateway.api.reply import Responder
from gateway.api.validation import decode, invalid, read_json
from gateway.runtime.request import Job, Model
from gateway.runtime.runtime import Runtime
from gateway.scheduling.types import Priority

CHARACTERS_PER_TOKEN = 4  # OpenAI's rule of thumb for English; the engine counts exactly.

_NULL = Raw(b"null")
_ROUTES = {
    Task.CHAT: "/v1/chat/completions",
    Task.EMBEDDING: "/v1/embeddings",
    Task.RERANK: "/v1/rerank",
}


class ModelRequest(Struct, kw_only=True):
    model: Annotated[str, Meta(description="A name from /v1/models.")]


class RawRequest(Struct, frozen=True, kw_only=True):
    """A request whose model and headers have been read, and whose fields are still raw JSON."""

    id: str
    name: str
    """The model as the client named it, which is how the reply names it."""
    model: Model
    fields: dict[str, Raw]
    """The body, without its nulls."""
    size_bytes: int
    client: str
    key: str
    """The API key, which owns what the request stores."""
    pin: str | None
    conversation: bytes | None
    side_task: bool
    priority: Priority
    may_fetch: bool
    """Engines may be given http(s) URLs."""

    @classmethod
    async def of(
        cls, scope: Scope, body: dict[str, Raw], size_bytes: int, runtime: Runtime, task: Task
    ) -> Self:
        fields = {name: value for name, value in body.items() if value != _NULL}
        if "model" not in fields:
            raise invalid("model", "This field is required. GET /v1/models lists the names.")
        name = decode(str, fields["model"], "model")
        model = await runtime.model(name)
        if model.task is not task:
            raise invalid(
                "model", f"The task of `{name}` is {model.task}. Use {_ROUTES[model.task]}."
            )
        sent: dict[bytes, bytes] = dict(scope["headers"])
        side_task = bool(sent.get(headers.TASK))
        return cls(
            id=headers.request_id(scope),
            name=name,
            model=model,
            fields=fields,
            size_bytes=size_bytes,
            client=scope.get("gearshift.client") or "",
            key=scope.get("gearshift.key", ""),
            pin=unquote(sent.get(headers.VARIANT, b"")) or None,
            conversation=sent.get(headers.CONVERSATION),
            side_task=side_task,
            priority=_priority(sent.get(headers.PRIORITY), side_task),
            may_fetch=runtime.config.server.fetch_images,
        )

    def job(
        self,
        prompt_tokens: int,
        *,
        needs: frozenset[Feature] = frozenset(),
        tools_optional: bool = False,
        opening: Hashable = None,
    ) -> Job:
        """`opening` is the part of the prompt that later turns will repeat."""
        conversation = self.conversation or opening
        return Job(
            id=self.id,
            model=self.model,
            size_bytes=self.size_bytes,
            prompt_tokens=prompt_tokens,
            needs=needs,
            tools_optional=tools_optional,
            pin=self.pin,
            conversation=None if conversation is None else hash(conversation),
            side_task=self.side_task,
            priority=self.priority,
            client=self.client,
        )


def estimate_tokens(prompt: str | list[int]) -> int:
    return len(prompt) // CHARACTERS_PER_TOKEN + 1 if isinstance(prompt, str) else len(prompt)


def _priority(sent: bytes | None, side_task: bool) -> Priority:
    if not sent:
        return Priority.LOW if side_task else Priority.NORMAL
    try:
        return Priority[sent.decode("latin-1").upper()]
    except KeyError:
        raise invalid(headers.PRIORITY.decode(), "Expected high, normal or low.") from None


Handler: TypeAlias = Callable[[Runtime, RawRequest, Responder], Awaitable[None]]
"""Calling it validates the request; awaiting the result hands it to the runtime and replies.

Either may raise `GatewayError`, but not once the reply has started.
"""


@dataclass(frozen=True)
class InferenceEndpoint:
    runtime: Runtime
    task: Task
    handle: Handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        raw = reply = None
        try:
            body, size_bytes = await read_json(scope, receive, self.runtime.config.limits)
            with Responder(receive, send) as responder:
                raw = await RawRequest.of(scope, body, size_bytes, self.runtime, self.task)
                reply = self.handle(self.runtime, raw, responder)
                await reply
        except Exception as raised:
            error = for_client(raised, request_id(scope))
            if reply is None:
                record_refusal(self.runtime.events, scope, error, raw.model.name if raw else "")
            await error_response(error, scope)(scope, receive, send)
