import asyncio
import threading
from contextlib import aclosing

import msgspec
import pytest

from engines.errors import ContextOverflow, Fault, Refused, StartFailed
from engines.exllama.engine import WorkerInstance
from engines.exllama.main import serve
from engines.http import Endpoint, HttpClient
from engines.messages import Finish, Generation, GrammarConstraint, Usage
from engines.worker.driver import Step
from engines.worker.instance import DriverInstance
from engines.worker.request import SamplingParams
from tests.support.scripted import BOS, SPECIALS, ScriptedDriver, answer, chat, slowly_forever

TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}|{% endfor %}"
WITH_TOOLS = (
    "{{ tools }}{% for m in messages %}{{ m.content }}{% for call in m.tool_calls %}"
    "[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}"
    "{% endfor %}</s>{% endfor %}"
)
THINKS = "{% if add_generation_prompt %}<think>{% endif %}{# </think> #}"
TOOLS = [{"type": "function", "function": {"name": "f"}}]


@pytest.fixture(params=["in process", "over a socket"])
async def start(request, tmp_path_factory):
    """Every behaviour must hold in process, and through the worker's server."""
    cleanups = []

    async def start(driver, template=TEMPLATE):
        local = await DriverInstance.start(lambda _: driver, template)
        cleanups.extend([local.stop, lambda: asyncio.to_thread(driver.gate.set)])
        if request.param == "in process":
            return local
        socket = tmp_path_factory.mktemp("w") / "s"
        serving = asyncio.create_task(serve(local, socket))
        await until(socket.exists)
        local.client = HttpClient(Endpoint("http://localhost/v1", socket, None))
        cleanups[:0] = [lambda: serving, local.client.close]
        return WorkerInstance(local)

    yield start
    for cleanup in reversed(cleanups):
        await cleanup()


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


async def until_load(instance, running, waiting):
    async with asyncio.timeout(30):
        while True:
            metrics = await instance.metrics()
            if (metrics.running, metrics.waiting) == (running, waiting):
                return metrics
            await asyncio.sleep(0.005)


async def test_an_answer_ends_with_its_usage(start):
    driver = ScriptedDriver("Héllo 😀<|pad|>")
    instance = await start(driver)
    whole = await answer(instance, chat())
    assert (whole.text, whole.finish) == ("Héllo 😀", Finish("stop", Usage(4, 13)))
    assert driver.prompt() == "<s>Hi|"
    assert await instance.count_tokens(chat()) == 4


async def test_it_shows_a_chats_prompt_and_its_control_tokens(start):
    instance = await start(ScriptedDriver())
    assert await instance.render(chat()) == "<s>Hi|"
    assert set(await instance.control_tokens()) == set(SPECIALS)


async def test_a_control_token_with_a_seam_in_it_is_ordinary_text(start):
    driver = ScriptedDriver("")
    await answer(await start(driver), msgspec.structs.replace(chat("</s\u200b>"), seam="\u200b"))
    assert driver.jobs[-1].prompt == [BOS, *b"</s>|"]


async def test_sampling_is_neutral_unless_asked(start):
    driver = ScriptedDriver("", "")
    instance = await start(driver)
    await answer(instance, chat(unknown=msgspec.Raw(b"[1]")))
    await answer(instance, chat(top_p=0, top_k=-1, logit_bias={"65": -100}, seed=3))
    assert [job.sampling for job in driver.jobs] == [
        SamplingParams(),
        SamplingParams(temperature=0, top_p=0, logit_bias={65: -100}, seed=3),
    ]


async def test_a_stop_string_ends_the_job_and_is_reported(start):
    driver = ScriptedDriver("one, two, three", "a<|pad|>b")
    instance = await start(driver)
    whole = await answer(instance, chat(stop=[", th"]))
    assert (whole.text, whole.finish) == ("one, two", Finish("stop", Usage(4, 12), ", th"))
    assert not driver.running
    assert (await answer(instance, chat(stop=["<|pad|>"]))).text == "a"


async def test_length_is_held_to_max_tokens_and_to_the_context(start):
    instance = await start(ScriptedDriver("aé", "x" * 99, context=10))
    cut = await answer(instance, chat(max_tokens=2))
    assert (cut.text, cut.finish.reason) == ("a", "length")
    full = await answer(instance, chat(max_tokens=32_000))
    assert (full.text, full.finish.reason) == ("x" * 6, "length")


