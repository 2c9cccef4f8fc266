"""The settings of a generation, and where each comes from when a request is silent."""

from collections.abc import Mapping
from random import randrange
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct

from gateway.api.endpoint import ModelRequest, RawRequest
from gateway.api.validation import parse
from gateway.config.errors import ConfigError
from gateway.config.schema import Config
from gateway.errors import Code, GatewayError

MAX_ANSWERS = 32  # Each takes a slot or a place in the queue, yet all count as one request.
SIDE_TASK_TOKENS = 512  # Room for a title, tags or a few follow-up questions, as JSON.

_SEEDS = 2**32 - 1  # What every engine takes: 32 bits, less the value that means "random".
_RANDOM_SEED = -1
_LENGTHS = ("max_tokens", "max_completion_tokens")

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Temperature = Annotated[float, Meta(ge=0, le=2)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
TopK = Annotated[int, Meta(ge=-1, le=2**31 - 1, description="0 and -1 turn it off.")]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
Stops = Annotated[list[str], Meta(max_length=64)]
TokenId = Annotated[str, Meta(pattern="^[0-9]{1,9}$")]


class StreamOptions(Struct):
    include_usage: bool | None = None


class Sampling(ModelRequest, kw_only=True):
    """The defaults here are OpenAI's, and apply only where the model has none of its own."""

    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_ANSWERS)] = 1
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    temperature: Temperature = 1.0
    top_p: Fraction = 1.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    top_k: TopK | None = None
    min_p: Fraction | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=10)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: str | Stops | None = None
    logit_bias: dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    user: str | None = None

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def seeds(self) -> list[dict[str, int]]:
        """What to add to the body for each of the `n` answers, so that no two are alike."""
        first = self.seed
        if first is None or first == _RANDOM_SEED:
            if self.n == 1:
                return [{}]
            first = randrange(_SEEDS)
        return [{"seed": (first + index) % _SEEDS} for index in range(self.n)]


S = TypeVar("S", bound=Sampling)


def read_sampling(
    kind: type[S], raw: RawRequest, fields: Mapping[str, Any]
) -> tuple[S, dict[str, Any]]:
    """Validate a request over its model's defaults, and begin the body that an engine gets.

    The body has the sampling settings and the unknown fields. The rest of `kind` is the caller's.
    """
    defaults = {name: value for name, value in raw.model.defaults.items() if value is not None}
    chose_length = any(name in fields for name in _LENGTHS)
    if chose_length:
        defaults.pop("max_completion_tokens", None)
    merged = {**defaults, **fields, "model": raw.name}
    try:
        request = parse(kind, merged)
    except GatewayError as error:
        if error.param in defaults and error.param not in fields:
            message = f"{error.message} It comes from the `defaults` of `{raw.model.name}`."
            raise GatewayError(Code.INVALID_REQUEST, message, param=error.param) from None
        raise

    length = request.max_completion_tokens or request.max_tokens
    if raw.side_task and not chose_length:
        length = min(length or SIDE_TASK_TOKENS, SIDE_TASK_TOKENS)
    stops = [request.stop] if isinstance(request.stop, str) else request.stop or []
    body = {name: value for name, value in merged.items() if name not in kind.__struct_fields__}
    body |= present(
        max_tokens=length,
        temperature=request.temperature,
        # 0 means the likeliest token alone, which some engines accept only as a tiny number.
        top_p=max(request.top_p, 1e-6),
        frequency_penalty=request.frequency_penalty,
        presence_penalty=request.presence_penalty,
        top_k=request.top_k and max(request.top_k, 0),
        min_p=request.min_p,
        repetition_penalty=request.repetition_penalty,
        stop=[stop for stop in stops if stop] or None,
        logit_bias=request.logit_bias or None,
        user=request.user,
    )
    return request, body


def check_defaults(config: Config) -> None:
    """A default that no request could use is a mistake in the configuration."""
    for name, model in config.models.items():
        try:
            parse(Sampling, {**present(**model.defaults), "model": name})
        except GatewayError as error:
            raise ConfigError(f"models.{name}.defaults: {error}") from None


def present(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
