"""Nobody is locked out, through a real gateway. The engines are simulated.

The bounds in seconds are checked in simulated time, and by `benchmarks.lockouts`. Here each
wait is for an answer that would never end.
"""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from gateway.scheduling.preemption import BACKFILL
from tests.support.contended import ENDLESS, KEYS, contended, full_batch
from tests.support.gateway import eventually, running_gateway, words


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    config = contended()
    with running_gateway(tmp_path_factory.mktemp("gateway"), config, key=KEYS["user"]) as gateway:
        gateway.wait_until_ready("a", "one", "two")
        yield gateway
        assert "Traceback" not in gateway.log()


@pytest.mark.full  # It waits out a turn, as does the next.
def test_a_long_answer_makes_way_for_another_model_and_goes_on(gateway):
    with gateway.stream("[think:50]", model="a", max_tokens=ENDLESS) as stream:
        chunks = [next(stream)]
        assert gateway.chat(model="b").is_success
        [paused_at] = map(int, re.findall(r"paused request \S+ after (\d+)", gateway.log()))
        chunks += [next(stream) for _ in range(paused_at + 20)]

    deltas = [chunk.choices[0].delta for chunk in chunks]
    said = [getattr(each, "reasoning_content", None) or each.content or "" for each in deltas]
    assert "".join(said) == words(len(chunks) - 1) and len({chunk.id for chunk in chunks}) == 1
    assert gateway.metric("gearshift_pauses_total", model="a", reason="evicted") == 1


@pytest.mark.full
async def test_an_answer_that_cannot_be_paused_does_not_keep_free_slots_idle(gateway):
    constrained = {"response_format": {"type": "json_object"}}
    with gateway.stream(model="a", max_tokens=ENDLESS, **constrained) as stream:
        next(stream)
        other = asyncio.create_task(asyncio.to_thread(gateway.chat, model="b"))
        await asyncio.to_thread(eventually, lambda: gateway.variant("a")["state"] == "draining")
        assert gateway.chat(model="a").headers["x-gearshift-reason"] == BACKFILL.text
        assert not other.done()
    assert (await other).is_success


def test_an_unload_moves_each_answer_of_a_request_but_never_a_seeded_one(gateway):
    def variants_of(chunks):
        for index in {chunk.choices[0].index for chunk in chunks}:
            choices = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
            texts = [choice.delta.content for choice in choices if choice.delta.content]
            assert "".join(texts) == words(len(texts))
        return {chunk.system_fingerprint for chunk in chunks}

    def unload(name):
        gateway.http.post("/admin/unload", json={"model": "m", "variant": name}).raise_for_status()

    unload("two")
    with (
        gateway.stream(max_tokens=ENDLESS, n=2) as both,
        gateway.stream(max_tokens=ENDLESS, seed=7) as seeded,
        ThreadPoolExecutor() as pool,
    ):
        gateway.http.post("/admin/load", json={"model": "m", "variant": "two"}).raise_for_status()
        unloading = pool.submit(unload, "one")
        eventually(lambda: gateway.metric("gearshift_moves_total", model="m") == 2)
        sent = gateway.variant("one")["output_tokens"]
        assert (gateway.variant("one")["running"], unloading.done()) == (1, False)
        assert variants_of(list(islice(seeded, 100))) == {"one"}
        seeded.close()
        assert variants_of(list(islice(both, sent))) == {"one", "two"}


async def test_a_batch_neither_refuses_nor_delays_a_more_urgent_key(gateway):
    async with full_batch(gateway) as batch:
        for priority in ("high", "normal", "high"):
            urgent = {"x-gearshift-priority": priority}
            assert (await asyncio.to_thread(gateway.chat, headers=urgent)).is_success
        assert {task.result() for task in batch if task.done()} <= {429}
    assert gateway.metric("gearshift_pauses_total", model="m", reason="priority") >= 3
