"""Embeddings."""

import base64
import math
import struct
from collections.abc import Awaitable
from typing import Literal

from msgspec import Struct

from gateway.api.endpoint import ModelRequest, RawRequest, estimate_tokens
from gateway.api.headers import of_route
from gateway.api.reply import Responder
from gateway.api.sampling import Count
from gateway.api.validation import Prompts, invalid, list_prompts, parse
from gateway.runtime.runtime import Runtime

MAX_INPUTS = 2048  # OpenAI's limit.


class EmbeddingRequest(ModelRequest, kw_only=True):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None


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
    inputs = list_prompts(request.input, "input", MAX_INPUTS)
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


def _as_asked(vector: list[float], request: EmbeddingRequest) -> list[float] | str:
    if request.dimensions:
        vector = _shortened(vector, request.dimensions)
    if request.encoding_format == "float":
        return vector
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


def _shortened(vector: list[float], dimensions: int) -> list[float]:
    """As OpenAI does it: the first values, scaled back to unit length."""
    if dimensions > len(vector):
        raise invalid("dimensions", f"This model's vectors have only {len(vector)}.")
    kept = vector[:dimensions]
    length = math.hypot(*kept) or 1.0
    return [value / length for value in kept]
