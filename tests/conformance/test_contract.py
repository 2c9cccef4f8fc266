"""What `Generation` in and `Delta` and `Finish` out must mean, on every real engine.

It is one module so that each engine starts once. Prompts are few, so that they stay cached.
"""

import asyncio
import json
import math
from contextlib import aclosing

import msgspec
import psutil
import pytest

from engines.errors import ContextOverflow, Fault, Refused
from engines.messages import (
    ChoiceConstraint,
    Generation,
    RegexConstraint,
    SchemaConstraint,
    Tokenization,
)
from engines.spec import Feature
from engines.truncation import Truncation, Truncator
from tests.conformance.case import CONTEXT
from tests.support.asking import ask, chat, completion

pytestmark = pytest.mark.asyncio(loop_scope="module")

QUESTION = "What is the capital of France?"
USER = {"role": "user", "content": QUESTION}
STORY = "Write a very long story about a dragon."
CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"city": {"type": "string", "enum": ["Paris", "Rome"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": CITY}}
    for name in ("weather", "clock")
]
EXCLAMATION_MARK = 17  # Its id in SmolLM2's vocabulary.


async def until(condition):
    async with asyncio.timeout(60):
        while not await condition():  # noqa: ASYNC110
            await asyncio.sleep(0.2)


async def test_answers_a_question(subject):
    subject.needs("sense")
    reply = await ask(subject.instance, chat(QUESTION))
    assert "Paris" in reply.text
    assert reply.reasoning == "" and reply.calls == [] and reply.logprobs == []


async def test_max_tokens_ends_the_answer_with_length_and_exact_usage(subject):
    reply = await ask(subject.instance, chat(QUESTION, max_tokens=3))
    assert (reply.finish.reason, reply.usage.completion_tokens) == ("length", 3)
    assert 7 < reply.usage.prompt_tokens < 100


async def test_raw_json_values_mean_the_same(subject):
    request = chat(QUESTION, max_tokens=3)
    raw = request.body | {"messages": msgspec.Raw(json.dumps([USER]).encode())}
    decoded = await ask(subject.instance, request)
    assert (await ask(subject.instance, Generation("chat", raw))).text == decoded.text


async def test_a_repeated_prompt_reports_cached_tokens(subject):
    subject.needs("cached_tokens")
    request = chat(QUESTION, tools=TOOLS, tool_choice="none", max_tokens=1)  # Over a cache block.
    await ask(subject.instance, request)
    usage = (await ask(subject.instance, request)).usage
    assert 0 < usage.cached_tokens <= usage.prompt_tokens


async def test_a_named_tool_is_called(subject):
    subject.needs(Feature.TOOLS)
    choice = {"type": "function", "function": {"name": "clock"}}
    reply = await ask(
        subject.instance, chat(QUESTION, tools=TOOLS, tool_choice=choice, max_tokens=99)
    )
    [call] = reply.calls
    assert (call["name"], reply.finish.reason, reply.text) == ("clock", "tool_calls", "")
    assert json.loads(call["arguments"])["city"] in ("Paris", "Rome")


async def test_a_required_call_is_made(subject):
    subject.needs(Feature.TOOLS)
    request = chat(
        QUESTION, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, max_tokens=99
    )
    reply = await ask(subject.instance, request)
    [call] = reply.calls
    assert call["name"] in ("weather", "clock") and reply.finish.reason == "tool_calls"
    assert json.loads(call["arguments"])["city"] in ("Paris", "Rome")


async def test_a_call_cut_short_finishes_with_length(subject):
    subject.needs(Feature.TOOLS)
    choice = {"type": "function", "function": {"name": "clock"}}
    reply = await ask(
        subject.instance, chat(QUESTION, tools=TOOLS, tool_choice=choice, max_tokens=2)
    )
    assert reply.finish.reason == "length"


async def test_logprobs_work_beside_tools(subject):
    subject.needs(Feature.TOOLS, Feature.LOGPROBS)
    fields = {"tools": TOOLS, "tool_choice": "auto", "logprobs": True, "top_logprobs": 1}
    assert (await ask(subject.instance, chat(QUESTION, max_tokens=2, **fields))).logprobs


async def test_past_calls_and_their_results_are_accepted(subject):
    subject.needs(Feature.TOOLS)
    function = {"name": "weather", "arguments": '{"city": "Paris"}'}
    history = [
        USER,
        {
            "role": "assistant",
            "tool_calls": [{"id": "c", "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": "c", "content": "Sunny"},
    ]
    fields = {"tools": TOOLS, "tool_choice": "auto", "max_tokens": 1}
    before = await ask(subject.instance, chat([USER], **fields))
    after = await ask(subject.instance, chat(history, **fields))
    assert after.usage.prompt_tokens > before.usage.prompt_tokens + 10


@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS, "tool_choice": "auto"}], ids=["", "tools"])
async def test_counts_the_tokens_that_it_would_bill(subject, fields):
    subject.needs("count_tokens", *([Feature.TOOLS] if fields else []))
    request = chat(QUESTION, max_tokens=1, **fields)
    billed = (await ask(subject.instance, request)).usage.prompt_tokens
    assert await subject.instance.count_tokens(request) == billed


