"""The fields of a request that the worker acts on. Others are ignored, as engines do."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from engines.errors import Refused
from engines.messages import Generation

Share = Annotated[float, Meta(ge=0, le=1)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]  # OpenAI's limit


class _Function(Struct):
    name: str
    parameters: dict[str, Any] | None = None


class _Tool(Struct):
    function: _Function


class SamplingParams(Struct, frozen=True, kw_only=True):
    """The defaults sample the model's own distribution, unchanged."""

    temperature: Annotated[float, Meta(ge=0)] = 1.0
    top_k: int = 0
    top_p: Share = 1.0
    min_p: Share = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0)] = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    seed: int | None = None


class RequestFields(SamplingParams, frozen=True, kw_only=True):
    messages: list[dict[str, Any]] = []
    prompt: str | list[int] = ""
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    stop: str | list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    logprobs: bool | Alternatives = False
    """A switch for chat, and a number of alternatives for a completion."""
    top_logprobs: Alternatives = 0
    tools: list[dict[str, Any]] = []
    """As they were sent, since the template prints them."""
    tool_choice: Literal["none", "auto", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def alternatives(self) -> int | None:
        """How many tokens to list beside each one chosen; `None` for no log probabilities."""
        if isinstance(self.logprobs, bool):
            return self.top_logprobs if self.logprobs else None
        return self.logprobs

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    def callable_tools(self) -> dict[str, dict[str, Any]]:
        """The parameters of each tool that the answer may call, by name."""
        try:
            functions = [tool.function for tool in msgspec.convert(self.tools, list[_Tool])]
        except msgspec.ValidationError as error:
            raise Refused(f"`tools` is not valid: {error}.") from None
        if self.tool_choice == "none":
            return {}
        if isinstance(self.tool_choice, _Tool):
            functions = [f for f in functions if f.name == self.tool_choice.function.name]
        if self.must_call and not functions:
            raise Refused("`tool_choice` asks for a tool that is not among `tools`.")
        return {function.name: function.parameters or {} for function in functions}


def read_request(generation: Generation) -> RequestFields:
    try:
        return msgspec.json.decode(msgspec.json.encode(generation.body), type=RequestFields)
    except msgspec.DecodeError as error:
        raise Refused(f"The request is not valid: {error}.") from None
