"""The types of a response and of its events."""

from typing import Any, Literal, TypeAlias

from msgspec import Raw, Struct

from gateway.api.chat.reply import TokenLogprob
from gateway.api.chat.request import Mode
from gateway.api.errors import Problem
from gateway.api.responses.tools import ResponseTool, ResponseToolChoice

ItemStatus: TypeAlias = Literal["in_progress", "completed", "incomplete"]


class OutputText(Struct, tag="output_text"):
    text: str
    logprobs: list[TokenLogprob]
    annotations: tuple[()] = ()


class ReasoningText(Struct, tag="reasoning_text"):
    text: str


class SummaryText(Struct, tag="summary_text"):
    text: str


class OutputMessage(Struct, tag="message"):
    id: str
    status: ItemStatus
    content: list[OutputText]
    role: Literal["assistant"] = "assistant"


class OutputReasoning(Struct, tag="reasoning"):
    """Both lists have the whole text. Most clients show and send back only `summary`."""

    id: str
    status: ItemStatus
    content: list[ReasoningText]
    summary: list[SummaryText]
    encrypted_content: str = ""
    """With `store: false`, the AI SDK sends back only reasoning that has this field."""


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


class OutputSearch(Struct):
    id: str
    status: ItemStatus
    call_id: str
    execution: Literal["server", "client"]


class OutputSearchCall(OutputSearch, tag="tool_search_call"):
    arguments: dict[str, Any]


class OutputSearchResult(OutputSearch, tag="tool_search_output"):
    tools: list[ResponseTool]


OutputItem: TypeAlias = (
    OutputMessage
    | OutputReasoning
    | OutputFunctionCall
    | OutputCustomCall
    | OutputSearchCall
    | OutputSearchResult
)


class InputDetails(Struct):
    cached_tokens: int
    cache_write_tokens: int = 0


class OutputDetails(Struct):
    reasoning_tokens: int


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


class ReasoningUsed(Struct):
    effort: str | None
    summary: str | None


class Response(Struct, kw_only=True, tag_field="object", tag="response"):
    id: str
    created_at: int
    completed_at: int | None = None
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed", "cancelled"] = "in_progress"
    output: list[OutputItem] = []
    usage: ResponseUsage | None = None
    error: ResponseFailure | None = None
    incomplete_details: Incomplete | None = None
    previous_response_id: str | None
    store: bool
    instructions: str | None
    tools: Raw
    tool_choice: Mode | ResponseToolChoice
    parallel_tool_calls: bool
    max_tool_calls: int | None
    text: dict[str, Any]
    reasoning: ReasoningUsed | None
    truncation: Literal["auto", "disabled"]
    max_output_tokens: int | None
    temperature: float
    top_p: float
    frequency_penalty: float
    presence_penalty: float
    top_logprobs: int
    metadata: dict[str, str]
    safety_identifier: str | None
    prompt_cache_key: str | None
    background: bool = False
    service_tier: Literal["default"] = "default"


class ResponseEvent(Struct, omit_defaults=True):
    """Which fields are present depends on `type`, as in OpenAI's API."""

    type: str
    sequence_number: int
    response: Response | None = None
    output_index: int | None = None
    item: OutputItem | None = None
    item_id: str | None = None
    content_index: int | None = None
    summary_index: int | None = None
    part: OutputText | SummaryText | None = None
    delta: str | None = None
    logprobs: list[TokenLogprob] | None = None
    text: str | None = None
    name: str | None = None
    arguments: str | None = None
    input: str | None = None
    code: str | None = None
    message: str | None = None
    error: Problem | None = None
