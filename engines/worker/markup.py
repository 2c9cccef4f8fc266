"""How model families mark out tool calls and reasoning, told from their chat templates."""

from dataclasses import dataclass
from enum import Enum, auto


class CallForm(Enum):
    HERMES = auto()
    """`<tool_call>{"name": "f", "arguments": {}}</tool_call>`; Qwen 2.5 and 3 use it too."""
    LLAMA3 = auto()
    """`{"name": "f", "parameters": {}}`, with or without `<|python_tag|>` before it."""
    MISTRAL_LIST = auto()
    """`[TOOL_CALLS][{"name": "f", "arguments": {}}]`"""
    MISTRAL_NAMED = auto()
    """`[TOOL_CALLS]f[ARGS]{}`"""

    @property
    def opener(self) -> str:
        return {CallForm.HERMES: "<tool_call>", CallForm.LLAMA3: "<|python_tag|>"}.get(
            self, "[TOOL_CALLS]"
        )

    @property
    def is_mistral(self) -> bool:
        return self in (CallForm.MISTRAL_LIST, CallForm.MISTRAL_NAMED)


HERMES_CLOSER = "</tool_call>"
MISTRAL_ID = "[CALL_ID]"
MISTRAL_ARGUMENTS = "[ARGS]"


def call_form(template: str) -> CallForm | None:
    """The form of call that a template teaches, or `None` if it teaches none that is known."""
    if "tools" not in template:
        return None
    if "[TOOL_CALLS]" in template:
        return CallForm.MISTRAL_NAMED if MISTRAL_ARGUMENTS in template else CallForm.MISTRAL_LIST
    if "<tool_call>" in template:
        # Qwen3-Coder and GLM put XML between the same tags.
        is_xml = "<function=" in template or "<arg_key>" in template
        return None if is_xml else CallForm.HERMES
    if "<|start_header_id|>" in template and "ipython" in template:
        return CallForm.LLAMA3
    return None


class ReasoningState(Enum):
    """Whether the model is reasoning at the end of the prompt."""

    UNSUPPORTED = auto()
    """The template knows nothing of reasoning, though the model may."""
    POSSIBLE = auto()
    BEGUN = auto()
    OVER = auto()


@dataclass(frozen=True)
class Reasoning:
    state: ReasoningState
    opener: str = "<think>"
    closer: str = "</think>"


def reasoning_after(prompt: str, template: str) -> Reasoning:
    opener, closer = ("[THINK]", "[/THINK]") if "[THINK]" in template else ("<think>", "</think>")
    ending = prompt.rstrip()
    if opener not in template and closer not in template:
        state = ReasoningState.UNSUPPORTED
    elif ending.endswith(opener):
        state = ReasoningState.BEGUN
    elif ending.endswith(closer):
        state = ReasoningState.OVER
    else:
        state = ReasoningState.POSSIBLE
    return Reasoning(state, opener, closer)
