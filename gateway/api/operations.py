"""The inference routes, each with the types that it reads and writes."""

from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from engines.spec import Task
from gateway.api.chat.reply import ChatCompletion, ChatCompletionChunk
from gateway.api.chat.request import ChatRequest, chat
from gateway.api.completions import Completion, CompletionRequest, complete
from gateway.api.embeddings import EmbeddingList, EmbeddingRequest, embed
from gateway.api.endpoint import Handler, InferenceEndpoint
from gateway.api.errors import AnthropicError, OllamaError, OpenAIError
from gateway.api.infill import (
    InfillRequest,
    NativeChunk,
    NativeCompletion,
    NativeRequest,
    complete_natively,
    fill_as_chat,
    infill,
)
from gateway.api.messages.reply import AnthropicMessage, MessageEvent
from gateway.api.messages.request import (
    CountRequest,
    MessagesRequest,
    TokenCount,
    count_tokens,
    create_message,
)
from gateway.api.ollama.chat import OllamaChatRequest, ollama_chat
from gateway.api.ollama.embed import (
    EmbedRequest,
    EmbedResponse,
    OneEmbedding,
    OneEmbeddingRequest,
    ollama_embed,
    ollama_embeddings,
)
from gateway.api.ollama.generate import GenerateRequest, ollama_generate
from gateway.api.ollama.reply import GenerateResponse, OllamaChatResponse
from gateway.api.ollama.request import OllamaEndpoint
from gateway.api.rerank import RankedList, RerankRequest, rerank
from gateway.api.responses.output import Response, ResponseEvent
from gateway.api.responses.request import (
    InputTokenCount,
    ResponsesRequest,
    count_input_tokens,
    respond,
)
from gateway.api.tokens import (
    DetokenizeRequest,
    TokenizeRequest,
    TokenList,
    TokenText,
    detokenize,
    tokenize,
)

_HELLO = [{"role": "user", "content": "Say hello."}]


@dataclass(frozen=True, kw_only=True)
class Operation:
    path: str
    handle: Handler
    task: Task = Task.CHAT
    request: type[Struct]
    example: dict[str, Any]
    reply: type[Struct]
    event: type[Struct] | None = None
    error: type[Struct] = OpenAIError
    endpoint: type[InferenceEndpoint] = InferenceEndpoint


@dataclass(frozen=True, kw_only=True)
class OllamaOperation(Operation):
    """Its `event` is a line of JSON."""

    error: type[Struct] = OllamaError
    endpoint: type[InferenceEndpoint] = OllamaEndpoint


OPERATIONS = (
    Operation(
        path="/v1/chat/completions",
        handle=chat,
        request=ChatRequest,
        example={"messages": _HELLO},
        reply=ChatCompletion,
        event=ChatCompletionChunk,
    ),
    Operation(
        path="/v1/completions",
        handle=complete,
        request=CompletionRequest,
        example={"prompt": "Once upon a time"},
        reply=Completion,
        event=Completion,
    ),
    Operation(
        path="/v1/fim/completions",
        handle=fill_as_chat,
        request=CompletionRequest,
        example={"prompt": "def add(a, b):\n", "suffix": "\n\nprint(add(1, 2))", "max_tokens": 16},
        reply=ChatCompletion,
        event=ChatCompletionChunk,
    ),
    Operation(
        path="/infill",
        handle=infill,
        request=InfillRequest,
        example={"input_prefix": "def add(a, b):\n", "input_suffix": "", "n_predict": 16},
        reply=NativeCompletion,
        event=NativeChunk,
    ),
    Operation(
        path="/completion",
        handle=complete_natively,
        request=NativeRequest,
        example={"prompt": "Once upon a time", "n_predict": 16},
        reply=NativeCompletion,
        event=NativeChunk,
    ),
    Operation(
        path="/tokenize",
        handle=tokenize,
        request=TokenizeRequest,
        example={"prompt": "Once upon a time"},
        reply=TokenList,
    ),
    Operation(
        path="/detokenize",
        handle=detokenize,
        request=DetokenizeRequest,
        example={"tokens": [100, 200]},
        reply=TokenText,
    ),
    Operation(
        path="/v1/embeddings",
        handle=embed,
        task=Task.EMBEDDING,
        request=EmbeddingRequest,
        example={"input": ["A cat", "A kitten"]},
        reply=EmbeddingList,
    ),
    Operation(
        path="/v1/rerank",
        handle=rerank,
        task=Task.RERANK,
        request=RerankRequest,
        example={"query": "What purrs?", "documents": ["Dogs bark.", "Cats purr."]},
        reply=RankedList,
    ),
    Operation(
        path="/v1/responses",
        handle=respond,
        request=ResponsesRequest,
        example={"input": "Say hello."},
        reply=Response,
        event=ResponseEvent,
    ),
    Operation(
        path="/v1/responses/input_tokens",
        handle=count_input_tokens,
        request=ResponsesRequest,
        example={"input": "Say hello."},
        reply=InputTokenCount,
    ),
    Operation(
        path="/v1/messages",
        handle=create_message,
        request=MessagesRequest,
        example={"messages": _HELLO, "max_tokens": 64},
        reply=AnthropicMessage,
        event=MessageEvent,
        error=AnthropicError,
    ),
    Operation(
        path="/v1/messages/count_tokens",
        handle=count_tokens,
        request=CountRequest,
        example={"messages": _HELLO},
        reply=TokenCount,
        error=AnthropicError,
    ),
    OllamaOperation(
        path="/api/chat",
        handle=ollama_chat,
        request=OllamaChatRequest,
        example={"messages": _HELLO},
        reply=OllamaChatResponse,
        event=OllamaChatResponse,
    ),
    OllamaOperation(
        path="/api/generate",
        handle=ollama_generate,
        request=GenerateRequest,
        example={"prompt": "Say hello."},
        reply=GenerateResponse,
        event=GenerateResponse,
    ),
    OllamaOperation(
        path="/api/embed",
        handle=ollama_embed,
        task=Task.EMBEDDING,
        request=EmbedRequest,
        example={"input": ["A cat", "A kitten"]},
        reply=EmbedResponse,
    ),
    OllamaOperation(
        path="/api/embeddings",
        handle=ollama_embeddings,
        task=Task.EMBEDDING,
        request=OneEmbeddingRequest,
        example={"prompt": "A cat"},
        reply=OneEmbedding,
    ),
)
