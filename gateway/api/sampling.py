"""The settings of a generation, and where each comes from when a request is silent."""

from collections.abc import Mapping
from itertools import islice
from random import randrange
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from engines import offload
from gateway.api.endpoint import ModelRequest, RawRequest
from gateway.api.validation import NO_LIMIT, Token, invalid, parse
from gateway.errors import Code, GatewayError

MAX_ANSWERS = 32  # Each takes a slot or a place in the queue, yet all count as one request.
SIDE_TASK_TOKENS = 512  # Room for a title, tags or a few follow-up questions, as JSON.

_SEEDS = 2**32 - 1  # What every engine takes: 32 bits, less the value that means "random".
_DECODED_BIASES = 2**14  # More are kept as JSON, which is an eighth of the size.
_RANDOM_SEED = -1
_LENGTHS = ("max_tokens", "max_completion_tokens")
_ADAPTER = "Ask for an adapter by its name, as `model`. GET /v1/models lists the names."
# No engine is sent these, and the answer without them would be to another request.
_REFUSED = {
    **dict.fromkeys(("lora", "lora_path", "lora_request"), _ADAPTER),
    "chat_template": "A request cannot bring a template. Set the variant's `chat_template`.",
    "grammar_lazy": "A grammar holds from the first token. Write the free text into it.",
    "use_beam_search": "Beam search is not supported. Ask for `n` answers with `logprobs`.",
    "best_of": "Not supported. Ask for `n` answers with `logprobs`, and choose.",
}

Count = Annotated[int, Meta(ge=1, le=NO_LIMIT)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Temperature = Annotated[float, Meta(ge=0, le=2)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
TopK = Annotated[int, Meta(ge=-1, le=2**31 - 1, description="0 and -1 turn it off.")]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Stops = Annotated[list[str], Meta(max_length=64)]
TokenId = Annotated[str, Meta(pattern="^[0-9]{1,9}$")]
Bias = Annotated[float, Meta(ge=-100, le=100)]


class StreamOptions(Struct):
    include_usage: bool | None = None


class Sampling(ModelRequest, kw_only=True):
    """The defaults here are OpenAI's, and apply only where the model has none of its own."""

    passes_on: ClassVar[bool] = True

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
    seed: Seed | None = None
    stop: str | Stops | None = None
    logit_bias: dict[TokenId, Bias] | list[tuple[Token, Bias]] | None = None
    user: str | None = None

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    @property
    def seeded(self) -> bool:
        return self.seed is not None and self.seed != _RANDOM_SEED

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
            message = f"{error.message} It comes from the `defaults` of `{raw.model.shown_name}`."
            raise GatewayError(Code.INVALID_REQUEST, message, param=error.param) from None
        raise

    length = _length(request, fields)
    if raw.side_task and not chose_length:
        length = min(length or SIDE_TASK_TOKENS, SIDE_TASK_TOKENS)
    stops = [request.stop] if isinstance(request.stop, str) else request.stop or []
    body = {name: value for name, value in merged.items() if name not in kind.__struct_fields__}
    for name in _REFUSED.keys() & body.keys():
        value = offload.decode(msgspec.json.encode(body[name]))
        if value and not (name == "best_of" and value == request.n):
            raise invalid(name, _REFUSED[name])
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
        logit_bias=_biases(request, raw) if request.logit_bias else None,
        user=request.user,
    )
    return request, body


def _length(request: Sampling, fields: Mapping[str, Any]) -> int | None:
    """The limit on the answer. Where one spelling says "none", a number in the other stands."""
    length = request.max_completion_tokens or request.max_tokens
    if length == NO_LIMIT and "max_tokens" in fields:
        length = request.max_tokens
    if length == NO_LIMIT:
        length = request.max_tokens = None
    return length


def _biases(request: Sampling, raw: RawRequest) -> dict[str, float] | Raw:
    """llama.cpp would skip an id that it lacks, and such an id shows that all are foreign."""
    sent, size = request.logit_bias or {}, raw.model.vocabulary
    biases = sent if isinstance(sent, dict) else {str(token): bias for token, bias in sent}
    if size and (highest := max(int(token) for token in biases)) >= size:
        raise invalid(
            "logit_bias",
            f"The token ids of `{raw.model.shown_name}` end at {size - 1}, so {highest} comes from "
            "another tokenizer, perhaps OpenAI's. Use the model's own.",
        )
    if len(biases) <= _DECODED_BIASES:
        return biases
    items = iter(biases.items())
    runs = (dict(islice(items, _DECODED_BIASES)) for _ in range(0, len(biases), _DECODED_BIASES))
    return Raw(b"{%b}" % b",".join(msgspec.json.encode(run)[1:-1] for run in runs))


def present(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
