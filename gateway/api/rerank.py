"""Reranking, in the shape that Cohere, Jina, vLLM and llama.cpp share."""

from collections.abc import Awaitable
from typing import Annotated

from msgspec import Meta, Struct

from gateway.api.embeddings import MAX_INPUTS, InputUsage
from gateway.api.endpoint import ModelRequest, RawRequest, estimate_tokens
from gateway.api.headers import new_id, of_route
from gateway.api.reply import Responder
from gateway.api.sampling import Count
from gateway.api.validation import parse
from gateway.runtime.runtime import Runtime


class Document(Struct):
    text: str


class RerankRequest(ModelRequest, kw_only=True):
    query: Annotated[str, Meta(min_length=1)]
    documents: Annotated[list[str | Document], Meta(min_length=1, max_length=MAX_INPUTS)]
    top_n: Count | None = None
    return_documents: bool = True


class Ranked(Struct, omit_defaults=True):
    index: int
    relevance_score: Annotated[float, Meta(description="From 0 to 1.")]
    document: Document | None = None


class RankedList(Struct):
    id: str
    model: str
    results: list[Ranked]
    usage: InputUsage


def rerank(runtime: Runtime, raw: RawRequest, responder: Responder) -> Awaitable[None]:
    """Sort documents by how well they answer a query."""
    request = parse(RerankRequest, {**raw.model.defaults, **raw.fields})
    texts = [each if isinstance(each, str) else each.text for each in request.documents]
    job = raw.job(estimate_tokens(request.query) + max(map(estimate_tokens, texts)))

    async def answer() -> None:
        route, ranking = await runtime.rerank(job, request.query, texts)
        best = sorted(enumerate(ranking.scores), key=lambda scored: -scored[1])[: request.top_n]
        results = [
            Ranked(index, score, Document(texts[index]) if request.return_documents else None)
            for index, score in best
        ]
        tokens = ranking.usage.prompt_tokens
        reply = RankedList(new_id("rerank-"), raw.name, results, InputUsage(tokens, tokens))
        await responder.json(reply, of_route(route))

    return answer()
