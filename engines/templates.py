"""The chat template that a variant will use."""

import re
from dataclasses import replace
from pathlib import Path

from engines.errors import BadSpec
from engines.model_info import ModelInfo
from engines.sizing.flags import Flags
from engines.spec import Spec

_USES_TOOLS = re.compile(r"\{[{%][^{}]*tools\b")


def with_template(spec: Spec, info: ModelInfo) -> ModelInfo:
    """The shape with the variant's own `chat_template`, if it names one. Blocks, briefly."""
    if spec.chat_template is None:
        return info
    try:
        return replace(info, chat_template=Path(spec.chat_template).read_text("utf-8-sig"))
    except (OSError, UnicodeDecodeError) as error:
        raise BadSpec(f"`chat_template` cannot be read as UTF-8 text: {error}") from None


def shows_tools(spec: Spec, info: ModelInfo) -> bool:
    """Whether the model would see the tools on offer. llama-server drops them if not."""
    if Flags(spec.args).has("--chat-template", "--chat-template-file"):
        return True  # The user knows best.
    return _USES_TOOLS.search(info.chat_template or "") is not None
