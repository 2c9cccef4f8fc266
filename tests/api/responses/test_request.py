import pytest

from tests.support.scripted_app import HELLO, refused_field


async def test_an_agents_items_become_a_chat(api):
    items = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "B"}]},
        *HELLO,
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "hm"}]},
        {"type": "web_search_call", "id": "w", "status": "completed"},
        {"role": "assistant", "content": [{"type": "output_text", "text": "On it."}]},
        {"type": "function_call", "call_id": "a", "namespace": "fs", "name": "ls", "arguments": ""},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "+x"},
        {"type": "function_call_output", "call_id": "a", "output": "none"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "done"},
        {"role": "developer", "content": "Hurry."},
    ]
    await api.post("responses", instructions="A", input=items, store=False, prompt_cache_key="k")
    calls = [("a", "fs__ls", "{}"), ("b", "patch", '{"input":"+x"}')]
    assert api.runtime.body["messages"] == [
        {"role": "system", "content": "A\nB"},
        *HELLO,
        {
            "role": "assistant",
            "content": "On it.",
            "reasoning": "hm",
            "reasoning_content": "hm",
            "tool_calls": [
                {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
                for id, name, arguments in calls
            ],
        },
        {"role": "tool", "content": "none", "tool_call_id": "a"},
        {"role": "tool", "content": "done", "tool_call_id": "b"},
        {"role": "user", "content": "Hurry."},
    ]


async def test_tools_that_are_not_functions_are_flattened_or_skipped_aloud(api):
    tools = [
        {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "a: b"}},
        {"type": "namespace", "name": "mcp__fs__", "tools": [{"type": "function", "name": "ls"}]},
        {"type": "web_search"},
        {"type": "local_shell"},
    ]
    choice = {"type": "custom", "name": "patch"}
    response = await api.post("responses", input="Hi", tools=tools, tool_choice=choice)
    patch, ls = (tool["function"] for tool in api.runtime.body["tools"])
    assert (patch["description"], patch["parameters"]["required"]) == ("a: b", ["input"])
    assert ls["name"] == "mcp__fs__ls"
    assert api.runtime.body["tool_choice"]["function"] == {"name": "patch"}
    assert response.headers["x-gearshift-tools-dropped"] == "local_shell, web_search"


async def test_settings_are_translated(api):
    schema = {"name": "n", "schema": {"type": "object"}, "strict": True}
    await api.post(
        "responses",
        input="Hi",
        max_output_tokens=9,
        temperature=0,
        text={"format": {"type": "json_schema", **schema}},
        reasoning={"effort": "none"},
        include=["message.output_text.logprobs"],
    )
    assert {
        "max_tokens": 9,
        "temperature": 0,
        "response_format": {"type": "json_schema", "json_schema": schema},
        "chat_template_kwargs": {"enable_thinking": False},
        "logprobs": True,
    }.items() <= api.runtime.body.items()


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"previous_response_id": "resp_1", "input": None}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]"),
        ({"input": [{"type": "compaction"}]}, "input[0].type"),
        ({"input": [{"role": "user"}]}, "input[0]"),
        ({"input": [{"type": "function_call_output"}]}, "input[0].call_id"),
        ({"tools": [{"type": "function"}]}, "tools[0].name"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
    ],
)
async def test_state_and_bad_values_are_refused_by_name(api, fields, field):
    assert refused_field(await api.post("responses", **{"input": "Hi", **fields})) == field
