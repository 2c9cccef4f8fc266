"""Names, in a header of the reply, the fields of a request that had no effect."""

from collections.abc import Awaitable, Collection, Mapping
from urllib.parse import unquote

import msgspec
from starlette.types import Message, Send

from engines.fields import RESERVED, fields_read_by
from gateway.api import headers
from gateway.api.validation import invalid
from gateway.config.schema import ModelConfig

_CONSTRAINTS = ("response_format", "json_schema", "grammar", "structured_outputs", "guided_")


def refuse_constraints(unknown: Mapping[str, msgspec.Raw]) -> None:
    """A client that expects a form would misread a free answer, so a header is not enough."""
    for name, value in unknown.items():
        if name.startswith(_CONSTRAINTS) and msgspec.json.decode(value) not in (
            "",
            {"type": "text"},
        ):
            raise invalid(
                name[:100],
                "This route cannot enforce it. Use /v1/chat/completions, or give a schema as "
                "`text.format` to Responses and as `output_config.format` to Messages.",
            )


def naming_ignored(send: Send, unknown: Collection[str], model: ModelConfig | None) -> Send:
    """The gateway did not read the `unknown` fields. With a `model`, its engines are sent them."""

    def send_with_names(message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            variant = unquote(dict(message["headers"]).get(headers.VARIANT, b""))
            if names := [name for name in unknown if not (model and _reads(model, variant, name))]:
                header = (headers.IGNORED, headers.as_value(", ".join(sorted(names))))
                message["headers"] = [*message["headers"], header]
        return send(message)

    return send_with_names


def _reads(model: ModelConfig, variant: str, name: str) -> bool:
    """A stream that starts while it is queued has no variant yet, so any of them may read it."""
    variants = [model.variants[variant]] if variant in model.variants else model.variants.values()
    known = (fields_read_by(each.engine) for each in variants)
    return name not in RESERVED and (
        name in model.engine_fields or any(fields is None or name in fields for fields in known)
    )
