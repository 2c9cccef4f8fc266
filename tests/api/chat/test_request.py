import msgspec
import pytest

from engines.spec import Feature
from tests.support.scripted_app import HELLO, refused_field


def tool(name):
    return {"type": "function", "function": {"name": name}}


async def test_messages_in_form_go_on_as_the_bytes_that_came(api):
    messages = b'[ {"content": "caf\\u00e9", "role": "user", "mood": 1} ]'
    await api.http.post("/v1/chat/completions", content=b'{"model":"m","messages":%b}' % messages)
    assert api.runtime.generation.body["messages"] == msgspec.Raw(messages)


@pytest.mark.parametrize(
    ("sent", "wanted"),
    [
        ({"role": "developer", "content": "a"}, {"role": "system", "content": "a"}),
        (
            {"role": "user", "content": [{"type": "text", "text": t} for t in "ab"], "mood": 1},
            {"role": "user", "content": "a\nb", "mood": 1},
        ),
        (
            {"role": "assistant", "content": None, "tool_calls": None, "refusal": None},
            {"role": "assistant", "content": ""},
        ),
        ({"role": "user", "content": "a", "name": None}, {"role": "user", "content": "a"}),
        *(
            (
                {"role": "assistant", "content": "a", name: "hm"},
                {"role": "assistant", "content": "a", "reasoning": "hm", "reasoning_content": "hm"},
            )
            for name in ("reasoning", "reasoning_content")
        ),
    ],
)
async def test_other_messages_are_put_in_form(api, sent, wanted):
    await api.chat(messages=[*HELLO, sent, *HELLO])
    assert api.runtime.body["messages"] == [*HELLO, wanted, *HELLO]


@pytest.mark.parametrize(
    ("message", "field"),
    [
        ({"content": "a"}, "messages[1].role"),
        ({"role": "robot", "content": "a"}, "messages[1].role"),
        ({"role": "user"}, "messages[1].content"),
        ({"role": "user", "content": 5}, "messages[1].content"),
        ({"role": "user", "content": [{"type": "text"}]}, "messages[1].content[0].text"),
        ({"role": "assistant", "tool_calls": [{"id": "a"}]}, "messages[1].tool_calls[0].function"),
    ],
)
async def test_a_bad_message_is_refused_by_its_place(api, message, field):
    assert refused_field(await api.chat(messages=[*HELLO, message])) == field


async def test_a_last_assistant_message_is_continued_only_on_request(api):
    messages = [*HELLO, {"role": "assistant", "content": "Well, "}]
    await api.chat(messages=messages)
    assert (api.runtime.body["messages"], api.runtime.generation.prefix) == (messages, "")

    await api.chat(messages=messages, continue_final_message=True, add_generation_prompt=False)
    assert (api.runtime.body["messages"], api.runtime.generation.prefix) == (HELLO, "Well, ")
    assert api.runtime.job.needs == {Feature.CONTINUATION}
    assert refused_field(await api.chat(continue_final_message=True)) == "messages"


@pytest.mark.parametrize(
    ("fields", "needs", "optional"),
    [
        ({"response_format": {"type": "text"}, "logprobs": False}, set(), False),
        ({"tools": [], "tool_choice": "auto"}, set(), False),
        ({"tools": [tool("f")]}, {Feature.TOOLS}, True),
        ({"tools": [tool("f")], "tool_choice": "none"}, {Feature.TOOLS}, True),
        ({"tools": [tool("f")], "tool_choice": "required"}, {Feature.TOOLS}, False),
        ({"tools": [tool("f")], "tool_choice": tool("f")}, {Feature.TOOLS}, False),
        ({"response_format": {"type": "json_object"}}, {Feature.JSON_SCHEMA}, False),
        ({"logprobs": True}, {Feature.LOGPROBS}, False),
    ],
)
async def test_the_job_says_what_the_request_needs(api, fields, needs, optional):
    await api.chat(**fields)
    assert (api.runtime.job.needs, api.runtime.job.tools_optional) == (needs, optional)
    assert ("tools" in api.runtime.body) == ("tool_choice" in api.runtime.body)


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [tool("f")], "tool_choice": tool("g")}, "tool_choice"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    ],
)
async def test_settings_that_contradict_each_other_are_refused(api, fields, field):
    assert refused_field(await api.chat(**fields)) == field


async def test_only_allowed_functions_are_shown_and_each_is_complete(api):
    allowed = {"mode": "required", "tools": [tool("g")]}
    response = await api.chat(
        tools=[tool("f"), tool("g"), {"type": "web_search"}],
        tool_choice={"type": "allowed_tools", "allowed_tools": allowed},
    )
    empty = {"type": "object", "properties": {}}
    function = {"name": "g", "description": "", "parameters": empty}
    assert api.runtime.body["tools"] == [{"type": "function", "function": function}]
    assert api.runtime.body["tool_choice"] == "required"
    assert response.headers["x-gearshift-tools-dropped"] == "web_search"


async def test_the_estimate_counts_text_but_not_image_bytes_or_tools_that_will_be_dropped(api):
    image = {"type": "image_url", "image_url": {"url": "data:," + "A" * 100_000}}
    messages = [{"role": "user", "content": [{"type": "text", "text": "я" * 4000}, image]}]
    tools = [{"type": "function", "function": {"name": "f", "description": "x" * 8000}}]
    await api.chat(messages=messages, tools=tools)
    assert 3000 < api.runtime.job.prompt_tokens < 3500
    api.runtime.features -= {Feature.TOOLS}
    await api.chat(messages=messages, tools=tools)
    assert 1000 < api.runtime.job.prompt_tokens < 1500


async def test_no_generation_prompt_means_that_the_last_message_is_continued(api):
    begun = {"role": "assistant", "content": "1, 2,"}
    await api.chat(messages=[*HELLO, begun], add_generation_prompt=False)
    assert (api.runtime.body["messages"], api.runtime.generation.prefix) == (HELLO, "1, 2,")
    assert refused_field(await api.chat(add_generation_prompt=False)) == "messages"


async def test_functions_are_tools_of_which_one_is_called_at_most(api):
    await api.chat(tools=[tool("f")], tool_choice=tool("f"), parallel_tool_calls=False)
    wanted = api.runtime.body
    await api.chat(functions=[{"name": "f"}], function_call={"name": "f"})
    assert api.runtime.body == wanted
    unknown = await api.chat(functions=[{"name": "f"}], function_call={"name": "g"})
    assert refused_field(unknown) == "function_call"


async def test_strict_tools_are_named_with_their_schemas(api):
    strict = {"name": "g", "parameters": {"required": ["a"]}, "strict": True}
    await api.chat(tools=[tool("f"), {"type": "function", "function": strict}])
    assert api.runtime.generation.strict_tools == {"g": {"required": ["a"]}}
