"""Embeddings."""

import base64
import math
import struct
from collections.abc import Awaitable, Sequence
from typing import Annotated, Literal, TypeVar

from msgspec import Meta, Struct

from gateway.api.endpoint import ModelRequest, RawRequest, estimate_tokens
from gateway.api.headers import of_route
from gateway.api.reply import Responder
from gateway.api.validation import Prompts, invalid, list_prompts, parse
from gateway.runtime.runtime import Runtime

MAX_INPUTS = 2048  # OpenAI's limit.

Input = TypeVar("Input", str, str | list[int])


class EmbeddingRequest(ModelRequest, kw_only=True):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Meta(ge=-1, description="0 and -1 are all.")] | None = None
    # Other servers' ways to ask for other numbers, which a client would misread if it got floats.
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "little"
    output_dtype: Literal["float"] = "float"


class Embedding(Struct, tag_field="object", tag="embedding"):
    index: int
    embedding: list[float] | str


class InputUsage(Struct):
    prompt_tokens: int
    total_tokens: int


class EmbeddingList(Struct, tag_field="object", tag="list"):
    model: str
    data: list[Embedding]
    usage: InputUsage


def embed(runtime: Runtime, raw: RawRequest, responder: Responder) -> Awaitable[None]:
    """Turn texts into vectors."""
    request = parse(EmbeddingRequest, {**raw.model.defaults, **raw.fields})
    sent = list_prompts(request.input, "input", MAX_INPUTS, empty_texts=True)
    if not (raw.config.accept_token_ids or all(isinstance(each, str) for each in sent)):
        raise invalid(
            "input",
            "Token ids are refused, since they do not say which tokenizer made them. LangChain "
            "sends OpenAI's, which are other words to this model: give its OpenAIEmbeddings "
            "`check_embedding_ctx_length=False`, and it sends text. If your clients use this "
            f"model's own tokenizer, set `accept_token_ids: true` for `{raw.model.name}`.",
        )
    inputs = [as_input(each) for each in sent]
    job = raw.job(max(map(estimate_tokens, inputs)))

    async def answer() -> None:
        route, result = await runtime.embed(job, inputs)
        data = [
            Embedding(index, _as_asked(vector, request))
            for index, vector in enumerate(result.vectors)
        ]
        tokens = result.usage.prompt_tokens
        reply = EmbeddingList(raw.name, data, InputUsage(tokens, tokens))
        await responder.json(reply, of_route(route))

    return answer()


def as_input(sent: Input) -> Input:
    """Some engines fail a whole batch for one empty text, and none for a space."""
    return sent or " "


def _as_asked(vector: Sequence[float], request: EmbeddingRequest) -> list[float] | str:
    if request.dimensions and request.dimensions > 0:
        vector = shortened(vector, request.dimensions)
    if request.encoding_format == "float":
        return list(vector)
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


def shortened(vector: Sequence[float], dimensions: int) -> list[float]:
    """As OpenAI does it: the first values, scaled back to unit length."""
    if dimensions > len(vector):
        raise invalid("dimensions", f"This model's vectors have only {len(vector)}.")
    kept = vector[:dimensions]
    length = math.hypot(*kept) or 1.0
    return [value / length for value in kept]
