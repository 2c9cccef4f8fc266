"""What servers send, as loosely as they really send it. Unknown fields are skipped unread."""

from typing import Any

from msgspec import Struct

from engines.messages import Usage


class Function(Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class ToolCall(Struct):
    index: int | None = None
    id: str | None = None
    function: Function | None = None


class Message(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None


class TokenLogprob(Struct):
    token: str = ""
    logprob: float | None = None
    bytes: list[int] | None = None
    top_logprobs: "list[TokenLogprob] | None" = None


class Logprobs(Struct):
    """`content` in a chat; the three parallel lists in a completion."""

    content: list[TokenLogprob] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class Choice(Struct, gc=False):
    delta: Message | None = None
    message: Message | None = None
    text: str | None = None
    logprobs: Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None


class PromptDetails(Struct):
    cached_tokens: int | None = None


class TokenCounts(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: PromptDetails | None = None

    def as_usage(self) -> Usage:
        written, details = self.completion_tokens or 0, self.prompt_tokens_details
        return Usage(
            self.prompt_tokens or max(0, (self.total_tokens or 0) - written),
            written,
            (details.cached_tokens or 0) if details else 0,
        )


class Chunk(Struct, gc=False):
    choices: list[Choice] | None = None
    usage: TokenCounts | None = None
    error: Any = None
    message: Any = None
    """With `code`, the flat form that errors have in vLLM before 0.10."""
    code: Any = None


class Embedding(Struct):
    embedding: list[float]
    index: int = 0


class EmbeddingReply(Struct):
    data: list[Embedding]
    usage: TokenCounts | None = None


class Relevance(Struct):
    index: int
    relevance_score: float


class RerankReply(Struct):
    results: list[Relevance]
    usage: TokenCounts | None = None
