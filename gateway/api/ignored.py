"""Names, in a header of the reply, the fields of a request that had no effect."""

from collections.abc import Awaitable, Collection
from urllib.parse import unquote

from starlette.types import Message, Send

from engines.fields import RESERVED, fields_read_by
from gateway.api import headers
from gateway.config.schema import ModelConfig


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
