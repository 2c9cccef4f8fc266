"""Hung starts and crowded cards, through the real server."""

import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from engines.atomic import locked
from engines.fit import Budget, Room
from engines.progress import Progress
from engines.registry import engine_named
from tests.support import real
from tests.support.gateway import alive, eventually, one_model, read_stream, sim_events, sim_variant
from tests.support.launching import HOST, spec_of


def gateway_with(module, **constants):
    """The command that runs a gateway with these constants changed."""
    patch = f"import {module} as m; vars(m).update({constants!r})"
    return [
        sys.executable,
        "-c",
        f"{patch}; import runpy; runpy.run_module('gateway', run_name='__main__')",
    ]


IMPATIENT = gateway_with(
    "gateway.scheduling.lifecycle", OVERDUE_SECONDS=1, HANG_SECONDS=(2, 60, 60)
)


def on_a_card(**variants):
    models = {
        name: {"variants": {"v": each | {"device": "gpu0"}}} for name, each in variants.items()
    }
    return {"devices": {"gpu0": {"memory": "24GiB"}}, "models": models}


def hanging(events, memory="20GiB"):
    sim = {"start_seconds": 600, "events": events}
    return sim_variant(sim=sim, memory=memory, start_time="1s")


def first_process(events):
    return psutil.Process(eventually(lambda: sim_events(events, "start"))[0]["pid"])


@pytest.mark.parametrize(
    "memory",
    [pytest.param("8GiB", marks=pytest.mark.full), "20GiB"],
    ids=["room beside it", "it holds the memory"],
)
def test_a_hung_start_gives_way_to_another_model(serve, tmp_path, memory):
    config = on_a_card(hung=hanging(tmp_path / "events", memory), m=sim_variant(memory="8GiB"))
    gateway = serve(config, program=IMPATIENT)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(gateway.chat, model="hung")
        process = first_process(tmp_path / "events")

        assert gateway.chat().is_success
        assert alive(process) == (memory == "8GiB")

        eventually(lambda: gateway.variant("v", "hung")["state"] == "starting")
        gateway.http.post("/admin/unload", json={"model": "hung"}).raise_for_status()
        assert "unloaded before it was ready" in waiting.result().json()["error"]["message"]
        assert gateway.variant("v", "hung")["state"] == "stopped"


@pytest.mark.full
def test_a_slow_start_that_reports_its_progress_keeps_its_memory(serve):
    slow = sim_variant(memory="20GiB", start_time="1s")
    loading = 'for n in $(seq 20); do echo "layer $n"; sleep 0.3; done; exec "$@"'
    slow["command"] = ["sh", "-c", loading, "sh", *slow["command"]]
    gateway = serve(on_a_card(slow=slow, m=sim_variant(memory="8GiB")), program=IMPATIENT)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(gateway.chat, model="slow")
        eventually(lambda: gateway.variant("v", "slow").get("state") == "starting")
        assert gateway.chat().is_success and waiting.result().is_success
    assert gateway.metric("gearshift_starts_total", model="slow") == 1


def test_a_reload_ends_a_hung_start_and_its_request_gets_the_new_settings(serve, tmp_path):
    gateway = serve(on_a_card(m=hanging(tmp_path / "events")))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(gateway.chat)
        process = first_process(tmp_path / "events")
        gateway.rewrite_config(on_a_card(m=sim_variant(memory="20GiB")))
        gateway.http.post("/admin/reload").raise_for_status()
        assert waiting.result().is_success and not alive(process)


@pytest.mark.full
def test_an_unload_ends_a_conversion_that_waits(serve, tmp_path):
    variant = real.llamacpp_variant(weights=real.SMOL, preload=True)
    with locked(tmp_path / "converted" / f".{real.smol_gguf().parent.name}.lock", Progress()):
        gateway = serve(one_model(v=variant), env={"GEARSHIFT_CACHE_DIR": str(tmp_path)})
        eventually(lambda: "Waiting for the same work" in gateway.log())
        gateway.http.post("/admin/unload", json={"model": "m"}).raise_for_status()
        assert gateway.variant("v")["state"] == "stopped"


