"""What the user asked of a variant, in the terms that every engine shares."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum


class Task(StrEnum):
    CHAT = "chat"
    EMBEDDING = "embedding"
    RERANK = "rerank"


class Feature(StrEnum):
    """Something that a request may need, and that not every variant can do."""

    TOOLS = "tools"
    JSON_SCHEMA = "json_schema"
    VISION = "vision"
    LOGPROBS = "logprobs"
    COMPLETIONS = "completions"
    CONTINUATION = "continuation"
    INFILL = "infill"
    PROMPT_LOGPROBS = "prompt_logprobs"


class Speculation(StrEnum):
    """Whether tokens are guessed ahead without a draft model: from n-grams, or by an MTP head."""

    AUTO = "auto"
    OFF = "off"


@dataclass(frozen=True, kw_only=True)
class Spec:
    """One way to serve a model. `None` leaves a choice to the engine; a set value is never changed.

    `weights`, `draft`, `mmproj` and the values of `lora` are each an absolute path or a hub
    reference, `owner/repo[@revision][:QUANT]`.
    """

    model: str
    variant: str
    engine: str
    task: Task | None = None
    weights: str | None = None
    context: int | None = None
    slots: int | None = None
    memory_bytes: int | None = None
    kv_cache: str | None = None
    draft: str | None = None
    # Profiles are filed under this class's repr, so a new field in it would orphan them all.
    speculation: Speculation = field(default=Speculation.AUTO, repr=False)
    mmproj: str | None = None
    lora: Mapping[str, str] = field(default_factory=dict)
    chat_template: str | None = None
    """The path of a Jinja template to use in place of the weights' own."""
    trust_remote_code: bool = False
    executable: str | None = None
    args: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    command: tuple[str, ...] = ()
    stop_command: tuple[str, ...] = field(default=(), repr=False)
    url: str | None = None
    remote_model: str | None = None
    api_key: str | None = field(default=None, repr=False)
