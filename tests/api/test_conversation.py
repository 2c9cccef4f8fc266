"""Deferred tools, and the searches that load them, in both dialects."""

import asyncio
import json
import threading

import pytest

from engines.messages import Delta, Finish, ToolCallDelta, Usage
from engines.offload import LARGE_BYTES
from gateway.api.conversation import MAX_SEARCH_ROUNDS
from gateway.api.toolbox import Toolbox
from tests.support.scripted_app import HELLO, ROUTE, STOP

SCHEMA = {"type": "object", "properties": {"query": {"type": "string"}}}
DEFERRED = [{"name": name, "defer_loading": True} for name in ("mail", "tide")]
FUNCTIONS = [{"type": "function", **tool} for tool in DEFERRED]
ANTHROPIC_SEARCH = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
MESSAGE = {"model": "m", "messages": HELLO, "max_tokens": 50}


def shown(api):
    return [tool["function"]["name"] for tool in api.runtime.body.get("tools", [])]


def calling(*names):
    arguments = json.dumps({"query": "tide"})
    calls = (ToolCallDelta(at, f"id_{name}", name, arguments) for at, name in enumerate(names))
    return [ROUTE, Delta(tool_calls=tuple(calls)), Finish("tool_calls", Usage(10, 5))]


def play(api, *rounds):
    scripts = iter(rounds)
    api.runtime.script = lambda job: next(scripts, [ROUTE, Delta("Low."), STOP])


async def message(api, stream, **fields):
    if not stream:
        return await api.anthropic.messages.create(**MESSAGE | fields)
    async with api.anthropic.messages.stream(**MESSAGE | fields) as events:
        return await events.get_final_message()


async def response(api, stream, **fields):
    if not stream:
        return await api.openai.responses.create(model="m", **fields)
    *_, last = [
        e async for e in await api.openai.responses.create(model="m", stream=True, **fields)
    ]
    return last.response


async def test_claude_code_loads_a_tool_by_a_reference_in_a_result(api):
    tools = [*DEFERRED, {"name": "ToolSearch"}]
    await message(api, False, tools=tools)
    assert shown(api) == ["ToolSearch"]

    use = {"type": "tool_use", "id": "a", "name": "ToolSearch", "input": {}}
    reference = {"type": "tool_reference", "tool_name": "tide"}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [reference]}
    turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    await message(api, False, tools=tools, messages=[*HELLO, *turns])
    assert shown(api) == ["ToolSearch", "tide"]
    assert "tide" in api.runtime.body["messages"][-1]["content"]


async def test_a_past_call_a_choice_or_an_addition_loads_a_tool_too(api):
    use = {"type": "tool_use", "id": "a", "name": "mail", "input": {}}
    await message(api, False, tools=DEFERRED, messages=[{"role": "assistant", "content": [use]}])
    assert shown(api) == ["mail"]
    await message(api, False, tools=DEFERRED, tool_choice={"type": "tool", "name": "tide"})
    assert shown(api) == ["tide"]

    changes = [
        {"type": kind, "tool": {"type": "tool_reference", "name": name}}
        for kind, name in [("tool_addition", "tide"), ("tool_removal", "read")]
    ]
    turns = [*HELLO, {"role": "system", "content": changes}]
    await message(api, False, tools=[{"name": "read"}, *DEFERRED], messages=turns)
    assert shown(api) == ["tide"]


@pytest.mark.parametrize("stream", [False, True])
async def test_codex_runs_its_own_search_and_sends_the_tools_that_it_found(api, stream):
    tools = [{"type": "tool_search", "execution": "client", "parameters": SCHEMA}]
    play(api, calling("tool_search"), calling("sea__tide"))
    first = await response(api, stream, input=HELLO, tools=tools)
    [call] = first.output
    assert (call.type, call.execution) == ("tool_search_call", "client")
    assert call.arguments == {"query": "tide"}

    sea = {"type": "namespace", "name": "sea", "description": "", "tools": FUNCTIONS[1:]}
    found = {"type": "tool_search_output", "call_id": call.call_id, "tools": [sea]}
    second = await response(api, stream, input=[*HELLO, call, found], tools=tools)
    assert shown(api) == ["tool_search", "sea__tide"]
    assert api.runtime.body["messages"][-1]["tool_call_id"] == call.call_id
    assert (second.output[0].namespace, second.output[0].name) == ("sea", "tide")


