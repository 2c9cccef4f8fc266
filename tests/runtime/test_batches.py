"""Batches in parts, before a server that notes what it is asked."""

import asyncio
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from msgspec.structs import replace

from engines.messages import Embeddings, Usage
from gateway.config.load import parse_config
from gateway.config.units import parse_token_rate
from gateway.errors import GatewayError
from gateway.runtime import batches, failover
from gateway.runtime.events import Served
from gateway.runtime.key_store import Spent
from gateway.runtime.quota import Quota
from gateway.runtime.request import Job, Route
from gateway.runtime.runtime import Runtime

TEXTS = [str(number) for number in range(2048)]


class Encoder:
    """A text's vector is its number. `before` is awaited with the count of parts so far."""

    def __init__(self):
        self.parts = []
        self.before = lambda count: asyncio.sleep(0)

    async def take(self, texts):
        self.parts.append(texts)
        await self.before(len(self.parts))
        return {"prompt_tokens": len(texts)}

    async def embed(self, request):
        texts = (await request.json())["input"]
        data = [{"index": at, "embedding": [int(text) / 10, 1]} for at, text in enumerate(texts)]
        return web.json_response({"data": data, "usage": await self.take(texts)})

    async def rerank(self, request):
        texts = (await request.json())["documents"]
        scores = [{"index": at, "relevance_score": -int(t) / 99 - 1} for at, t in enumerate(texts)]
        return web.json_response({"results": scores, "usage": await self.take(texts)})

    async def models(self, request):
        return web.json_response({"data": []})


@pytest.fixture
def encoder():
    return Encoder()


@pytest.fixture
async def runtime(encoder):
    app = web.Application()
    app.router.add_post("/v1/embeddings", encoder.embed)
    app.router.add_post("/v1/rerank", encoder.rerank)
    app.router.add_get("/v1/models", encoder.models)
    async with TestServer(app) as server:
        variants = {"only": {"engine": "openai", "url": str(server.make_url("/v1")), "slots": 1}}
        models = {task: {"task": task, "variants": variants} for task in ("embedding", "rerank")}
        async with Runtime(parse_config({"models": models}, "test")) as runtime:
            yield runtime


async def job_for(runtime, model="embedding"):
    return Job(id="1", model=await runtime.model(model), size_bytes=2, prompt_tokens=1)


def numbers(embeddings):
    return [str(round(vector[0] * 10)) for vector in embeddings.vectors]


async def test_a_batch_is_one_request_with_exact_vectors_in_order(runtime, encoder):
    runtime.events.subscribe((events := []).append)
    _, embeddings = await runtime.embed(await job_for(runtime), TEXTS)

    assert [list(vector) for vector in embeddings.vectors] == [[n / 10, 1] for n in range(2048)]
    assert 1 < len(encoder.parts) < 20
    assert embeddings.usage.prompt_tokens == 2048
    assert [event.prompt_tokens for event in events if isinstance(event, Served)] == [2048]


async def test_documents_keep_their_scores(runtime, encoder):
    _, ranking = await runtime.rerank(await job_for(runtime, "rerank"), "Which?", TEXTS[:500])
    assert len(encoder.parts) > 1
    assert ranking.scores == sorted(set(ranking.scores), reverse=True)
    assert len(ranking.scores) == ranking.usage.prompt_tokens == 500


async def test_another_request_of_the_same_client_gets_in_between(runtime, encoder):
    job, others = await job_for(runtime), []

    async def ask(count):
        if count == 1:
            others.append(asyncio.create_task(runtime.embed(replace(job, id="2"), ["9999"])))
            await asyncio.sleep(0.01)

    encoder.before = ask
    await runtime.embed(job, TEXTS)
    await others[0]
    assert encoder.parts[1] == ["9999"]


async def test_only_a_failed_part_is_repeated_however_many_fail(runtime, encoder, monkeypatch):
    async def fail(count):
        if count in (2, 4, 6):
            raise web.HTTPInternalServerError

    monkeypatch.setattr(failover, "DEATH_NOTICE_SECONDS", 0)
    encoder.before = fail
    _, embeddings = await runtime.embed(await job_for(runtime), TEXTS)

    assert numbers(embeddings) == TEXTS
    answered = [part for at, part in enumerate(encoder.parts, 1) if at not in (2, 4, 6)]
    assert [text for part in answered for text in part] == TEXTS


async def test_a_batch_that_is_refused_half_way_costs_the_parts_that_it_got_to(runtime, encoder):
    async def refuse(count):
        if count == 3:
            raise web.HTTPBadRequest

    encoder.before, quota = refuse, Quota("team", parse_token_rate("1M/day"), Spent())
    with pytest.raises(GatewayError):
        await runtime.embed(replace(await job_for(runtime), quota=quota), ["7"] * 2048)
    assert quota.used_tokens == sum(map(len, encoder.parts)) < 2048


async def in_parts(texts, seconds_for, weights_of=lambda count: "first"):
    """The sizes of the parts for an engine of a given speed, and the vectors."""
    sizes = []

    async def embed(part):
        sizes.append(len(part))
        return Embeddings([[weights_of(len(sizes)) == "first"]] * len(part), Usage(len(part)))

    async def send(ask, tokens, held_bytes):
        answer = await ask(SimpleNamespace(embed=embed))
        info = SimpleNamespace(identity=weights_of(len(sizes)))
        replica = SimpleNamespace(resolved=SimpleNamespace(info=info), spec=None)
        return batches.Answered(
            answer, Route("only", None), replica, seconds_for(sizes[-1], tokens)
        )

    return sizes, (await batches.embed(send, texts))[1]


@pytest.mark.parametrize("length", [4, 400])
async def test_a_part_takes_about_a_second_however_long_the_texts(length):
    sizes, _ = await in_parts(["a" * length] * 2048, lambda inputs, tokens: tokens / 1000)
    assert 0.8 < max(sizes) * (length // 4 + 1) / 1000 < 1.3


async def test_a_distant_server_is_not_asked_for_a_few_at_a_time():
    sizes, _ = await in_parts(TEXTS, lambda inputs, tokens: 2 + inputs / 1000)
    assert len(sizes) < 20


async def test_a_batch_begins_again_if_a_reload_changes_the_weights():
    _, embeddings = await in_parts(TEXTS, lambda *_: 1, lambda n: "first" if n < 3 else "second")
    assert [list(vector) for vector in embeddings.vectors] == [[0]] * 2048
    assert embeddings.usage.prompt_tokens == 2048
