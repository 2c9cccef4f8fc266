import asyncio
import json

import pytest
from msgspec.structs import replace

from engines.messages import Delta, Finish, Logprob, ToolCallDelta, Usage
from gateway.api import reply
from gateway.api.ollama import reply as ollama_reply
from gateway.errors import Code, GatewayError
from tests.support.scripted_app import ROUTE, STOP

FAULT = GatewayError(Code.ENGINE_UNAVAILABLE, "The engine died.")


def lines(response):
    assert response.headers["content-type"] == "application/x-ndjson"
    assert response.text.endswith("\n")
    return [json.loads(line) for line in response.text.split("\n")[:-1]]


def calling(*pieces):
    return [Delta(tool_calls=(ToolCallDelta(*piece),)) for piece in pieces]


async def test_a_reply_streams_unless_told_not_to(api, chat):
    api.runtime.script = [ROUTE, Delta(reasoning="Hm"), Delta("Hi"), ROUTE, Delta("\n!"), STOP]

    *pieces, last = lines(await chat(stream=None, model="m:latest"))
    whole = (await chat()).json()

    assert [piece["message"] for piece in pieces] == [
        {"role": "assistant", "content": "", "thinking": "Hm"},
        {"role": "assistant", "content": "Hi"},
        {"role": "assistant", "content": "\n!"},
    ]
    assert all(piece.keys() == {"model", "created_at", "message", "done"} for piece in pieces)
    assert (last["model"], last["done"], last["done_reason"]) == ("m:latest", True, "stop")
    assert (last["prompt_eval_count"], last["eval_count"]) == (10, 2)
    assert last.keys() == whole.keys()


@pytest.mark.parametrize("stream", [False, True])
async def test_durations_split_the_time_at_the_slot_and_the_first_token(
    api, chat, monkeypatch, stream
):
    clock = [100.0]
    monkeypatch.setattr(ollama_reply, "monotonic", lambda: clock[0])

    def script(job):
        yield replace(ROUTE, first_token_at=107.0, prompt_seconds=2.0)
        yield Delta("Hi")
        clock[0] = 110.0
        yield STOP

    api.runtime.script = script
    last = json.loads((await chat(stream=stream)).text.splitlines()[-1])

    seconds = [last[f"{name}_duration"] / 1e9 for name in ("load", "prompt_eval", "eval", "total")]
    assert seconds == [5, 2, 3, 10]


async def test_calls_come_whole_with_objects_for_arguments(api, chat):
    pieces = calling(
        (0, "a", "weather", '{"city":\n'), (1, "b", "time"), (0, None, None, '"Oslo"}')
    )
    api.runtime.script = [ROUTE, *pieces, Finish("tool_calls", Usage(1, 1))]

    calls, last = lines(await chat(stream=True))

    assert calls["message"]["tool_calls"] == [
        {"id": "a", "function": {"index": 0, "name": "weather", "arguments": {"city": "Oslo"}}},
        {"id": "b", "function": {"index": 1, "name": "time", "arguments": {}}},
    ]
    assert last["done_reason"] == "stop"
    assert (await chat()).json()["message"] == calls["message"]


async def test_a_call_that_is_cut_short_is_text_that_no_client_will_run(api, chat):
    api.runtime.script = [ROUTE, *calling((0, "a", "delete", '{"path": "/t')), Finish("length")]
    answer = (await chat()).json()
    assert answer["message"] == {"role": "assistant", "content": 'delete({"path": "/t)'}
    assert answer["done_reason"] == "length"


async def test_logprobs_have_alternatives_only_where_there_are_some(api, generate):
    tokens = (Logprob("a", -1.0, [97], [Logprob("b", -2.0)]), Logprob("c", 0.0))
    api.runtime.script = [ROUTE, Delta("ac", logprobs=tokens), STOP]
    assert (await generate(logprobs=True, top_logprobs=1)).json()["logprobs"] == [
        {
            "token": "a",
            "logprob": -1,
            "bytes": [97],
            "top_logprobs": [{"token": "b", "logprob": -2}],
        },
        {"token": "c", "logprob": 0},
    ]


async def test_a_failure_in_mid_stream_is_a_last_line(api, generate):
    api.runtime.script = [ROUTE, Delta("Hi"), FAULT]
    first, last = lines(await generate(stream=True))
    assert (first["response"], last) == ("Hi", {"error": "The engine died."})


@pytest.fixture
async def silence(monkeypatch):
    """A step of a script that lasts for several fillers."""
    monkeypatch.setattr(reply, "KEEP_ALIVE_SECONDS", 0.005)

    def silence():
        over = asyncio.Event()
        asyncio.get_running_loop().call_later(0.1, over.set)
        return over

    return silence


async def test_a_failure_after_a_long_wait_still_has_its_status(api, chat, silence):
    api.runtime.script = lambda job: [silence(), FAULT]
    response = await chat(stream=True)
    assert (response.status_code, response.json()) == (503, {"error": "The engine died."})


async def test_a_silence_after_the_first_token_is_filled_with_empty_pieces(api, generate, silence):
    api.runtime.script = lambda job: [ROUTE, Delta("Hi"), silence(), STOP]
    first, *fillers, last = lines(await generate(stream=True))
    assert (first["response"], last["done"]) == ("Hi", True)
    assert {(each["response"], each["done"]) for each in fillers} == {("", False)}


async def test_a_prompt_that_is_too_long_is_told_of_truncate(api, chat):
    api.runtime.script = [GatewayError(Code.CONTEXT_LENGTH_EXCEEDED, "Too long.")]
    assert "`truncate: true`" in (await chat()).json()["error"]