async def test_deferred_tools_that_nothing_can_load_are_named_in_the_header(api):
    reply = await api.post("responses", input="Hi", tools=FUNCTIONS)
    assert (shown(api), reply.headers["x-gearshift-tools-dropped"]) == ([], "deferred")


@pytest.mark.parametrize("stream", [False, True])
async def test_anthropics_hosted_search_runs_within_one_message(api, stream):
    tools, search = [ANTHROPIC_SEARCH, *DEFERRED], ANTHROPIC_SEARCH["name"]
    play(api, calling(search), calling("tide"))
    first = await message(api, stream, tools=tools)
    use, found, call = first.content
    assert (use.type, use.input, found.tool_use_id) == (
        "server_tool_use",
        {"query": "tide"},
        use.id,
    )
    assert [each.tool_name for each in found.content.tool_references] == ["tide"]
    assert (call.type, first.stop_reason, first.usage.output_tokens) == ("tool_use", "tool_use", 10)
    assert (shown(api), api.runtime.body["max_tokens"]) == ([search, "tide"], 45)

    searched = api.runtime.body["messages"]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Low"}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    await message(api, stream, tools=tools, messages=[*HELLO, *turns])
    assert [m["role"] for m in api.runtime.body["messages"][3:]] == ["assistant", "tool"]
    assert (shown(api), api.runtime.body["messages"][2]) == ([search, "tide"], searched[2])


@pytest.mark.parametrize("stream", [False, True])
async def test_openais_hosted_search_runs_within_one_response(api, stream):
    tools = [{"type": "tool_search"}, *FUNCTIONS]
    play(api, calling("tool_search"))
    first = await response(api, stream, input=HELLO, tools=tools)
    call, found, _ = first.output
    assert (call.execution, found.tools[0].name, first.output_text) == ("server", "tide", "Low.")

    searched = api.runtime.body["messages"]
    await response(api, stream, input="More", tools=tools, previous_response_id=first.id)
    assert shown(api) == ["tool_search", "tide"]
    assert [m["content"] for m in api.runtime.body["messages"][:3]] == [
        m["content"] for m in searched
    ]


async def test_a_search_that_was_demanded_is_demanded_once(api):
    play(api, calling(ANTHROPIC_SEARCH["name"]))
    choice = {"type": "tool", "name": ANTHROPIC_SEARCH["name"]}
    await message(api, False, tools=[ANTHROPIC_SEARCH, *DEFERRED], tool_choice=choice)
    assert (len(api.runtime.asked), api.runtime.body["tool_choice"]) == (2, "auto")


async def test_a_search_beside_a_clients_call_ends_the_answer(api):
    play(api, calling(ANTHROPIC_SEARCH["name"], "read"))
    reply = await message(api, False, tools=[ANTHROPIC_SEARCH, {"name": "read"}, *DEFERRED])
    assert (len(reply.content), reply.stop_reason, len(api.runtime.asked)) == (3, "tool_use", 1)


@pytest.mark.parametrize(
    ("max_tokens", "rounds", "reason"),
    [(99, MAX_SEARCH_ROUNDS + 1, "end_turn"), (10, 2, "max_tokens")],
)
async def test_a_model_that_only_searches_is_stopped(api, max_tokens, rounds, reason):
    api.runtime.script = calling(ANTHROPIC_SEARCH["name"])
    reply = await message(api, True, tools=[ANTHROPIC_SEARCH, *DEFERRED], max_tokens=max_tokens)
    assert (len(api.runtime.asked), reply.stop_reason) == (rounds, reason)


async def test_a_large_request_is_searched_off_the_loop_whatever_follows_the_call(api, monkeypatch):
    threads, search = [], Toolbox.search

    def noting(*args):
        threads.append(threading.current_thread())
        return search(*args)

    monkeypatch.setattr(Toolbox, "search", noting)
    *start, finish = calling("tool_search")
    play(api, [*start, Delta("Searching."), finish])
    tools = [{"type": "tool_search"}, *FUNCTIONS]
    reply = await asyncio.create_task(response(api, True, input="word " * LARGE_BYTES, tools=tools))
    assert (reply.output[1].tools[0].name, reply.output_text) == ("tide", "Searching.Low.")
    assert len(threads) == 1 and threading.main_thread() not in threads