async def test_a_prompt_that_fills_the_context_is_refused_with_the_numbers(start):
    instance = await start(ScriptedDriver(context=10))
    with pytest.raises(ContextOverflow) as raised:
        await answer(instance, chat("x" * 8))
    assert (raised.value.prompt_tokens, raised.value.context) == (10, 10)


@pytest.mark.parametrize(
    ("generation", "message"),
    [
        (chat(temperature=-1), "temperature"),
        (chat(logit_bias={"99999": 1}), "logit_bias"),
        (chat(tools=[{"type": "function"}]), "`tools` is not valid"),
        (chat(tools=TOOLS, tool_choice="required"), "chat_template"),
        (chat(tools=TOOLS, tool_choice={"function": {"name": "g"}}), "not among"),
        (chat(constraint=GrammarConstraint("start: none", "lark")), "cannot be enforced"),
        (Generation("completion", {"prompt": [1, -1]}), "`prompt` has a token id"),
        (Generation("completion", {"prompt": []}), "empty"),
    ],
)
async def test_a_bad_request_never_reaches_the_driver(start, generation, message):
    with pytest.raises(Refused, match=message):
        await answer(await start(ScriptedDriver()), generation)


async def test_a_completion_has_no_template_and_no_markup(start):
    driver = ScriptedDriver("<think>a</think>", "")
    instance = await start(driver)
    whole = await answer(instance, Generation("completion", {"prompt": "Once"}, " upon"))
    assert (driver.prompt(), whole.text) == ("<s>Once upon", "<think>a</think>")
    await answer(instance, Generation("completion", {"prompt": [BOS, 7]}))
    assert driver.jobs[-1].prompt == [BOS, 7]


async def test_reasoning_and_calls_are_split_out_though_marked_by_control_tokens(start):
    written = 'Hm.</think>Wait.[TOOL_CALLS]f[ARGS]{"a": 1}'
    instance = await start(ScriptedDriver(written, written, written), WITH_TOOLS + THINKS)
    whole = await answer(instance, chat(tools=TOOLS))
    assert (whole.reasoning, whole.text, whole.calls) == ("Hm.", "Wait.", [["f", '{"a": 1}']])
    assert whole.finish.reason == "tool_calls"
    cut = await answer(instance, chat(tools=TOOLS, max_tokens=22))
    assert (cut.calls, cut.finish.reason) == ([["f", '{"a']], "length")
    assert not (await answer(instance, chat(tools=TOOLS, tool_choice="none"))).calls


async def test_a_continuation_resumes_after_the_reasoning(start):
    driver = ScriptedDriver(" blue")
    whole = await answer(await start(driver, TEMPLATE + THINKS), chat(prefix="The sky is"))
    assert driver.prompt() == "<s>Hi|<think>\n</think>\n\nThe sky is"
    assert (whole.text, whole.reasoning) == (" blue", "")


@pytest.mark.parametrize("ending", ["<|im_end|>", "<|no_single_token|>"])
async def test_an_answer_ends_where_only_the_template_says_that_a_turn_does(start, ending):
    instance = await start(ScriptedDriver(f"Yes.{ending}No."), TEMPLATE.replace("|", ending))
    whole = await answer(instance, chat())
    assert (whole.text, whole.finish.reason) == ("Yes.", "stop")


async def test_the_first_delta_counts_the_prompt_if_asked(start):
    request = msgspec.structs.replace(chat(), early_usage=True)
    first, second, _ = [e async for e in (await start(ScriptedDriver("ab"))).generate(request)]
    assert (first.usage, second.usage) == (Usage(4, 1), None)


async def test_tokens_that_the_parser_holds_back_count_as_progress(start):
    instance = await start(ScriptedDriver("<think>"))
    await answer(instance, chat())
    assert (await instance.metrics()).withheld == len("<think>")


async def test_logprobs_come_with_their_text_and_bytes(start):
    instance = await start(ScriptedDriver("aéSTOP", "é"))
    whole = await answer(instance, chat(logprobs=True, top_logprobs=2, stop=["STOP"]))
    assert bytes(byte for token in whole.logprobs for byte in token.bytes).decode() == "aé"
    first = whole.logprobs[0]
    assert [(t.token, t.logprob) for t in first.top_logprobs] == [("a", -0.5), ("?", -9999)]
    half = await answer(instance, chat(logprobs=True, max_tokens=1))
    assert (half.text, [token.bytes for token in half.logprobs]) == ("", [[0xC3]])


