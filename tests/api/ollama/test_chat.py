import pytest

from engines.spec import Feature
from tests.support.scripted_app import HELLO, ignored, ollama_refusal


def call(name, **arguments):
    return {"function": {"name": name, "arguments": arguments}}


async def test_results_find_their_calls_by_name_since_there_are_no_ids(api, chat):
    calls = [call("weather", city="Oslo"), call("time")]
    await chat(
        messages=[
            *HELLO,
            {"role": "assistant", "thinking": "Look it up.", "tool_calls": calls},
            {"role": "tool", "tool_name": "time", "content": "noon"},
            {"role": "tool", "content": "snow"},
        ]
    )

    _, asked, time, weather = api.runtime.body["messages"]
    first, second = asked["tool_calls"]
    assert first["function"] == {"name": "weather", "arguments": '{"city":"Oslo"}'}
    assert (time["tool_call_id"], weather["tool_call_id"]) == (second["id"], first["id"])
    assert asked["reasoning_content"] == "Look it up."


async def test_a_tool_needs_no_type_and_is_only_offered(api, chat):
    await chat(tools=[{"function": {"name": "time"}}])
    assert [tool["function"]["name"] for tool in api.runtime.body["tools"]] == ["time"]
    assert api.runtime.job.tools_optional


async def test_open_webuis_image_comes_with_no_content(api, chat):
    await chat(messages=[{"role": "User", "images": ["aGk="]}])
    [message] = api.runtime.body["messages"]
    assert message["content"][0]["image_url"] == {"url": "data:image/png;base64,aGk="}
    assert Feature.VISION in api.runtime.job.needs


async def test_an_image_is_never_a_file_or_an_address(api, chat, generate):
    for image in ("file:///a.png", "http://127.0.0.1:9/a.png"):
        response = await chat(messages=[{"role": "user", "images": [image]}])
        assert ollama_refusal(response).startswith("`messages[0].images[0]")
        assert ollama_refusal(await generate(images=[image])).startswith("`images[0]")


async def test_continues_thinking_message_is_the_next_answers_reasoning(api, chat):
    thought, answer = {"role": "thinking", "content": "Hm."}, {"role": "assistant", "content": "Hi"}
    await chat(messages=[*HELLO, thought, answer, *HELLO])
    messages = api.runtime.body["messages"]
    assert [each.get("reasoning") for each in messages] == [None, "Hm.", None]


async def test_a_last_assistant_message_is_continued(api, chat):
    await chat(messages=[*HELLO, {"role": "assistant", "content": "Good"}])
    assert (api.runtime.body["messages"], api.runtime.generation.prefix) == (HELLO, "Good")


async def test_a_system_field_stands_in_for_a_system_message(api, chat):
    own = {"role": "system", "content": "Be brief."}
    await chat(system="Be brief.")
    assert api.runtime.body["messages"] == [own, *HELLO]
    assert ignored(await chat(system="Be long.", messages=[own, *HELLO])) == ["system"]
    assert api.runtime.body["messages"] == [own, *HELLO]


@pytest.mark.parametrize("role", ["human", "thinking", ""])
async def test_an_unknown_role_is_refused(chat, role):
    response = await chat(messages=[*HELLO, {"role": role, "content": "Hi"}])
    assert ollama_refusal(response).startswith("`messages[1].role`")


@pytest.mark.parametrize(
    ("keep_alive", "options"),
    [("-1s", {"num_ctx": 8192}), (1800, {"num_ctx": 8192, "num_predict": 4096, "stop": []})],
    ids=["Home Assistant", "Continue"],
)
async def test_what_these_clients_add_to_every_request_is_served(api, chat, keep_alive, options):
    response = await chat(keep_alive=keep_alive, options=options, tools=[], stream=True)
    assert ignored(response) == ["num_ctx"]
    assert len(api.runtime.kept_alive) == 1
