"""Reranking, in the shape that Cohere, Jina, vLLM and llama.cpp share, and in TEI's."""

import math
from collections.abc import Awaitable, Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from gateway.api.embeddings import MAX_INPUTS, InputUsage, as_input
from gateway.api.endpoint import ModelRequest, RawRequest, estimate_tokens
from gateway.api.headers import Header, new_id, of_route
from gateway.api.reply import Responder
from gateway.api.truncation import TokenLimit, read_truncation
from gateway.api.validation import invalid, parse
from gateway.runtime.runtime import Runtime

_LEAST_CHANCE = 1e-16  # Any nearer to 1, a float is 1, and its logit infinite.


class RerankRequest(ModelRequest, kw_only=True):
    query: Annotated[str, Meta(min_length=1)]
    documents: str | Annotated[list[str | dict[str, Any]], Meta(max_length=MAX_INPUTS)]
    rank_fields: Annotated[
        list[str], Meta(max_length=64, description="What to read of a document that is an object.")
    ] = field(default_factory=list)
    top_n: Annotated[int, Meta(ge=-1, description="0 and -1 are all.")] = 0
    return_documents: bool | None = None
    raw_scores: Annotated[bool, Meta(description="Logits, not scores from 0 to 1.")] = False
    max_tokens_per_doc: TokenLimit = 0
    max_tokens_per_query: TokenLimit = 0


class Ranked(Struct, omit_defaults=True):
    index: int
    relevance_score: Annotated[float, Meta(description="From 0 to 1.")]
    document: dict[str, Any] | None = None


class RankedList(Struct):
    id: str
    model: str
    results: list[Ranked]
    usage: InputUsage


class TeiRank(Struct, omit_defaults=True):
    index: int
    score: float
    text: str | None = None


def rerank(runtime: Runtime, raw: RawRequest, responder: Responder) -> Awaitable[None]:
    """Sort documents by how well they answer a query."""
    request = parse(RerankRequest, {**raw.model.defaults, **raw.fields})
    sent = [request.documents] if isinstance(request.documents, str) else request.documents
    documents = [{"text": each} if isinstance(each, str) else each for each in sent]
    texts = [
        _text_of(each, request.rank_fields, f"documents[{index}]")
        for index, each in enumerate(sent)
    ]
    truncation = read_truncation(
        raw.fields, raw.model.defaults, request.max_tokens_per_doc, request.max_tokens_per_query
    )
    longest = max(map(estimate_tokens, texts), default=0)
    job = replace(raw.job(estimate_tokens(request.query) + longest), truncation=truncation)

    async def reply(scores: Sequence[float], tokens: int, headers: list[Header]) -> None:
        best = sorted(enumerate(scores), key=lambda scored: -scored[1])
        best = best[: request.top_n] if request.top_n > 0 else best
        if request.raw_scores:
            best = [(index, _logit(score)) for index, score in best]
        if "texts" in raw.respelt:  # TEI's request, whose reply leaves the texts out unless asked.
            shown = bool(request.return_documents)
            ranks = [TeiRank(i, score, texts[i] if shown else None) for i, score in best]
            return await responder.json(ranks, headers)
        shown = request.return_documents is not False
        results = [Ranked(i, score, documents[i] if shown else None) for i, score in best]
        whole = RankedList(new_id("rerank-"), raw.name, results, InputUsage(tokens, tokens))
        return await responder.json(whole, headers)

    async def answer() -> None:
        route, ranking = await runtime.rerank(job, request.query, list(map(as_input, texts)))
        await reply(ranking.scores, ranking.usage.prompt_tokens, of_route(route))

    return answer() if texts else reply([], 0, [])


def _text_of(document: str | dict[str, Any], names: list[str], param: str) -> str:
    if isinstance(document, str):
        return document
    values = {name: document.get(name) for name in names or ["text"]}
    for name, value in values.items():
        if not isinstance(value, str):
            raise invalid(
                f"{param}.{name[:100]}",
                "Expected a text. Only text is ranked; `rank_fields` says which fields hold it.",
            )
    if len(values) == 1:
        return str(*values.values())
    return "\n".join(f"{name}: {value}" for name, value in values.items())


def _logit(chance: float) -> float:
    return math.log(max(chance, _LEAST_CHANCE) / max(1 - chance, _LEAST_CHANCE))