async def test_a_prompt_that_is_cut_has_the_tokens_asked_for(subject):
    subject.needs("count_tokens")
    cutting, long = Truncator(subject.instance, Truncation(prompt_tokens=48), CONTEXT), STORY * 200
    for request in (chat(long, max_tokens=1), completion(long, max_tokens=1)):
        assert 46 <= (await ask(cutting, request)).usage.prompt_tokens <= 48


async def test_a_stop_string_ends_the_answer_and_is_left_out(subject):
    subject.needs("sense")
    reply = await ask(subject.instance, chat(QUESTION, stop=["nce is"]))  # Across two tokens.
    assert (reply.text, reply.finish.reason) == ("The capital of Fra", "stop")
    assert reply.usage.completion_tokens == 5 and reply.usage.prompt_tokens > 7
    assert reply.finish.stop == ("nce is" if subject.can("stop_string") else None)


async def test_a_prefix_is_continued_and_not_repeated(subject):
    subject.needs(Feature.CONTINUATION, "sense")
    reply = await ask(subject.instance, chat(QUESTION, prefix="The capital of", max_tokens=3))
    assert reply.text == " France is Paris"


async def test_a_trailing_assistant_message_is_a_finished_turn(subject):
    subject.needs("sense")
    turn = {"role": "assistant", "content": "The capital of"}
    one = await ask(subject.instance, chat([USER, turn], max_tokens=3))
    assert not one.text.startswith(" France")
    two = await ask(subject.instance, chat([USER, turn, turn], max_tokens=1))
    assert two.usage.prompt_tokens > one.usage.prompt_tokens


async def test_completes_a_bare_prompt_and_continues_it(subject):
    subject.needs(Feature.COMPLETIONS)
    whole = await ask(subject.instance, completion("1, 2, 3, 4,", max_tokens=6))
    assert whole.usage.prompt_tokens < 16  # No template was applied.
    if subject.can(Feature.CONTINUATION) and subject.can("sense"):
        rest = await ask(subject.instance, completion("1, 2, 3, 4,", prefix=" 5,", max_tokens=3))
        assert (whole.text, rest.text) == (" 5, 6,", " 6,")


async def test_a_texts_tokens_spell_it_and_a_chats_are_those_billed(subject):
    subject.needs("count_tokens")
    text, instance = "A naïve 🦙,\n  twice", subject.instance
    tokens = await instance.tokenize(Tokenization(completion(text), spelt=True))
    assert b"".join(tokens.pieces[id] for id in tokens.ids).decode() == text
    assert await instance.detokenize(tokens.ids) == text
    billed = (await ask(instance, chat(QUESTION, max_tokens=1))).usage.prompt_tokens
    assert len((await instance.tokenize(Tokenization(chat(QUESTION)))).ids) == billed


async def test_a_prompt_of_token_ids_is_taken_as_it_is(subject):
    subject.needs(Feature.COMPLETIONS)
    reply = await ask(subject.instance, completion([33, 28, 216, 34], max_tokens=1))
    assert reply.usage.prompt_tokens == 4


