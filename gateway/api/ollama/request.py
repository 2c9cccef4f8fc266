"""What Ollama's inference routes share: their endpoint, `options`, and the fields to ignore."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any

from msgspec import Meta, Raw, Struct, field
from msgspec.structs import replace
from starlette.types import Scope

from engines.fields import ENGINE_FIELDS
from engines.offload import if_large
from engines.spec import Task
from gateway.api.chat.request import Effort
from gateway.api.endpoint import InferenceEndpoint, ModelRequest, RawRequest
from gateway.api.guards import is_admin
from gateway.api.ignored import naming_ignored, refuse_constraints
from gateway.api.reply import Responder
from gateway.api.sampling import (
    Alternatives,
    Fraction,
    Penalty,
    Seed,
    Stops,
    Temperature,
    TopK,
    present,
)
from gateway.api.spellings import Respelt, respell
from gateway.api.validation import MAX_FIELDS, NO_LIMIT, NULL, decode, invalid, parse

_ROUTES = {Task.CHAT: "/api/chat", Task.EMBEDDING: "/api/embed", Task.RERANK: "/v1/rerank"}
# Ollama's, for what neither the request nor the model sets. Its users have tuned prompts to them.
_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "max_tokens": NO_LIMIT}
_QUOTED = (Raw(b'"true"'), Raw(b'"false"'))  # As a form's text box gives them.


class Options(Struct, kw_only=True):
    """An engine's own settings, such as `mirostat`, go to it. Any other is named as ignored."""

    num_predict: (
        Annotated[int, Meta(description="0 or less: until the context is full.")] | None
    ) = None
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    repeat_penalty: Annotated[float, Meta(ge=0, le=10)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: Seed | None = None
    stop: str | Stops | None = None

    def in_chat(self) -> dict[str, Any]:
        length = self.num_predict
        return present(
            max_tokens=NO_LIMIT if length is not None and length <= 0 else length,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=1.0 if self.repeat_penalty == 0 else self.repeat_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            seed=self.seed,
            stop=self.stop,
        )


class OllamaRequest(ModelRequest, kw_only=True):
    options: Options = field(default_factory=Options)
    keep_alive: Annotated[
        float | str | None,
        Meta(description='How long the model stays loaded: seconds, or such as "10m". For admins.'),
    ] = None


class AnswerRequest(OllamaRequest, kw_only=True):
    stream: bool = True
    format: Annotated[str | dict[str, Any], Meta(description='"json", or a JSON Schema.')] = ""
    think: bool | Effort | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @property
    def thinking(self) -> bool | None:
        return None if self.think is None else self.think not in (False, "none")


class OllamaEndpoint(InferenceEndpoint):
    """Puts `options` beside the other fields, since people write each kind in the other's place.

    A model of any task is let through, because `ollama stop` unloads every kind by /api/generate.
    """

    async def _read(
        self, scope: Scope, body: dict[str, Raw], size_bytes: int, responder: Responder
    ) -> RawRequest:
        fields, respelt = await if_large(self._flattened, body)
        raw = await RawRequest.of(
            scope, fields, respelt, size_bytes, self.runtime, self.task, any_task=True
        )
        return replace(raw, admin=is_admin(scope))

    def _flattened(self, body: dict[str, Raw]) -> Respelt:
        """Where a field is in both places, it counts in the one where it belongs."""
        outer = {name: value for name, value in body.items() if value != NULL}
        options = decode(dict[str, Raw], outer.pop("options", b"{}"), "options")
        if len(options) > MAX_FIELDS:
            raise invalid(
                "options", f"It has {len(options):,} fields; the limit is {MAX_FIELDS:,}."
            )
        inner = {name: value for name, value in options.items() if value != NULL}
        declared = {name: value for name, value in outer.items() if name in self._declared}
        fields = outer | inner | declared
        if fields.get("think") in _QUOTED:
            fields["think"] = Raw(bytes(fields["think"]).strip(b'"'))
        return respell(self.request, fields)


def check_task(raw: RawRequest, task: Task) -> None:
    if (actual := raw.model.task) is not task:
        raise invalid("model", f"The task of `{raw.name}` is {actual}. Use {_ROUTES[actual]}.")


def undeclared(raw: RawRequest, request: OllamaRequest) -> dict[str, Raw]:
    """The request's options, and any field that Ollama does not have."""
    declared = request.__struct_fields__
    return {name: value for name, value in raw.fields.items() if name not in declared}


def ignore(responder: Responder, names: Collection[str]) -> None:
    if names:
        responder.send = naming_ignored(responder.send, list(names), None)


def read_settings(raw: RawRequest, request: AnswerRequest, responder: Responder) -> dict[str, Any]:
    """The fields that OpenAI's chats and completions have in common."""
    given, respelt = respell(Options, undeclared(raw, request))
    unknown = {
        name: value
        for name, value in given.items()
        if name not in Options.__struct_fields__ and name not in respelt
    }
    for_engines = {
        name: unknown.pop(name)
        for name in list(unknown)
        if name in ENGINE_FIELDS or name in raw.config.engine_fields
    }
    if not request.format:
        refuse_constraints(unknown, None, None)
    if request.top_logprobs and not request.logprobs:
        ignore(responder, ["top_logprobs"])
    ignore(responder, unknown)
    if for_engines:
        responder.send = naming_ignored(responder.send, list(for_engines), raw.config)
    return {
        **_defaults(raw.model.defaults),
        **for_engines,
        **parse(Options, given).in_chat(),
        **present(response_format=_response_format(request.format)),
        "stream": request.stream,
        "n": 1,
    }


def _defaults(own: Mapping[str, Any]) -> dict[str, Any]:
    chosen = {name.replace("_completion", "") for name, value in own.items() if value is not None}
    return {name: value for name, value in _DEFAULTS.items() if name not in chosen}


def _response_format(wanted: str | dict[str, Any]) -> dict[str, Any] | None:
    if wanted == "":
        return None
    if wanted in ("json", {}):
        return {"type": "json_object"}
    if isinstance(wanted, str):  # A form's text box gives a schema as its text.
        if not wanted.lstrip().startswith("{"):
            raise invalid("format", 'Expected "json", or a JSON Schema.')
        wanted = decode(dict[str, Any], wanted.encode(), "format")
    return {"type": "json_schema", "json_schema": {"schema": wanted}}
