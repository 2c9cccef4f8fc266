"""An inference route as plain ASGI. FastAPI's own handling would cost more than the whole relay."""

from collections.abc import Awaitable, Callable, Collection, Coroutine, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, ClassVar, Self, TypeAlias
from urllib.parse import unquote
from zlib import crc32

from msgspec import Meta, Raw, Struct
from msgspec.structs import replace
from starlette.types import Receive, Scope, Send

from engines.offload import TooLargeForTheLoop, if_large
from engines.spec import Feature, Task
from gateway.api import headers
from gateway.api.errors import error_response, for_client, record_refusal
from gateway.api.footprint import MEASURED_BYTES, charge
from gateway.api.guards import client_of, names_for
from gateway.api.headers import request_id
from gateway.api.ignored import naming_ignored, refuse_constraints
from gateway.api.models import meant_name
from gateway.api.reply import Responder
from gateway.api.spellings import respell
from gateway.api.truncation import SWITCHES, TruncationFields, read_truncation
from gateway.api.validation import NULL, Arriving, decode, invalid, read_json
from gateway.config.schema import ModelConfig
from gateway.errors import GatewayError
from gateway.runtime.keys import ApiClient
from gateway.runtime.request import Job, Model
from gateway.runtime.runtime import Runtime
from gateway.scheduling.types import Priority

CHARACTERS_PER_TOKEN = 4  # OpenAI's rule of thumb for English; the engine counts exactly.

# A shorter prefix is read too quickly to be worth a choice of engine.
_LONG_TOKENS = 512
_PREFIX_BYTES = [2048 << doublings for doublings in range(9)]

_ROUTES = {
    Task.CHAT: "/v1/chat/completions",
    Task.EMBEDDING: "/v1/embeddings",
    Task.RERANK: "/v1/rerank",
}


class ModelRequest(TruncationFields, kw_only=True):
    model: Annotated[
        str, Meta(description="A name from /v1/models. Optional if only one serves this route.")
    ] = ""

    passes_on: ClassVar[bool] = False
    """True if the fields that it does not declare go to the engine."""
    refers_to_stored: ClassVar[bool] = False
    """True if it can bring in stored items, so that a small body may hold much memory."""
    any_task: ClassVar[bool] = False
    feature: ClassVar[Feature | None] = None
    """What a model must have to be taken for a request that names none."""


class RawRequest(Struct, frozen=True, kw_only=True):
    """A request whose model and headers have been read, and whose fields are still raw JSON."""

    id: str
    trace_id: str
    name: str
    """The model as the client named it, which is how the reply names it."""
    model: Model
    config: ModelConfig
    fields: dict[str, Raw]
    """The body, without its nulls, and under the names that the route declares."""
    respelt: Collection[str]
    """The other names that the client used."""
    size_bytes: int
    client: ApiClient | None
    key: str
    """The API key, which owns what the request stores."""
    pin: str | None
    conversation: bytes | None
    side_task: bool
    priority: Priority
    may_fetch: bool
    """Engines may be given http(s) URLs."""
    admin: bool = False
    """The client may use /admin/*. Only the routes that need to know set it."""

    @classmethod
    async def of(
        cls,
        scope: Scope,
        fields: dict[str, Raw],
        respelt: Collection[str],
        size_bytes: int,
        runtime: Runtime,
        task: Task,
        *,
        any_task: bool = False,
        feature: Feature | None = None,
    ) -> Self:
        name = decode(str, fields["model"], "model") if "model" in fields else ""
        name = name or await _only_model(runtime, task, names_for(scope, runtime.config), feature)
        if name not in runtime.config.names:
            await await_if_new(runtime, name)
        config, client = runtime.config, client_of(scope)
        names = client.names(config) if client else config.names
        meant = name if name in names else meant_name(name, names)
        model = await runtime.model(meant)
        if model.name not in names:
            model = replace(model, granted_as=meant)
        if model.task is not task and not any_task:
            raise invalid(
                "model", f"The task of `{name}` is {model.task}. Use {_ROUTES[model.task]}."
            )
        sent: dict[bytes, bytes] = dict(scope["headers"])
        side_task = bool(sent.get(headers.TASK))
        return cls(
            id=headers.request_id(scope),
            trace_id=headers.trace_id(sent),
            name=name,
            model=model,
            config=config.models[model.name],
            fields=fields,
            respelt=respelt,
            size_bytes=size_bytes,
            client=client,
            key=scope.get("gearshift.key", ""),
            pin=unquote(pin) if (pin := sent.get(headers.VARIANT)) else None,
            conversation=sent.get(headers.CONVERSATION),
            side_task=side_task,
            priority=_priority(
                sent.get(headers.PRIORITY), side_task, client.key.rank if client else None
            ),
            may_fetch=config.server.fetch_images,
        )

    def job(
        self,
        prompt_tokens: int,
        *,
        needs: frozenset[Feature] = frozenset(),
        tools_optional: bool = False,
        opening: Hashable = None,
        parts: Sequence[Raw | bytes] = (),
    ) -> Job:
        """`opening` is what later turns will repeat. `parts` are the whole prompt, in its order."""
        conversation = self.conversation or opening
        truncation = None
        if not (SWITCHES.isdisjoint(self.fields) and SWITCHES.isdisjoint(self.model.defaults)):
            truncation = read_truncation(self.fields, self.model.defaults)
        if truncation and truncation.prompt_tokens:
            prompt_tokens = min(prompt_tokens, truncation.prompt_tokens)
        return Job(
            id=self.id,
            trace_id=self.trace_id,
            model=self.model,
            size_bytes=self.size_bytes,
            prompt_tokens=prompt_tokens,
            needs=needs,
            tools_optional=tools_optional,
            pin=self.pin,
            conversation=None if conversation is None else hash(conversation),
            prefixes=_prefixes(parts, prompt_tokens) if prompt_tokens >= _LONG_TOKENS else (),
            side_task=self.side_task,
            priority=self.priority,
            client=self.client.name if self.client else "",
            quota=self.client.quota if self.client else None,
            truncation=truncation,
        )