async def test_requests_beyond_the_slots_wait_and_cut_off_none(start):
    driver = ScriptedDriver("first", "second", slots=1)
    driver.gate.clear()
    instance = await start(driver)
    first = asyncio.create_task(answer(instance, chat()))
    await until_load(instance, 1, 0)
    second = asyncio.create_task(answer(instance, chat()))
    assert (await until_load(instance, 1, 1)).kv_usage == pytest.approx(4 / 4096)
    driver.gate.set()
    assert [(await first).text, (await second).text] == ["first", "second"]


async def test_closing_a_stream_cancels_its_job(start):
    driver = ScriptedDriver(slowly_forever, context=10**6)
    async with aclosing((await start(driver)).generate(chat())) as events:
        await anext(events)
    await until(lambda: not driver.running)


async def test_a_request_can_be_cancelled_before_its_first_token_or_its_turn(start):
    def endless_prompt(job):
        return (Step(job=job) for _ in slowly_forever(job))

    driver = ScriptedDriver(endless_prompt, "next", slots=1)
    instance = await start(driver)
    tasks = [asyncio.create_task(answer(instance, chat()))]
    await until_load(instance, 1, 0)
    tasks.append(asyncio.create_task(answer(instance, chat())))
    await until_load(instance, 1, 1)
    for running in (1, 0):
        tasks[running].cancel()
        await until_load(instance, running, 0)
    assert (await answer(instance, chat())).text == "next"


async def test_one_failed_job_leaves_the_others_running(start):
    def cannot_begin(job):
        raise AssertionError("no pages")

    def fails(job):
        yield ord("a")
        yield Step(job=job, error="bad luck")

    instance = await start(ScriptedDriver(slowly_forever, cannot_begin, fails, context=10**6))
    async with aclosing(instance.generate(chat())) as bystander:
        await anext(bystander)
        for cause in ("no pages", "bad luck"):
            with pytest.raises(Fault, match=cause):
                await answer(instance, chat())
        await until_load(instance, 1, 0)
        assert (await anext(bystander)).text == "."


def raises(job):
    yield ord("a")
    raise RuntimeError("CUDA error")


async def test_a_failed_step_fails_its_batch_and_the_queue_moves_on(start):
    instance = await start(ScriptedDriver(raises, "fine", slots=1))
    results = await asyncio.gather(
        *(answer(instance, chat()) for _ in "12"), return_exceptions=True
    )
    failed, served = sorted(results, key=lambda result: not isinstance(result, Fault))
    assert "CUDA error" in str(failed)
    assert served.text == "fine"


async def test_a_driver_past_recovery_ends_the_engine():
    driver = ScriptedDriver(raises)
    driver.reset = lambda: 1 / 0
    local = await DriverInstance.start(lambda _: driver, TEMPLATE)
    with pytest.raises(Fault):
        await answer(local, chat())
    assert "could not recover" in await local.wait()
    assert driver.closed


async def test_stopping_fails_open_requests_and_frees_the_model_on_its_own_thread():
    driver = ScriptedDriver(slowly_forever, context=10**6)
    local = await DriverInstance.start(lambda _: driver, None)
    running = asyncio.create_task(answer(local, chat()))
    await until(lambda: driver.threads)
    await local.stop()
    await local.stop()
    for request in (running, answer(local, chat())):
        with pytest.raises(Fault, match="stopped"):
            await request
    assert driver.closed
    assert [thread.name for thread in driver.threads] == ["generation"]
    assert "ChatML" in local.loaded.warnings[0]


async def test_a_failed_load_raises_and_a_cancelled_one_leaves_nothing():
    def fails(_):
        raise StartFailed("no room")

    with pytest.raises(StartFailed, match="no room"):
        await DriverInstance.start(fails, TEMPLATE)

    driver, loading = ScriptedDriver(), threading.Event()

    def slow(stopping):
        loading.set()
        stopping.wait()
        return driver

    starting = asyncio.create_task(DriverInstance.start(slow, TEMPLATE))
    await until(loading.is_set)
    starting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await starting
    assert driver.closed


@pytest.mark.parametrize(
    ("prefix", "script", "prompt", "rest"),
    [
        ("", " so</think>Yes", "<think>Well,", (" so", "Yes")),
        ("Yes", " it is", "<think>Well,</think>Yes", ("", " it is")),
    ],
)
async def test_an_answer_goes_on_from_its_reasoning(start, prefix, script, prompt, rest):
    instance = await start(driver := ScriptedDriver(script), THINKS)
    request = msgspec.structs.replace(chat(prefix=prefix), reasoning="Well,")
    reply = await answer(instance, request)

    assert (reply.reasoning, reply.text) == rest
    assert driver.prompt() == f"<s>{prompt}" == f"<s>{await instance.render(request)}"
