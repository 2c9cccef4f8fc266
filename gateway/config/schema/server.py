"""The keys under `server` and `limits`."""

import re
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PositiveInt,
    field_validator,
    model_validator,
)

from gateway.config.schema.section import (
    AnyCase,
    Section,
    Strings,
)
from gateway.config.units import Duration, RequestRate, Size, TokenBudget
from gateway.scheduling.types import Priority

Timeout = Annotated[Duration, Field(gt=0)]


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
