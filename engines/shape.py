"""What a model's headers say about it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from engines.spec import Task


class Format(StrEnum):
    GGUF = "gguf"
    SAFETENSORS = "safetensors"
    AWQ = "awq"
    GPTQ = "gptq"
    FP8 = "fp8"
    EXL2 = "exl2"
    EXL3 = "exl3"


@dataclass(frozen=True, kw_only=True)
class Shape:
    identity: str
    """Changes whenever the weights do."""
    format: Format
    precision: str
    """For people: "Q4_K_M", "bfloat16", "4.0 bpw"."""
    architecture: str
    task: Task
    trained_context: int
    weights_bytes: int
    vision: bool = False
    chat_template: str | None = None
    sampling: Mapping[str, float] = field(default_factory=dict)
    """The publisher's sampling defaults, under the API's names: `temperature`, `top_k`, ..."""