@pytest.mark.full
def test_new_settings_that_hang_give_way_to_the_old_ones(serve, tmp_path):
    limits = {"limits": {"stall_timeout": "3s"}}
    gateway = serve(on_a_card(m=sim_variant(memory="20GiB")) | limits, program=IMPATIENT)
    assert gateway.chat().is_success
    gateway.rewrite_config(on_a_card(m=hanging(tmp_path / "events")) | limits)
    gateway.http.post("/admin/reload")
    assert gateway.chat().is_success
    assert "no sign of loading" in gateway.status()["problems"][0]


@pytest.mark.full
def test_an_embedder_and_a_reranker_take_turns_beside_the_chat_model(serve):
    chat = real.llamacpp_variant(memory="600MiB")
    helpers = {"embed": real.minilm_gguf(), "rerank": real.reranker_gguf()}
    variants = {"m": chat} | {
        name: chat | {"weights": str(gguf), "context": 256, "memory": "300MiB"}
        for name, gguf in helpers.items()
    }
    models = {name: {"variants": {"v": each}} for name, each in variants.items()}
    gateway = serve({"devices": {"host": {"memory": "1100MiB"}}, "models": models})
    for _ in range(3):
        gateway.openai.embeddings.create(model="embed", input="Herons")
        ranked = {"model": "rerank", "query": "Herons", "documents": ["A heron wades."]}
        gateway.http.post("/v1/rerank", json=ranked).raise_for_status()
        assert gateway.chat(max_tokens=1).is_success
    assert gateway.metric("gearshift_starts_total", model="m") == 1
    assert gateway.metric("gearshift_starts_total", model="embed") == 3


def beside_another(serve, variant, lean, **options):
    """A real engine that has room for only the `lean` settings, beside a model that is idle."""
    llamacpp, spec, room = (
        engine_named("llamacpp"),
        spec_of(variant | lean),
        Room(HOST.device, 2**33),
    )
    size = llamacpp.fit(spec, llamacpp.inspect(spec), Budget((room,), room)).footprint["host"]
    other = sim_variant(device="host", memory=2**30 - size - 2**20)
    models = {name: {"variants": {"v": v}} for name, v in {"m": variant, "other": other}.items()}
    gateway = serve({"devices": {"host": {"memory": "1GiB"}}, "models": models}, **options)
    assert gateway.chat(model="other").is_success
    return gateway


@pytest.fixture
def lowered(serve):
    """It has 8,192 tokens alone, and 256 beside the other model."""
    variant = real.llamacpp_variant(context=None, slots=1, kv_cache="f16")
    program = gateway_with("engines.sizing", SHORTEST_DEFAULT_CONTEXT=256)
    return beside_another(serve, variant, {"context": 256}, program=program)


def start_small(gateway):
    assert gateway.chat(max_tokens=1).is_success
    assert gateway.variant("v", "m")["context"] == 256
    assert gateway.openai.models.retrieve("m").context_length == 8192


@pytest.mark.full
@pytest.mark.parametrize("when", ["at the start", "later", "later, and it may be cut"])
def test_a_lowered_context_grows_for_a_prompt_within_the_advertised_length(lowered, when):
    if when != "at the start":
        start_small(lowered)
    reply = lowered.chat("1" * 280, max_tokens=1, truncate="cut" in when)
    assert reply.is_success and reply.json()["usage"]["prompt_tokens"] > 280


@pytest.mark.full
def test_a_lowered_context_grows_for_an_answer_that_fills_it(lowered):
    start_small(lowered)
    assert "8192" in lowered.chat("1" * 9000).json()["error"]["message"]
    fields = {"max_tokens": 60, "temperature": 0, "extra_body": {"ignore_eos": True}}
    _, chunks = read_stream(lowered.stream("1" * 200, **fields))
    assert chunks[-1].usage.total_tokens > 280


@pytest.mark.full
def test_lowered_slots_grow_back_when_requests_wait_for_them(serve):
    args = ["--threads", "1", "--no-kv-unified"]
    variant = real.llamacpp_variant(slots=None, kv_cache="f16", args=args, speed={1: 30, 4: 120})
    gateway = beside_another(serve, variant, {"slots": 1})
    assert gateway.chat(max_tokens=1).is_success and gateway.variant("v", "m")["slots"] == 1

    def keep_asking(_):
        def grown():
            assert gateway.chat(max_tokens=8).is_success
            return gateway.variant("v", "m")["slots"] > 1

        eventually(grown, 90)

    with ThreadPoolExecutor(4) as users:
        list(users.map(keep_asking, range(4)))
