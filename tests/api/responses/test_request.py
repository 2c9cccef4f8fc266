import pytest

from engines.templates.history import note_for
from tests.support.scripted_app import HELLO, refused_field

PDF = {
    "type": "input_file",
    "filename": "a.pdf",
    "file_data": "data:application/pdf;base64,JVBERg==",
}


async def test_an_agents_items_become_a_chat(api):
    items = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "B"}]},
        *HELLO,
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "hm"}]},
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
        {"role": "system", "content": "A"},
        {"role": "system", "content": "B"},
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
        {"role": "system", "content": "Hurry."},
    ]


@pytest.mark.parametrize(
    ("item", "kind"),
    [
        ({"type": "web_search_call", "id": "w", "action": {"query": "cats"}}, "item"),
        ({"type": "compaction", "encrypted_content": "gAAA"}, "item"),
        ({"type": "from_next_year", "role": 7, "content": {}, "output": [1]}, "item"),
        ({"role": "user", "content": [{"type": "input_smell", "text": []}]}, "item"),
        ({"role": "user", "content": [PDF]}, "file"),
        ({"role": "user", "content": [{"type": "input_image", "image_url": {"url": ""}}]}, "item"),
        ({"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]}, "audio"),
        ({"role": "user", "content": [{"type": "input_image", "file_id": "file-1"}]}, "image"),
        ({"type": "function_call_output", "call_id": "a", "output": [PDF]}, "file"),
    ],
)
async def test_an_item_that_cannot_be_read_does_not_end_the_conversation(api, item, kind):
    response = await api.post("responses", input=[*HELLO, item, *HELLO])
    assert response.status_code == 200
    assert api.runtime.body["messages"][1]["content"] == note_for(kind)
    assert api.runtime.job.outline.replaced == {kind}


async def test_items_from_another_provider_keep_their_text(api):
    notes = {"type": "input_file", "file_data": "data:text/plain;base64,bm90ZXM="}
    items = [
        {"role": "user", "content": [notes]},
        {"type": "reasoning", "summary": [], "encrypted_content": "gAAA"},
        {"type": "mcp_call", "id": "a", "name": "tide", "arguments": "{}", "output": "low"},
        {"type": "shell_call", "call_id": "b", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "call_id": "b", "output": [{"stdout": "x"}]},
        {"type": "agent_message", "content": [{"type": "input_text", "text": "Done."}]},
    ]
    await api.post("responses", input=items)
    messages = api.runtime.body["messages"]
    assert [m["content"] for m in messages] == ["notes", "", "low", "", '[{"stdout":"x"}]', "Done."]
    assert [messages[at]["tool_calls"][0]["function"] for at in (1, 3)] == [
        {"name": "tide", "arguments": "{}"},
        {"name": "shell", "arguments": '{"commands":["ls"]}'},
    ]


async def test_input_tokens_are_counted_by_the_engine(api):
    assert (await api.openai.responses.input_tokens.count(model="m", input="Hi")).input_tokens == 42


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
        "chat_template_kwargs": {"enable_thinking": False},
        "logprobs": True,
    }.items() <= api.runtime.body.items()
    assert api.runtime.generation.constraint.schema == schema["schema"]


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"previous_response_id": "resp_1", "input": None}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]"),
        ({"input": None}, "input"),
        ({"input": [{"type": "compaction"}]}, "input[0].type"),
        ({"input": [{"role": "user", "content": [PDF]}]}, "input[0].content[0].file_data"),
        ({"input": [{"role": "critic", "content": "No."}]}, "input[0].role"),
        ({"input": [{"role": "user"}]}, "input[0]"),
        ({"input": [{"type": "function_call_output"}]}, "input[0].call_id"),
        ({"tools": [{"type": "function"}]}, "tools[0].name"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
    ],
)
async def test_a_bad_request_is_refused_by_name(api, fields, field):
    assert refused_field(await api.post("responses", **{"input": "Hi", **fields})) == field
