import pytest

from engines.spec import Feature
from engines.templates.history import note_for
from tests.support.scripted_app import HELLO, refused_field

READ = {"name": "read", "description": "Reads.", "input_schema": {"type": "object"}}
PNG = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
OBJECT = {"type": "json_schema", "schema": {"type": "object"}}
PDF = {"type": "document", "source": {"type": "base64", "data": "JVBERg=="}}
MCP_IMAGE = {"type": "image", "data": "AA==", "mimeType": "image/png"}


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


async def send(api, **fields):
    return await api.post("messages", **{"messages": HELLO, "max_tokens": 9, **fields})


async def test_an_agents_history_becomes_a_chat(api):
    use = {"type": "tool_use", "id": "a", "name": "read", "input": {"path": "x"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text("ok"), PNG]}
    failure = {"type": "tool_result", "tool_use_id": "b", "content": "gone", "is_error": True}
    thought = {"type": "thinking", "thinking": "hm", "signature": "s"}
    messages = [
        *HELLO,
        {"role": "system", "content": "A reminder."},
        {"role": "assistant", "content": [thought, text("On it."), use, use | {"id": "b"}]},
        {"role": "user", "content": [result, failure, text("Go on.")]},
    ]
    await send(api, system=[text("One."), text("Two.")], messages=messages)
    function = {"name": "read", "arguments": '{"path":"x"}'}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    assert api.runtime.body["messages"] == [
        {"role": "system", "content": "One.\nTwo."},
        *HELLO,
        {"role": "system", "content": "A reminder."},
        {
            "role": "assistant",
            "content": "On it.",
            "reasoning": "hm",
            "reasoning_content": "hm",
            "tool_calls": [{"id": id, "type": "function", "function": function} for id in "ab"],
        },
        {"role": "tool", "content": [{"type": "text", "text": "ok"}, image], "tool_call_id": "a"},
        {"role": "tool", "content": "Error:\ngone", "tool_call_id": "b"},
        {"role": "user", "content": "Go on."},
    ]


@pytest.mark.parametrize(
    ("role", "block", "kind"),
    [
        ("user", PDF, "file"),
        ("user", {"type": "image", "source": {"type": "file", "file_id": "f"}}, "image"),
        ("user", {"type": "image", "source": {"type": "url", "url": "file:///a.png"}}, "image"),
        ("user", {"type": "tool_result", "tool_use_id": "a", "content": [PDF]}, "file"),
        ("user", {"type": "tool_result", "tool_use_id": "a", "content": [MCP_IMAGE]}, "item"),
        ("user", {"type": "from_next_year", "text": [], "source": 7}, "item"),
        ("assistant", {"type": "server_tool_use", "id": "s", "name": "web_search"}, "item"),
        ("assistant", {"type": "web_search_tool_result", "tool_use_id": "s"}, "item"),
    ],
)
async def test_a_block_that_cannot_be_read_does_not_end_the_conversation(api, role, block, kind):
    response = await send(api, messages=[*HELLO, {"role": role, "content": [block]}, *HELLO])
    assert response.status_code == 200
    assert api.runtime.body["messages"][1]["content"] == note_for(kind)
    assert api.runtime.job.outline.replaced == {kind}


async def test_documents_search_results_and_summaries_keep_their_text(api):
    blocks = [
        {"type": "compaction", "content": "So far"},
        {"type": "redacted_thinking", "data": "EqQB"},
        {"type": "document", "title": "A", "source": {"type": "text", "data": "one"}},
        {"type": "document", "source": {"type": "content", "content": [text("two")]}},
        {"type": "search_result", "title": "B", "source": "wiki", "content": [text("three")]},
    ]
    await send(api, messages=[{"role": "user", "content": blocks}])
    [message] = api.runtime.body["messages"]
    assert message["content"].split("\n") == ["So far", "A", "one", "two", "B", "wiki", "three"]


