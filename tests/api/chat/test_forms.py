import base64

import pytest

from tests.support.scripted_app import HELLO, refused_field


def call(id, name="find", arguments='{"word":"cat"}'):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls, content=""):
    return {"role": "assistant", "content": content, "tool_calls": list(calls)}


def result(id, content="1", **fields):
    return {"role": "tool", "content": content, "tool_call_id": id, **fields}


async def as_read(api, *messages):
    response = await api.chat(messages=[*HELLO, *messages, *HELLO])
    assert response.status_code == 200, response.text
    return api.runtime.body["messages"][1:-1]


SAID = {"type": "text", "text": "So."}
USE = {"type": "tool_use", "id": "a", "name": "find", "input": {"word": "cat"}}


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking": "Hm."},
        {"reasoning_text": "Hm."},
        {"reasoning": {"text": "Hm."}},
        {"reasoning": "Hm.", "thinking": "Hm."},
        {"reasoning_details": [{"type": "reasoning.text", "text": "Hm."}, {"data": "sealed"}]},
        {"reasoning_details": [{"type": "reasoning.summary", "summary": "Hm."}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": "Hm.", "signature": "s"}]},
        {"content": [{"type": "thinking", "thinking": "Hm.", "signature": "s"}, SAID]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, SAID]},
        {"content": [{"type": "redacted_thinking"}, {"type": "reasoning", "text": "Hm."}, "So."]},
    ],
)
async def test_past_reasoning_is_read_in_any_clients_form(api, fields):
    [message] = await as_read(api, {"role": "assistant", "content": "So.", **fields})
    signed = {
        name: fields[name] for name in fields.keys() & {"reasoning_details", "thinking_blocks"}
    }
    reasoning = {"reasoning": "Hm.", "reasoning_content": "Hm."}
    assert message == {"role": "assistant", "content": "So.", **reasoning, **signed}


@pytest.mark.parametrize(
    ("sent", "wanted"),
    [
        (
            [calling(call(7, arguments={"word": "cat"}) | {"type": None}), result(7, {"n": 1})],
            [calling(call("7")), result("7", '{"n":1}')],
        ),
        (
            [calling(call(None), call("", "read")), result(None, name="read"), result("", None)],
            [
                calling(call("call00001"), call("call00002", "read")),
                result("call00002", name="read"),
                result("call00001", ""),
            ],
        ),
        (
            [
                {"role": "assistant", "content": None, "function_call": call("")["function"]},
                {"role": "function", "name": "find", "content": "1"},
            ],
            [calling(call("call00001")), result("call00001", name="find")],
        ),
        (
            [calling({"id": "a", "type": "custom", "custom": {"name": "sh", "input": "ls"}})],
            [calling(call("a", "sh", '{"input":"ls"}'))],
        ),
        (
            [
                {"role": "assistant", "content": [SAID, USE]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}, SAID]},
            ],
            [
                calling(call("a"), content="So."),
                result("a", ""),
                {"role": "user", "content": "So."},
            ],
        ),
        ([calling(call("a"), content=[USE])], [calling(call("a"))]),
        ([{"role": "assistant", "refusal": "No."}], [{"role": "assistant", "content": "No."}]),
    ],
)
async def test_past_calls_and_results_are_read_in_any_clients_form(api, sent, wanted):
    assert await as_read(api, *sent) == wanted


@pytest.mark.parametrize(
    ("sent", "wanted", "replaced"),
    [
        ('{"word": "cat"} ', '{"word": "cat"} ', set()),
        *((empty, "{}", set()) for empty in ("", " ", "null", None)),
        ('"{\\"word\\": 1}"', '{"word": 1}', set()),
        ('{"word": "ca', '{"invalid_arguments":"{\\"word\\": \\"ca"}', {"arguments"}),
        ("[1]", '{"invalid_arguments":"[1]"}', {"arguments"}),
        ('{"a":"\\ud83e"}', '{"invalid_arguments":"{\\"a\\":\\"\\\\ud83e\\"}"}', {"arguments"}),
    ],
)
async def test_arguments_always_reach_an_engine_as_an_object(api, sent, wanted, replaced):
    assert await as_read(api, calling(call("a", arguments=sent))) == [
        calling(call("a", arguments=wanted))
    ]
    assert api.runtime.job.outline.replaced == replaced


async def test_arguments_too_deep_for_an_engines_stack_are_given_as_text(api):
    await as_read(api, calling(call("a", arguments='{"a":' * 500 + "1" + "}" * 500)))
    assert api.runtime.job.outline.replaced == {"arguments"}


def attached(content):
    data = f"data:application/octet-stream;base64,{base64.b64encode(content).decode()}"
    return {"type": "file", "file": {"filename": "a", "file_data": data}}


async def test_an_attached_text_is_read(api):
    [message] = await as_read(api, {"role": "user", "content": [SAID, attached("é,1".encode())]})
    assert message["content"] == "So.\né,1"


@pytest.mark.parametrize(
    ("part", "kind"),
    [
        (attached(b"%PDF-1.7"), "file"),
        ({"type": "file", "file": {"file_id": "file-1"}}, "file"),
        ({"type": "image_url", "image_url": {"url": "http://127.0.0.1/cat.png"}}, "image"),
        ({"type": "input_audio", "input_audio": {"data": "?", "format": "wav"}}, "audio"),
        ({"type": "hologram"}, "item"),
        ({"type": "text", "text": None}, "item"),
    ],
)
async def test_what_cannot_be_read_is_refused_only_while_it_is_the_newest(api, part, kind):
    message = {"role": "user", "content": [SAID, part]}
    assert refused_field(await api.chat(messages=[message])).startswith("messages[0].content[1]")

    noted = f"So.\n[{kind.capitalize()} left out: it cannot be read here.]"
    for history in (
        [message, *HELLO],
        [*HELLO, calling(call("a")), result("a", message["content"])],
        [*HELLO, calling(call("a")), result("a"), message],
    ):
        await api.chat(messages=history)
        assert noted in [each["content"] for each in api.runtime.body["messages"]]
        assert api.runtime.job.outline.replaced == {kind}


@pytest.mark.parametrize(
    "part", [{"type": "text", "text": 7}, {"type": "image_url", "image_url": {}}, {"a": 1}, None]
)
@pytest.mark.parametrize("path", ["chat/completions", "responses", "messages"])
async def test_a_malformed_part_does_not_end_a_conversation_in_any_dialect(api, path, part):
    field = "input" if path == "responses" else "messages"
    message, limit = {"role": "user", "content": [SAID, part]}, {"max_tokens": 9}
    refused = await api.post(path, **{field: [message]}, **limit)
    assert refused_field(refused).startswith(f"{field}[0].content[1]")

    history = [message, {"role": "assistant", "content": [part, SAID]}, *HELLO]
    assert (await api.post(path, **{field: history}, **limit)).status_code == 200
    note = "[Item left out: it cannot be read here.]"
    said = [each["content"].split("\n") for each in api.runtime.body["messages"]]
    assert [list(filter(None, lines)) for lines in said[:2]] == [["So.", note], [note, "So."]]
    assert api.runtime.job.outline.replaced == {"item"}


async def test_a_result_may_be_the_list_that_its_tool_returned(api):
    sent = [calling(call("a"), call("b")), result("a", [{"id": 1}, 2]), result("b", [SAID])]
    assert (await as_read(api, *sent))[1:] == [result("a", '[{"id":1},2]'), result("b", "So.")]
