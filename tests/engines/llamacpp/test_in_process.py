import asyncio
import shutil
import threading
from contextlib import aclosing
from dataclasses import replace
from importlib import metadata
from unittest.mock import Mock

import psutil
import pytest

from engines.errors import BadSpec, StartFailed, Unavailable
from engines.fit import Budget, Room
from engines.llamacpp.in_process import LlamaCppPython
from engines.messages import Generation
from engines.spec import Spec
from tests.support import made_up, real
from tests.support.gateway import one_model, read_stream
from tests.support.launching import GIB, HOST, budget, launch_of, started
from tests.support.scripted import answer, chat

ENGINE = LlamaCppPython()
QUESTION = "What is the capital of France?"


def spec(**settings):
    return Spec(model="m", variant="v", engine=ENGINE.name, **settings)


def variant(**overrides):
    settings = {"weights": str(real.smol_gguf()), "context": 2048, "args": ["--threads", "1"]}
    return {"engine": ENGINE.name, **settings, **overrides}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"slots": 2}, "one request at a time"),
        ({"kv_cache": "q6"}, "q8_0"),
        ({"args": ("--mlock",)}, "--threads"),
        ({"args": ("--threads", "0")}, "--threads"),
        ({"args": ("--threads", "2", "--mlock")}, "--threads"),
    ],
)
def test_a_setting_that_it_would_ignore_is_refused(settings, message):
    with pytest.raises(BadSpec, match=message):
        ENGINE.validate(spec(**settings))


def test_without_the_extra_it_is_unavailable_and_says_how_to_get_it(monkeypatch):
    def absent(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", absent)
    with pytest.raises(Unavailable, match=r"gearshift\[llamacpp\]"):
        ENGINE.probe(spec())


def test_it_has_one_slot_and_spills_whole_layers_even_of_experts(tmp_path):
    made_up.gguf(tmp_path / "m.gguf", replace(made_up.LLAMA_8B, experts=4, experts_used=2))
    moe = spec(weights=str(tmp_path / "m.gguf"))
    small = Budget((Room(budget(1).compute[0].device, 6 * GIB),), HOST)
    fit = ENGINE.fit(moe, ENGINE.inspect(moe), small)
    assert (fit.slots, fit.spilled_bytes > 0, "cpu_moe_layers" in fit.options) == (1, True, False)


@pytest.mark.full
async def test_the_event_loop_runs_during_a_prompt_and_a_cancel_cuts_it_short(tmp_path):
    async with started(launch_of(variant(), tmp_path)) as instance:
        reading = asyncio.create_task(answer(instance, chat(" cat" * 1900)))
        while not (await instance.metrics()).running:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        reading.cancel()
        shorter = await answer(instance, chat(" cat" * 600, max_tokens=1))
        assert shorter.finish.usage.cached_tokens <= 512  # One batch.


@pytest.mark.full
async def test_a_second_request_waits_and_cuts_off_nothing(tmp_path):
    request = chat(QUESTION, temperature=0, max_tokens=7)
    async with started(launch_of(variant(), tmp_path)) as instance:
        async with aclosing(instance.generate(request)) as events:
            first = [await anext(events)]
            second = asyncio.create_task(answer(instance, chat("Hi", max_tokens=1)))
            first += [event async for event in events]
        assert "".join(delta.text for delta in first[:-1]) == "The capital of France is Paris."
        assert (await second).finish.usage.completion_tokens == 1


@pytest.mark.full
async def test_ngrams_save_passes_and_change_no_answer(tmp_path, monkeypatch):
    import llama_cpp

    decode = Mock(wraps=llama_cpp.llama_decode)
    monkeypatch.setattr(llama_cpp, "llama_decode", decode)
    line = "the quick brown fox jumps over the dog, and then runs far away into the dark woods"
    rows = "".join(f"print('row {n}: {line}')\n" for n in range(5))
    copy = {"prompt": rows, "temperature": 0, "max_tokens": 45}
    begun = copy | {"prompt": rows + "print('row 5: the quick"}  # Or a sample may end the list.
    bodies = [
        copy,
        begun | {"temperature": 0.3, "seed": 1, "min_p": 0.1, "frequency_penalty": 0.1},
        copy | {"stop": ["over"], "logprobs": 1},
        begun | {"max_tokens": 3},
    ]
    seen, passes = [], []
    for speculation in ("off", "auto"):
        async with started(launch_of(variant(speculation=speculation), tmp_path)) as instance:
            decode.reset_mock()
            wholes = [await answer(instance, Generation("completion", body)) for body in bodies]
        seen.append([(whole.text, whole.finish) for whole in wholes])
        passes.append(decode.call_count)
    assert seen[1] == seen[0]
    assert passes[1] < 0.8 * passes[0]


@pytest.mark.full
async def test_unloading_frees_the_model_and_ends_its_threads(tmp_path):
    launch, process, after = launch_of(variant(), tmp_path), psutil.Process(), []
    threads = set(threading.enumerate())
    for _ in range(4):
        async with started(launch) as instance:
            await answer(instance, chat(max_tokens=1))
            loaded = process.memory_info().rss
        after.append(process.memory_info().rss)
        assert loaded - after[-1] > launch.info.weights_bytes
    assert after[-1] - after[0] < launch.info.weights_bytes
    for thread in set(threading.enumerate()) - threads:
        thread.join(30)
    assert set(threading.enumerate()) <= threads


@pytest.mark.full
async def test_it_reports_its_buffers_and_logs_only_to_its_own_file(tmp_path, capfd):
    launch = launch_of(variant(kv_cache="q8_0"), tmp_path)
    capfd.readouterr()
    async with started(launch) as instance:
        assert instance.loaded.kv_bytes == pytest.approx(launch.fit.kv_bytes, rel=0.001)
    assert "model buffer size" in launch.log_file.read_text()
    assert capfd.readouterr() == ("", "")


@pytest.mark.full
async def test_a_build_with_no_gpu_does_not_pretend_to_have_one(tmp_path):
    import llama_cpp

    async with started(launch_of(variant(), tmp_path, gpus=1)) as instance:
        warned = "found no GPU" in "".join(instance.loaded.warnings)
        assert warned is not llama_cpp.llama_supports_gpu_offload()
        assert (await answer(instance, chat(QUESTION, temperature=0, max_tokens=1))).text == "The"


@pytest.mark.full
async def test_damaged_weights_fail_the_start_with_the_cause(tmp_path):
    weights = shutil.copy(real.smol_gguf(), tmp_path / "m.gguf")
    launch = launch_of(variant(weights=str(weights)), tmp_path)
    with weights.open("r+b") as file:
        file.truncate(20_000_000)
    with pytest.raises(StartFailed, match="corrupted or incomplete"):
        await ENGINE.start(launch)


@pytest.mark.full
def test_a_gateway_serves_it_with_no_other_process(serve):
    gateway = serve(one_model(lean=variant()))
    text, _ = read_stream(gateway.stream(QUESTION, temperature=0, max_tokens=7))
    assert text == "The capital of France is Paris."
    assert not gateway.descendants()