async def test_claude_codes_changing_first_line_does_not_change_the_prompt(api):
    for checksum in ("1a", "2b"):
        billing = f"x-anthropic-billing-header: cc_version=2; cch={checksum};"
        await send(api, system=[text(billing), text("Be brief.")], metadata={"user_id": checksum})
    first, second = api.runtime.asked
    assert first[1] == second[1]
    assert first[0].conversation == second[0].conversation
    assert api.runtime.body["messages"][0] == {"role": "system", "content": "Be brief."}


async def test_a_last_assistant_message_is_the_start_of_the_answer(api):
    await send(api, messages=[*HELLO, {"role": "assistant", "content": "{"}])
    assert (api.runtime.body["messages"], api.runtime.generation.prefix) == (HELLO, "{")


async def test_an_empty_last_user_message_does_not_reopen_the_answer_before_it(api):
    history = [*HELLO, {"role": "assistant", "content": "Hi."}]
    await send(api, messages=[*history, {"role": "user", "content": ""}])
    assert (api.runtime.body["messages"], api.runtime.generation.prefix) == (history, "")


async def test_settings_are_translated(api):
    response = await send(
        api,
        top_k=5,
        stop_sequences=["END"],
        tools=[READ, {"type": "web_search_20250305", "name": "web_search"}],
        tool_choice={"type": "tool", "name": "read", "disable_parallel_tool_use": True},
        thinking={"type": "adaptive"},
        output_config={"format": OBJECT},
    )
    function = {"name": "read", "description": "Reads.", "parameters": {"type": "object"}}
    assert {
        "max_tokens": 9,
        "top_k": 5,
        "stop": ["END"],
        "tools": [{"type": "function", "function": function}],
        "tool_choice": {"type": "function", "function": {"name": "read"}},
        "parallel_tool_calls": False,
        "chat_template_kwargs": {"enable_thinking": True},
    }.items() <= api.runtime.body.items()
    assert api.runtime.job.needs == {Feature.TOOLS, Feature.JSON_SCHEMA}
    assert response.headers["x-gearshift-tools-dropped"] == "web_search_20250305"


@pytest.mark.parametrize(
    "fields", [{"output_config": {"format": OBJECT}}, {"output_format": OBJECT}]
)
async def test_a_format_is_a_strict_schema_under_either_name(api, fields):
    await send(api, **fields)
    constraint = api.runtime.generation.constraint
    assert (constraint.schema, constraint.strict) == (OBJECT["schema"], True)


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": [{"role": "user", "content": ""}]}, "messages"),
        ({"tools": [{"input_schema": {}}]}, "tools[0].name"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        (
            {"messages": [{"role": "user", "content": [PDF]}]},
            "messages[0].content[0].source",
        ),
    ],
)
async def test_a_bad_request_is_refused_by_name(api, fields, field):
    assert refused_field(await send(api, **fields)) == field


async def test_a_count_is_the_engines_or_is_marked_as_an_estimate(api):
    counted = await api.post("messages/count_tokens", messages=HELLO, tools=[READ])
    assert counted.json() == {"input_tokens": 42}
    assert "x-gearshift-estimated" not in counted.headers
    assert "tools" in api.runtime.body

    api.runtime.token_count = None
    guessed = await api.post("messages/count_tokens", messages=HELLO)
    assert guessed.json() == {"input_tokens": api.runtime.job.prompt_tokens}
    assert guessed.headers["x-gearshift-estimated"] == "true"


async def test_a_schema_can_be_loosened_as_errors_advise(api):
    await send(api, output_config={"format": OBJECT | {"strict": False}})
    assert not api.runtime.generation.constraint.strict


async def test_a_malformed_block_in_the_newest_message_is_refused_by_its_field(api):
    response = await send(api, messages=[{"role": "user", "content": [MCP_IMAGE]}])
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith("`messages[0].content[0].source`: This")
