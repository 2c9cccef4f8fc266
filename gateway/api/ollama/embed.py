"""/api/embed, and the older /api/embeddings."""

from collections.abc import Awaitable
from typing import Annotated

from msgspec import Meta, Raw, Struct
from msgspec.structs import replace

from engines.spec import Task
from gateway.api.embeddings import as_input, send_vectors
from gateway.api.endpoint import RawRequest, estimate_tokens
from gateway.api.headers import of_route
from gateway.api.ollama.keep_alive import keeping_alive, load_or_unload
from gateway.api.ollama.reply import Nanoseconds, Timer
from gateway.api.ollama.request import OllamaRequest, check_task, ignore, undeclared
from gateway.api.reply import Responder
from gateway.api.truncation import SWITCHES
from gateway.api.validation import invalid, parse
from gateway.runtime.runtime import Runtime

# Ollama has no limit, so LangChain sends a whole collection at once. With 1,024 dimensions, the
# vectors of this many take 128 MiB.
MAX_TEXTS = 32_768


class EmbedRequest(OllamaRequest, kw_only=True):
    """A long input is cut unless `truncate` is false. With no input, it loads the model."""

    input: str | Annotated[list[str], Meta(max_length=MAX_TEXTS)] = ""
    dimensions: Annotated[int, Meta(ge=-1, description="0 and -1 are all.")] | None = None


class EmbedResponse(Struct, omit_defaults=True):
    model: str
    embeddings: list[list[float]]
    total_duration: Nanoseconds | None = None
    load_duration: Nanoseconds | None = None
    prompt_eval_count: int | None = None


class OneEmbeddingRequest(OllamaRequest, kw_only=True):
    prompt: str = ""


class OneEmbedding(Struct):
    embedding: list[float]


def ollama_embed(runtime: Runtime, raw: RawRequest, responder: Responder) -> Awaitable[None]:
    """Turn texts into vectors of unit length, in Ollama's dialect."""
    timer, request = Timer(), parse(EmbedRequest, {**raw.model.defaults, **raw.fields})
    _check(raw, request, "prompt", responder)
    if not request.input:
        return load_or_unload(
            runtime, raw, request, responder, lambda _: EmbedResponse(raw.name, [])
        )
    if SWITCHES.isdisjoint(raw.fields) and SWITCHES.isdisjoint(raw.model.defaults):
        raw = replace(raw, fields=raw.fields | {"truncate": Raw(b"true")})  # Its stated default.
    sent = [request.input] if isinstance(request.input, str) else request.input
    texts, dimensions = [as_input(text) for text in sent], max(request.dimensions or 0, 0)
    name, job = raw.name, raw.job(max(map(estimate_tokens, texts)))

    async def answer() -> None:
        route, result = await runtime.embed(job, texts)
        vectors, tokens = result.vectors, result.usage.prompt_tokens

        def reply(items: list[list[float]]) -> EmbedResponse:
            return EmbedResponse(name, items, timer.total(), timer.loading(route), tokens)

        kept = dimensions or len(vectors[0])  # Naming their length scales them to 1.
        await send_vectors(responder, vectors, kept, lambda _, each: each, reply, of_route(route))

    return keeping_alive(runtime, raw, request, responder, answer)


def ollama_embeddings(runtime: Runtime, raw: RawRequest, responder: Responder) -> Awaitable[None]:
    """Turn one text into a vector, in Ollama's older form."""
    request = parse(OneEmbeddingRequest, raw.fields)
    _check(raw, request, "input", responder)
    if not request.prompt:
        return load_or_unload(runtime, raw, request, responder, lambda _: OneEmbedding([]))
    job = raw.job(estimate_tokens(request.prompt))

    async def answer() -> None:
        route, result = await runtime.embed(job, [request.prompt])
        await responder.json(OneEmbedding(list(result.vectors[0])), of_route(route))

    return keeping_alive(runtime, raw, request, responder, answer)


def _check(raw: RawRequest, request: OllamaRequest, other: str, responder: Responder) -> None:
    """`other` is the other route's field for the text, for which Ollama gives an empty vector."""
    check_task(raw, Task.EMBEDDING)
    if other in raw.fields and not raw.fields.keys() >= {"input", "prompt"}:
        raise invalid(other, "/api/embed takes `input`, and /api/embeddings takes `prompt`.")
    ignore(responder, undeclared(raw, request))
