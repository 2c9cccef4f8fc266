"""The types of a response and of its events."""

from typing import Literal, TypeAlias

from msgspec import Raw, Struct

from gateway.api.chat.reply import TokenLogprob
from gateway.api.errors import Problem

ItemStatus: TypeAlias = Literal["in_progress", "completed", "incomplete"]


class OutputText(Struct, tag="output_text"):
    text: str
    logprobs: list[TokenLogprob]
    annotations: tuple[()] = ()


class ReasoningText(Struct, tag="reasoning_text"):
    text: str


class OutputMessage(Struct, tag="message"):
    id: str
    status: ItemStatus
    content: list[OutputText]
    role: Literal["assistant"] = "assistant"


class OutputReasoning(Struct, tag="reasoning"):
    id: str
    status: ItemStatus
    content: list[ReasoningText]
    summary: tuple[()] = ()


class OutputCall(Struct, omit_defaults=True, kw_only=True):
    id: str
    status: ItemStatus
    call_id: str
    name: str
    namespace: str | None = None


class OutputFunctionCall(OutputCall, tag="function_call", kw_only=True):
    arguments: str


class OutputCustomCall(OutputCall, tag="custom_tool_call", kw_only=True):
    input: str


OutputItem: TypeAlias = OutputMessage | OutputReasoning | OutputFunctionCall | OutputCustomCall


class InputDetails(Struct):
    cached_tokens: int
    cache_write_tokens: int = 0


class OutputDetails(Struct):
    reasoning_tokens: int = 0


class ResponseUsage(Struct):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: InputDetails
    output_tokens_details: OutputDetails


class ResponseFailure(Struct):
    code: Literal["server_error", "rate_limit_exceeded", "invalid_prompt"]
    message: str


class Incomplete(Struct):
    reason: Literal["max_output_tokens", "content_filter"]


class Response(Struct, kw_only=True, tag_field="object", tag="response"):
    id: str
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"] = "in_progress"
    output: list[OutputItem] = []
    usage: ResponseUsage | None = None
    error: ResponseFailure | None = None
    incomplete_details: Incomplete | None = None
    instructions: str | None
    max_output_tokens: int | None
    temperature: float
    top_p: float
    tools: Raw
    tool_choice: Raw
    parallel_tool_calls: bool
    text: Raw
    metadata: dict[str, str]
    store: bool = False


class ResponseEvent(Struct, omit_defaults=True):
    """Which fields are present depends on `type`, as in OpenAI's API."""

    type: str
    sequence_number: int
    response: Response | None = None
    output_index: int | None = None
    item: OutputItem | None = None
    item_id: str | None = None
    content_index: int | None = None
    part: OutputText | ReasoningText | None = None
    delta: str | None = None
    logprobs: list[TokenLogprob] | None = None
    text: str | None = None
    name: str | None = None
    arguments: str | None = None
    input: str | None = None
    code: str | None = None
    message: str | None = None
    error: Problem | None = None
