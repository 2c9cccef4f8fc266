"""Embeddings."""

import base64
import math
import struct
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct

from gateway.api.endpoint import ModelRequest, RawRequest, estimate_tokens
from gateway.api.headers import Header, of_route
from gateway.api.pieces import ITEMS
from gateway.api.reply import Responder
from gateway.api.validation import Prompts, invalid, list_prompts, parse
from gateway.runtime.runtime import Runtime

MAX_INPUTS = 2048  # OpenAI's limit.

_RUN_VALUES = 2**15  # Encoded in about 3 ms.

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
            f"model's own tokenizer, set `accept_token_ids: true` for `{raw.model.shown_name}`.",
        )
    inputs = [as_input(each) for each in sent]
    job = raw.job(max(map(estimate_tokens, inputs)))

    encoding, dimensions, name = request.encoding_format, request.dimensions, raw.name

    def item(index: int, vector: list[float]) -> Embedding:
        if encoding == "float":
            return Embedding(index, vector)
        return Embedding(index, base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode())

    async def answer() -> None:
        route, result = await runtime.embed(job, inputs)
        usage = InputUsage(result.usage.prompt_tokens, result.usage.prompt_tokens)
        reply = partial(EmbeddingList, name, usage=usage)
        await send_vectors(responder, result.vectors, dimensions, item, reply, of_route(route))

    return answer()


async def send_vectors(
    responder: Responder,
    vectors: Sequence[Sequence[float]],
    dimensions: int | None,
    item: Callable[[int, list[float]], object],
    reply: Callable[[list[Any]], Struct],
    headers: list[Header],
) -> None:
    """Reply with an item for each vector. As JSON, the largest batch is never held whole."""
    kept = dimensions if dimensions and dimensions > 0 else None
    if kept and kept > (length := min(map(len, vectors))):
        raise invalid("dimensions", f"This model's vectors have only {length}.")
    step = max(1, _RUN_VALUES // max(1, len(vectors[0])))

    def run(start: int) -> list[object]:
        return [
            item(index, shortened(vector, kept) if kept else list(vector))
            for index, vector in enumerate(vectors[start : start + step], start)
        ]

    if len(vectors) <= step:
        await responder.json(reply(run(0)), headers)
    else:
        await responder.json_in_runs(
            reply([ITEMS]), map(run, range(0, len(vectors), step)), headers
        )


def as_input(sent: Input) -> Input:
    """Some engines fail a whole batch for one empty text, and none for a space."""
    return sent or " "


def shortened(vector: Sequence[float], dimensions: int) -> list[float]:
    """As OpenAI does it: the first values, scaled back to unit length."""
    if dimensions > len(vector):
        raise invalid("dimensions", f"This model's vectors have only {len(vector)}.")
    kept = vector[:dimensions]
    length = math.hypot(*kept) or 1.0
    return [value / length for value in kept]
