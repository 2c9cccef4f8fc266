"""Names, in a header of the reply, the fields of a request that had no effect."""

from collections.abc import Awaitable, Collection, Mapping
from urllib.parse import unquote

import msgspec
from starlette.types import Message, Send

from engines import offload
from engines.fields import RESERVED, fields_read_by
from gateway.api import headers
from gateway.api.validation import invalid
from gateway.config.schema import ModelConfig

_CONSTRAINTS = frozenset(
    {
        *("response_format", "json_schema", "grammar", "structured_outputs"),
        *("guided_json", "guided_choice", "guided_regex", "guided_grammar", "structural_tag"),
        *("text", "output_config", "output_format"),  # Responses and Messages
        *("format", "regex", "ebnf"),  # Ollama and SGLang
        *("regex_pattern", "grammar_string"),  # TabbyAPI and text-generation-webui
    }
)


def refuse_constraints(
    unknown: Mapping[str, msgspec.Raw], model: ModelConfig | None, pin: str | None
) -> None:
    """A client that expects a form would misread a free answer, so a header is not enough."""
    for name, value in unknown.items():
        if _asks_for_a_form(name, value) and not (
            model and all(_reads(model, pin or each, name) for each in model.variants)
        ):
            raise invalid(
                name[:100],
                "This route cannot enforce it. Give a schema as `response_format` to chat and "
                "completions, `text.format` to Responses, `output_config.format` to Messages and "
                "`format` to Ollama's routes. For a regex, a grammar or choices, the first three "
                "take `structured_outputs`.",
            )


def _asks_for_a_form(name: str, source: msgspec.Raw) -> bool:
    if name not in _CONSTRAINTS:
        return False
    value = offload.decode(source)
    if name in ("text", "output_config"):
        value = isinstance(value, dict) and value.get("format")
    if name == "format":
        return value == "json" or (isinstance(value, dict) and value != {})
    return bool(value) and value not in ("text", {"type": "text"})


def naming_ignored(send: Send, unknown: Collection[str], model: ModelConfig | None) -> Send:
    """The gateway did not read the `unknown` fields. With a `model`, its engines are sent them."""

    def send_with_names(message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            sent = dict(message["headers"])
            variant = unquote(sent.get(headers.VARIANT, b""))
            if names := [name for name in unknown if not (model and _reads(model, variant, name))]:
                if named := sent.get(headers.IGNORED):
                    names += unquote(named).split(", ")
                sent[headers.IGNORED] = headers.as_value(", ".join(sorted(set(names))))
                message["headers"] = [*sent.items()]
        return send(message)

    return send_with_names


def _reads(model: ModelConfig, variant: str, name: str) -> bool:
    """A stream that starts while it is queued has no variant yet, so any of them may read it."""
    variants = [model.variants[variant]] if variant in model.variants else model.variants.values()
    known = (fields_read_by(each.engine) for each in variants)
    return name not in RESERVED and (
        name in model.engine_fields or any(fields is None or name in fields for fields in known)
    )
