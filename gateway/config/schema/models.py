"""The keys of a model and of its variants, in the long form and the short ones."""

import re
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from engines.registry import ENGINES
from engines.spec import Feature, Spec, Speculation, Task
from gateway.config.schema.section import (
    AnyCase,
    DeviceName,
    OneOrMany,
    Section,
    Strings,
    Text,
    lower_case,
    snake_case,
)
from gateway.config.units import Duration, Size, parse_duration
from gateway.config.words import split_command, split_words
from gateway.errors import suggest
from gateway.scheduling.types import Role

Words = Annotated[tuple[str, ...], BeforeValidator(split_words, str | list[str])]
Command = Annotated[tuple[str, ...], BeforeValidator(split_command, str | list[str])]


def _off(value: object) -> object:
    return "off" if value is False or lower_case(value) in ("off", "false", "none", "no") else value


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
    supports: dict[Annotated[Feature, BeforeValidator(snake_case)], bool] = {}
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
        return parse(value if lower_case(value) == "never" else parse_duration(value))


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


class Example(Section):
    role: Annotated[Literal["system", "user", "assistant"], AnyCase]
    content: str


class ModelSettings(Section):
    task: Annotated[Task, AnyCase] | None = None
    """Detected from the weights when unset."""
    aliases: Strings = ()
    system: str = ""
    """The system prompt of a chat that does not begin with its own."""
    examples: tuple[Example, ...] = ()
    """Messages that begin every chat, after its system prompt."""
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
    if not isinstance(value, dict) or "variants" in map(snake_case, value):
        return value
    own = {key: each for key, each in value.items() if snake_case(key) in ModelConfig.model_fields}
    return own | {"variants": {"[]": {key: value[key] for key in value if key not in own}}}


ModelInAnyForm = Annotated[
    ModelConfig, BeforeValidator(_as_model, str | list[str] | ShortModel | ModelConfig)
]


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