async def await_if_new(runtime: Runtime, name: str) -> None:
    """A name that means no model yet may be of one that was pulled a moment ago."""
    try:
        meant_name(name, runtime.config.names)
    except GatewayError:
        await runtime.refresh_models()


async def _only_model(
    runtime: Runtime, task: Task, granted: Mapping[str, str], feature: Feature | None
) -> str:
    """The clients of TEI and llama-server name no model, since those servers have only one."""
    own = [name for name, model in granted.items() if name == model or model not in granted]
    models = {name: await runtime.model(name) for name in own}
    names = [name for name, model in models.items() if model.task is task]
    if len(names) > 1 and feature:
        names = [name for name in names if feature in models[name].features]
    if len(names) != 1:
        raise invalid("model", "This field is required. GET /v1/models lists the names.")
    return names[0]


def estimate_tokens(prompt: str | list[int]) -> int:
    return len(prompt) // CHARACTERS_PER_TOKEN + 1 if isinstance(prompt, str) else len(prompt)


def _prefixes(parts: Sequence[Raw | bytes], tokens: int) -> tuple[tuple[int, int], ...]:
    """A checksum of each prefix, at lengths that double, by which other requests can share it."""
    total, text = sum(map(len, parts)), b"".join(memoryview(p)[: _PREFIX_BYTES[-1]] for p in parts)
    view = memoryview(text)
    return tuple((crc32(view[:n]), tokens * n // total) for n in _PREFIX_BYTES if n <= len(text))


def _priority(sent: bytes | None, side_task: bool, of_key: Priority | None) -> Priority:
    """A key's priority is its default and its ceiling. The lower of two has the greater number."""
    if not sent:
        return Priority.LOW if side_task else Priority.NORMAL if of_key is None else of_key
    try:
        asked = Priority[sent.decode("latin-1").upper()]
    except KeyError:
        raise invalid(headers.PRIORITY.decode(), "Expected high, normal or low.") from None
    return asked if of_key is None else max(asked, of_key)


Handler: TypeAlias = Callable[[Runtime, RawRequest, Responder], Awaitable[None]]
"""Calling it validates the request; awaiting the result hands it to the runtime and replies.

For a large request the call is made in a thread, so it must leave the runtime's state alone.
Either may raise `GatewayError`, but not once the reply has started.
"""


@dataclass(frozen=True)
class InferenceEndpoint:
    runtime: Runtime
    task: Task
    handle: Handler
    request: type[Struct]

    @cached_property
    def _declared(self) -> frozenset[str]:
        return frozenset(self.request.__struct_fields__)

    @cached_property
    def _kind(self) -> type[ModelRequest]:
        return self.request if issubclass(self.request, ModelRequest) else ModelRequest

    @cached_property
    def _unmeasured_bytes(self) -> int:
        return 0 if self._kind.refers_to_stored else MEASURED_BYTES

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        model, reply = "", None
        try:
            body, size_bytes = await read_json(scope, receive, self.runtime.config.limits)
            with Responder(receive, send) as responder:
                with Arriving(size_bytes):
                    raw = await self._read(scope, body, size_bytes, responder)
                    model = raw.model.name
                    if size_bytes <= self._unmeasured_bytes:
                        reply = self.handle(self.runtime, raw, responder)
                    else:
                        reply = await self._translate(raw, responder)
                del body, raw  # While it waits, it holds only what it was charged for.
                await reply
        except Exception as raised:
            error = for_client(raised, request_id(scope))
            if reply is None:
                record_refusal(self.runtime.events, scope, error, model)
            await error_response(error, scope)(scope, receive, send)

    async def _translate(self, raw: RawRequest, responder: Responder) -> Awaitable[None]:
        """Translate it, off the event loop if it is large, and charge it for what it then holds."""
        try:
            return await self._measured(raw, responder)
        except TooLargeForTheLoop:  # It is now known to be large.
            return await self._measured(raw, responder)

    async def _measured(self, raw: RawRequest, responder: Responder) -> Awaitable[None]:
        def handle(unless_awaited: ExitStack) -> Awaitable[None]:
            reply = self.handle(self.runtime, raw, responder)
            if isinstance(reply, Coroutine):
                unless_awaited.callback(reply.close)
            charge(reply, raw.fields.values(), raw.size_bytes, most_bytes)
            return reply

        most_bytes = self.runtime.config.limits.max_queued_bytes
        with ExitStack() as unless_awaited:
            reply = await if_large(handle, unless_awaited)
            unless_awaited.pop_all()
        return reply

    async def _read(
        self, scope: Scope, body: dict[str, Raw], size_bytes: int, responder: Responder
    ) -> RawRequest:
        fields = {name: value for name, value in body.items() if value != NULL}
        kind = self._kind
        respelt: dict[str, str] = {}
        if undeclared := not self._declared.issuperset(fields):
            fields, respelt = await if_large(respell, self.request, fields)
        raw = await RawRequest.of(
            scope,
            fields,
            respelt,
            size_bytes,
            self.runtime,
            self.task,
            any_task=kind.any_task,
            feature=kind.feature,
        )
        if undeclared and (unknown := fields.keys() - self._declared - respelt.keys()):
            sent_to = raw.config if kind.passes_on else None
            if self.task is Task.CHAT:
                unread = {name: fields[name] for name in unknown}
                await if_large(refuse_constraints, unread, sent_to, raw.pin)
            responder.send = naming_ignored(responder.send, unknown, sent_to)
        return raw