@pytest.mark.parametrize("alternatives", [0, 3])
@pytest.mark.parametrize("kind", ["chat", "completion"])
async def test_logprobs_list_exactly_the_alternatives_asked_for(subject, kind, alternatives):
    subject.needs(Feature.LOGPROBS, *([Feature.COMPLETIONS] if kind == "completion" else []))
    if kind == "chat":
        request = chat(QUESTION, max_tokens=3, logprobs=True, top_logprobs=alternatives)
    else:
        request = completion("1, 2, 3, 4,", max_tokens=3, logprobs=alternatives)
    reply = await ask(subject.instance, request)
    assert len(reply.logprobs) == 3
    if subject.can("sense"):
        assert "".join(token.token for token in reply.logprobs) == reply.text
    for token in reply.logprobs:
        others = [other.logprob for other in token.top_logprobs]
        assert len(others) == alternatives and others == sorted(others, reverse=True)
        assert token.logprob <= 0 and sum(map(math.exp, others)) <= 1.001
        assert not others or others[0] == pytest.approx(token.logprob, abs=1e-4)


async def test_logit_bias_forces_a_token(subject):
    subject.needs("logit_bias", "sense")
    request = chat(QUESTION, max_tokens=3, logit_bias={str(EXCLAMATION_MARK): 100})
    assert (await ask(subject.instance, request)).text == "!!!"


async def test_repetition_penalty_is_applied(subject):
    subject.needs("repetition_penalty", "sense")
    reply = await ask(subject.instance, chat(QUESTION, max_tokens=4, repetition_penalty=2.0))
    assert reply.text != "The capital of France"


async def test_a_seed_repeats_an_answer(subject):
    request = chat(QUESTION, temperature=1.5, top_p=1.0, seed=7, max_tokens=4)
    await ask(subject.instance, request)  # Then both find the cache in the same state.
    assert (await ask(subject.instance, request)).text == (
        await ask(subject.instance, request)
    ).text


async def test_sampling_has_no_cut_off_unless_asked(subject):
    """At this temperature the likeliest 40 tokens, llama.cpp's default, are almost never drawn."""
    subject.needs(Feature.LOGPROBS, "top_k", "sense")
    fields = {"temperature": 2.0, "top_p": 1.0, "logprobs": True, "top_logprobs": 1, "seed": 1}
    reply = await ask(subject.instance, chat(QUESTION, max_tokens=8, **fields))
    assert min(token.logprob for token in reply.logprobs) < math.log(1e-4)


async def test_json_object_is_enforced(subject):
    subject.needs(Feature.JSON_SCHEMA)
    request = chat(QUESTION, constraint=SchemaConstraint({"type": "object"}), max_tokens=4)
    assert (await ask(subject.instance, request)).text.lstrip().startswith("{")


async def test_a_json_schema_is_enforced(subject):
    subject.needs(Feature.JSON_SCHEMA)
    reply = await ask(
        subject.instance, chat(QUESTION, constraint=SchemaConstraint(CITY), max_tokens=99)
    )
    assert json.loads(reply.text) in ({"city": "Paris"}, {"city": "Rome"})
    assert reply.finish.reason == "stop"


@pytest.mark.parametrize(
    "constraint",
    [ChoiceConstraint(("7 up", "9 up")), RegexConstraint(r"(?:7|9) up")],
    ids=["choice", "regex"],
)
async def test_a_text_is_held_to_its_constraint(subject, constraint):
    subject.needs(Feature.JSON_SCHEMA)
    reply = await ask(subject.instance, chat(QUESTION, constraint=constraint, max_tokens=99))
    assert (reply.text, reply.finish.reason) in [("7 up", "stop"), ("9 up", "stop")]


async def test_a_schema_is_enforced_whatever_the_engines_own_converter_skips(subject):
    subject.needs(Feature.JSON_SCHEMA)
    year = {"allOf": [{"type": "string", "maxLength": 5000}, {"pattern": r"^\d{2}$"}]}
    schema = {
        "properties": {"y": {"$ref": "#/$defs/a~1b"}},
        "required": ["y"],
        "$defs": {"a/b": year},
    }
    request = chat(QUESTION, constraint=SchemaConstraint(schema), max_tokens=99)
    year = json.loads((await ask(subject.instance, request)).text)["y"]
    assert year.isdigit() and len(year) == 2


