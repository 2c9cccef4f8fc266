"""Every configuration key. The docstrings become the descriptions in the JSON Schema."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from engines.registry import ENGINES
from engines.spec import Feature, Spec, Speculation, Task
from gateway.config.units import Duration, RequestRate, Size, TokenBudget, parse_duration
from gateway.config.words import split_command, split_words
from gateway.errors import suggest
from gateway.scheduling.types import Priority, Role


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _snake_case(value: object) -> object:
    return value.strip().lower().replace("-", "_") if isinstance(value, str) else value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _off(value: object) -> object:
    return "off" if value is False or _lower(value) in ("off", "false", "none", "no") else value


AnyCase = BeforeValidator(_lower)
OneOrMany = BeforeValidator(_listed, json_schema_input_type=str | list[str])
Strings = Annotated[tuple[str, ...], OneOrMany]
DeviceName = Annotated[str, AnyCase]
Text = Annotated[str, Field(min_length=1)]
Words = Annotated[tuple[str, ...], BeforeValidator(split_words, str | list[str])]
Command = Annotated[tuple[str, ...], BeforeValidator(split_command, str | list[str])]
Timeout = Annotated[Duration, Field(gt=0)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
    )

    @model_validator(mode="before")
    @classmethod
    def _keys_as_people_type_them(cls, data: object) -> object:
        """`Idle-Timeout` is `idle_timeout`, and a key with nothing after it is unset."""
        if not isinstance(data, dict):
            return data
        section = {}
        for typed, value in data.items():
            key = str(typed).lower().replace("-", "_")
            if key in section:
                raise ValueError(f"`{key}` is given twice")
            if value is not None or key not in cls.model_fields:
                section[key] = value
        return section


class ApiKey(Section):
    key: str = Field(min_length=1, repr=False)
    name: str | None = None
    """Stands for the key in logs, metrics and the status."""
    admin: bool = False
    """May use /admin/*."""
    rate: RequestRate | None = None
    """Most requests in a period, such as 60/min."""
    concurrency: PositiveInt | None = None
    """Most requests at once."""
    tokens: TokenBudget | None = None
    """Most tokens in a period, of prompts and answers together, such as 2M/day."""
    models: Annotated[Strings, Field(min_length=1)] | None = None
    """The only models that it may see and use. `*` stands for any text."""
    priority: Annotated[Literal["high", "normal", "low"], AnyCase] | None = None
    """That of its requests, and the highest that they may ask for."""

    @cached_property
    def rank(self) -> Priority | None:
        return Priority[self.priority.upper()] if self.priority else None

    @model_validator(mode="after")
    def _admins_see_everything(self) -> Self:
        if self.admin and self.models:
            raise ValueError("an admin sees and controls every model; give `models` to another key")
        return self

    @field_validator("key")
    @classmethod
    def _is_no_variable(cls, key: str) -> str:
        if re.fullmatch(r"\$[A-Z_][A-Z0-9_]*", key):
            raise ValueError("this would be the key itself; write a variable as ${NAME}")
        return key


def _as_key(value: object) -> object:
    return {"key": value} if isinstance(value, str | int) else value


KeyOrString = Annotated[ApiKey, BeforeValidator(_as_key, json_schema_input_type=str | ApiKey)]


class Server(Section):
    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    api_keys: tuple[KeyOrString, ...] = ()
    allow_unauthenticated: bool = False
    """Serve on a non-loopback address although there is no API key."""
    open_metrics: bool = False
    """Serve /metrics without a key."""
    allowed_hosts: Strings = ()
    """Host names under which a keyless server may be reached, beyond the local ones."""
    cors_origins: Strings = ()
    """Web origins whose pages may call the API, such as https://chat.example.org."""
    fetch_images: bool = False
    """Let engines fetch http(s) image URLs named in requests."""
    continue_streams: bool = True
    """When an engine dies in mid-answer, finish the stream on another variant."""
    log_format: Annotated[Literal["text", "json"], AnyCase] = "text"
    log_level: Annotated[Literal["debug", "info", "warning", "error"], AnyCase] = "info"


class Limits(Section):
    max_queued: int = Field(default=1024, ge=0)
    """Requests that may wait."""
    max_queued_bytes: Size = 256 * 2**20
    """Total size of the requests that wait."""
    max_wait: Timeout = 300.0
    """How long a request may wait for a slot."""
    max_body: Annotated[Size, Field(gt=0)] = 32 * 2**20
    max_stored_bytes: Size = 256 * 2**20
    """Total size of the responses kept for `previous_response_id`. 0 keeps none."""
    max_stored_age: Timeout = 86400.0
    """How long a response is kept after its last use."""
    max_saved_prompt_bytes: Size = 8 * 2**30
    """Disk for the prompt caches of engines that have been swapped out. 0 saves none."""
    client_timeout: Timeout = 30.0
    """How long a client may take to send a request, or go without reading its answer."""
    start_timeout: Timeout = 600.0
    """How long an engine may take to become ready, downloads aside."""
    stall_timeout: Timeout = 120.0
    """How long an engine with work may produce nothing. Long prompts get more."""
    drain_timeout: Duration = 30.0
    """How long running requests get to finish at shutdown."""


class DeviceConfig(Section):
    memory: Size
    """What Gearshift may use, with no further reserve."""


class Replicas(Section):
    min: int = Field(default=0, ge=0)
    """Copies kept running whatever the load."""
    max: int = Field(default=1, ge=1, le=256)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        return self


class VariantConfig(Section):
    engine: Annotated[str, AnyCase] = Field(
        default_factory=str, json_schema_extra={"enum": list(ENGINES)}
    )
    """Default: each that reads the weights, or the one for a `command` or a `url`."""
    weights: str | None = None
    """A file, a folder, or owner/repo[@revision][:QUANT] on the Hugging Face hub."""
    role: Annotated[Role, AnyCase] | None = None
    """auto; fallback (only when no auto variant can serve); or pinned (only by header)."""
    device: Annotated[tuple[DeviceName, ...], OneOrMany] = ()
    """Where it runs; a list for several GPUs. Default: the GPU with most free memory."""
    memory: Size | None = None
    """Its footprint on each of its devices, in place of the estimate."""
    context: PositiveInt | None = None
    """Tokens per request."""
    slots: PositiveInt | None = None
    """Requests at once."""
    replicas: Replicas = Replicas()
    """Copies on different devices, added as load grows."""
    preload: bool = False
    idle_timeout: Annotated[Literal["never"] | Duration, AnyCase] | None = None
    """Stop when unused for this long. Default: 15m, or never if preloaded."""
    kv_cache: Annotated[str, AnyCase] | None = None
    """The cache's precision, such as q8_0 or fp8."""
    draft: str | None = None
    """Weights of a draft model, for speculative decoding."""
    speculation: Annotated[Speculation, AnyCase] = Speculation.AUTO
    """auto guesses tokens ahead without a draft model, wherever that pays; off never does."""
    lora: dict[Text, Text] = {}
    """LoRA adapters, by the model name under which each is served."""
    mmproj: Annotated[str, BeforeValidator(_off)] | None = None
    """A vision projector, or off. Default: the model's own, converted or found beside it."""
    chat_template: str | None = None
    """A Jinja file to use in place of the weights' own template."""
    trust_remote_code: bool = False
    """Let the engine run Python code that comes with the weights."""
    speed: dict[PositiveInt, PositiveFloat] = {}
    """A prior: total tokens a second by concurrency, such as {1: 187, 8: 156}."""
    start_time: Duration | None = None
    """A prior: how long it takes to start."""
    supports: dict[Annotated[Feature, BeforeValidator(_snake_case)], bool] = {}
    """Overrides what the adapter states, such as {tools: false}."""
    executable: str | None = None
    """Your own install of the engine: its program, or its Python for ExLlama."""
    args: Words = ()
    """Extra flags for the engine."""
    env: dict[str, str] = Field(default={}, repr=False)
    """Extra environment for the engine."""
    command: Command = ()
    """For `command`: the program and its arguments, with {port} or {socket} filled in."""
    stop_command: Command = ()
    """For `command`: what ends the server, such as `docker stop NAME`, if a signal would not."""
    url: str | None = None
    """For `openai`: the server's base URL, such as http://127.0.0.1:11434/v1."""
    remote_model: str | None = None
    """For `command` and `openai`: the model's name on that server."""
    api_key: str | None = Field(default=None, repr=False)
    """For `command` and `openai`: the key that the server wants."""

    _alternative: bool = False

    @property
    def is_alternative(self) -> bool:
        """True if it is one of several that were made for the engines that read its weights."""
        return self._alternative

    def as_alternative(self) -> Self:
        variant = self.model_copy()
        variant._alternative = True
        return variant

    @field_validator("engine")
    @classmethod
    def _is_registered(cls, name: str) -> str:
        if name not in ENGINES:
            raise ValueError(f"there is no engine `{name}`; {suggest(name, ENGINES)}")
        return name

    @field_validator("env")
    @classmethod
    def _names_are_names(cls, env: dict[str, str]) -> dict[str, str]:
        if any(not name or "=" in name for name in env):
            raise ValueError("write each variable as `NAME: value`, with no `=`")
        return env

    @field_validator("idle_timeout", mode="wrap")
    @classmethod
    def _one_error_for_both_forms(cls, value: object, parse: Callable[[object], object]) -> object:
        return parse(value if _lower(value) == "never" else parse_duration(value))


class Preset(Section):
    system: str | None = None
    """In place of the model's. An empty one means none."""
    defaults: dict[str, Any] = {}
    """Over the model's."""

    def defaults_over(self, inherited: Mapping[str, Any]) -> dict[str, Any]:
        merged = {**inherited, **self.defaults}
        if "max_tokens" in self.defaults and "max_completion_tokens" not in self.defaults:
            merged.pop("max_completion_tokens", None)  # It would win.
        if own := self.defaults.get("chat_template_kwargs"):
            merged["chat_template_kwargs"] = (inherited.get("chat_template_kwargs") or {}) | own
        return merged


class ModelSettings(Section):
    task: Annotated[Task, AnyCase] | None = None
    """Detected from the weights when unset."""
    aliases: Strings = ()
    system: str = ""
    """The system prompt of a chat that does not begin with its own."""
    defaults: dict[str, Any] = {}
    """Request fields to use where a request has none, such as {temperature: 0.7}."""
    presets: dict[Text, Preset] = {}
    """Further names, each with its own system prompt and defaults, on the same engines."""
    engine_fields: Strings = ()
    """Request fields that its engines read, and that Gearshift does not know of."""
    accept_token_ids: bool = False
    """Embed token ids. Set it only if every client makes them with this model's own tokenizer."""


class ShortModel(VariantConfig, ModelSettings):
    """A model with the keys of its one variant directly under it."""


def _as_variant(value: object) -> object:
    return {"weights": value} if isinstance(value, str) else value


VariantOrWeights = Annotated[VariantConfig, BeforeValidator(_as_variant, str | VariantConfig)]


class ModelConfig(ModelSettings):
    variants: dict[str, VariantOrWeights] = Field(min_length=1)

    @cached_property
    def adapters(self) -> list[str]:
        return sorted({name for variant in self.variants.values() for name in variant.lora})

    @property
    def other_names(self) -> list[str]:
        return [*self.aliases, *self.presets, *self.adapters]


UNNAMED = re.compile(r"\[(\d*)\]")
"""A short form's variant is called `[]`, or `[0]` in a list, until its engine gives it a name."""


def _as_model(value: object) -> object:
    """Bring each short form to the long one."""
    if isinstance(value, list):
        return {"variants": {f"[{index}]": each for index, each in enumerate(value)}}
    value = _as_variant({} if value is None else value)
    if not isinstance(value, dict) or "variants" in map(_snake_case, value):
        return value
    own = {key: each for key, each in value.items() if _snake_case(key) in ModelConfig.model_fields}
    return own | {"variants": {"[]": {key: value[key] for key in value if key not in own}}}


ModelInAnyForm = Annotated[
    ModelConfig, BeforeValidator(_as_model, str | list[str] | ShortModel | ModelConfig)
]


class Cluster(Section):
    ray_address: Annotated[str, AnyCase]
    """The Ray cluster to join: its head as host:port, or auto."""
    node_port: int = Field(default=0, ge=0, le=65535)
    """The port on which each node passes tokens to the gateway. Default: any free one."""

    @field_validator("ray_address")
    @classmethod
    def _is_a_head(cls, address: str) -> str:
        host, _, port = address.rpartition(":")
        is_port = port.isdecimal() and int(port) <= 65535
        if address != "auto" and not (host and "/" not in host and is_port):
            raise ValueError("give the address of Ray's head, such as 10.0.0.1:6379, or auto")
        return address


@dataclass(frozen=True)
class Origin:
    """Where a configuration was written, for mistakes found later. It is no part of its value."""

    name: str = field(default="configuration", compare=False)
    lines: Mapping[tuple[str | int, ...], int] = field(default_factory=dict, compare=False)


class Config(Section):
    version: int = Field(default=1, ge=1)
    """The format of this file."""
    server: Server = Server()
    limits: Limits = Limits()
    devices: dict[DeviceName, DeviceConfig] = {}
    """Caps a detected device, or declares one that cannot be read."""
    cluster: Cluster | None = None
    model_dirs: Annotated[tuple[Text, ...], OneOrMany] = ()
    """Folders whose models are all served: GGUFs, LM Studio's, the hub's cache, Ollama's store."""
    library: bool | None = None
    """Serve every pulled model too. Default: if there are `model_dirs`."""
    models: dict[str, ModelInAnyForm] = Field(default={}, validate_default=True)

    _origin: Origin = Origin()

    @field_validator("version")
    @classmethod
    def _is_known(cls, version: int) -> int:
        if version > 1:
            raise ValueError("this file is for a later Gearshift; this one reads version 1")
        return version

    @field_validator("models")
    @classmethod
    def _serves_something(cls, models: dict[str, Any], others: ValidationInfo) -> dict[str, Any]:
        """A file that is read while it is half written must not take every model away."""
        if not (models or others.data.get("model_dirs") or others.data.get("library")):
            raise ValueError("this is required, unless there is `model_dirs` or `library: true`")
        return models

    def with_variants(self, change: Callable[[VariantConfig], VariantConfig]) -> Self:
        models = {
            name: model.model_copy(
                update={"variants": {key: change(each) for key, each in model.variants.items()}}
            )
            for name, model in self.models.items()
        }
        return self.model_copy(update={"models": models})

    def with_models(self, models: Mapping[str, ModelConfig]) -> Self:
        config = self.model_copy(update={"models": dict(models)})
        vars(config).pop("names", None)  # A copy has what the original had cached.
        return config

    @property
    def serves_library(self) -> bool:
        return bool(self.model_dirs) if self.library is None else self.library

    def written_at(self, origin: Origin) -> Self:
        config = self.model_copy()
        config._origin = origin
        return config

    @property
    def origin(self) -> Origin:
        return self._origin

    @property
    def device_memory(self) -> dict[str, int]:
        return {name: device.memory for name, device in self.devices.items()}

    @cached_property
    def names(self) -> dict[str, str]:
        """Every name that a client may ask for, and the model that it leads to."""
        return {
            name: owner
            for owner, model in self.models.items()
            for name in (owner, *model.other_names)
        }


# A variant's key that is also a field of `Spec` is passed to the engine unchanged.
ENGINE_KEYS = frozenset(each.name for each in fields(Spec)) & VariantConfig.model_fields.keys()


def spec_of(model_name: str, model: ModelConfig, name: str, variant: VariantConfig) -> Spec:
    return Spec(
        model=model_name,
        variant=name,
        task=model.task,
        memory_bytes=variant.memory,
        **{key: getattr(variant, key) for key in ENGINE_KEYS},
    )


def specs_of(config: Config) -> Iterator[tuple[Spec, VariantConfig]]:
    for model_name, model in config.models.items():
        for name, variant in model.variants.items():
            yield spec_of(model_name, model, name, variant), variant
