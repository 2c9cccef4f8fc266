"""The dialect of Jinja that Hugging Face's chat templates are written for."""

import json
import re
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import ChainableUndefined, Template, TemplateError, TemplateSyntaxError
from jinja2.sandbox import SandboxedEnvironment

from engines.errors import BadWeights

# These tags mark the text to train on, and print nothing.
_TRAINING_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


def compile_template(source: str) -> Template:
    """A template comes with downloaded weights, so it runs in a sandbox.

    As in llama.cpp, it may append to a list, and look inside what is undefined. So it can change
    what it is given.
    """
    jinja = SandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=ChainableUndefined,
        extensions=["jinja2.ext.loopcontrols"],
    )
    jinja.filters["tojson"] = _to_json
    jinja.globals.update(raise_exception=_reject, strftime_now=_now)
    try:
        return jinja.from_string(_TRAINING_TAG.sub(r"\1\2with\3", source))
    except TemplateSyntaxError as error:
        raise BadWeights(
            f"The chat template is not valid Jinja (line {error.lineno}: {error.message}). "
            "Set `chat_template` to a file that is."
        ) from None


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, default=list, **options)


def _reject(message: str) -> NoReturn:
    raise TemplateError(message)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