async def test_a_clients_fields_cannot_undo_the_gateways_choices(subject):
    meddling = {"n_predict": 1, "n_cmpl": 2, "best_of": 3, "lora": "x", "unheard_of": {"a": 1}}
    meddling |= {"continue_final_message": True, "truncate_prompt_tokens": 2, "priority": 5}
    plain = await ask(subject.instance, chat(QUESTION, max_tokens=3))
    meddled = await ask(subject.instance, chat(QUESTION, max_tokens=3, **meddling))
    assert (meddled.text, meddled.usage.prompt_tokens) == (plain.text, plain.usage.prompt_tokens)


@pytest.mark.parametrize("max_tokens", [CONTEXT - 10, 32_000])
async def test_max_tokens_may_exceed_the_room_left(subject, max_tokens):
    async with aclosing(subject.instance.generate(chat(QUESTION, max_tokens=max_tokens))) as events:
        assert (await anext(events)).text


async def test_a_prompt_over_the_context_is_an_overflow_with_the_numbers(subject):
    """The long turn is an old one, which Ollama would drop without a word."""
    history = [{"role": "user", "content": " cat" * 700}, {"role": "assistant", "content": "Yes"}]
    with pytest.raises(ContextOverflow) as overflow:
        await ask(subject.instance, chat([*history, USER]))
    assert overflow.value.context == CONTEXT
    if subject.can("prompt_length"):
        assert overflow.value.prompt_tokens > 700


async def test_a_bad_request_is_refused_and_is_not_logged(subject):
    subject.needs(Feature.TOOLS)
    function = {"name": "weather", "arguments": "{ Rumpelstiltskin"}
    call = {
        "role": "assistant",
        "tool_calls": [{"id": "c", "type": "function", "function": function}],
    }
    odd = {"role": "user", "content": [{"type": "Rumpelstiltskin", "text": "Rumpelstiltskin"}]}
    with pytest.raises(Refused):
        await ask(subject.instance, chat([USER, call, odd], tools=TOOLS, tool_choice="auto"))
    assert (await ask(subject.instance, chat(QUESTION, max_tokens=1))).text
    if subject.launch.log_file.exists():
        log = subject.launch.log_file.read_text()
        assert "Rumpelstiltskin" not in log and "capital of France" not in log


async def test_serves_more_requests_at_once_than_it_has_slots(subject):
    requests = [chat(QUESTION, max_tokens=count) for count in (1, 2, 3, 4)]
    replies = await asyncio.gather(*(ask(subject.instance, request) for request in requests))
    assert [reply.usage.completion_tokens for reply in replies] == [1, 2, 3, 4]


async def test_closing_a_stream_cancels_the_work(subject):
    subject.needs("metrics", "logit_bias")
    instance, tokens_seen = subject.instance, 0

    async def running(count):
        metrics = await instance.metrics()
        return metrics is not None and (metrics.running, metrics.waiting) == (count, 0)

    endless = chat(STORY, max_tokens=CONTEXT, logit_bias={str(EXCLAMATION_MARK): 100})
    loop = asyncio.get_running_loop()
    await until(lambda: running(0))
    async with aclosing(instance.generate(endless)) as events:
        await anext(events)
        began = loop.time()
        while tokens_seen < 10:
            tokens_seen += len((await anext(events)).text)
        whole_seconds = (loop.time() - began) / tokens_seen * (CONTEXT - 100)
        await until(lambda: running(1))
    await until(lambda: running(0))
    assert loop.time() - began < max(whole_seconds, 10)


async def test_death_in_mid_answer_is_a_fault_and_leaves_no_process(subject):
    """Last, because it ends the engine."""
    instance = subject.instance
    if instance.pid is None or instance.pid == psutil.Process().pid:
        pytest.skip("it has no process of its own")
    engine = psutil.Process(instance.pid)
    family = [engine, *engine.children(recursive=True)]
    events = instance.generate(chat(STORY, max_tokens=400, logit_bias={str(EXCLAMATION_MARK): 100}))
    await anext(events)
    engine.kill()
    with pytest.raises(Fault):
        async for _ in events:
            pass
    assert "signal 9" in await instance.wait()
    await instance.stop()
    assert not [process for process in family if process.is_running()]
    with pytest.raises(Fault):
        await ask(instance, chat(QUESTION))
    assert await instance.metrics() is None
