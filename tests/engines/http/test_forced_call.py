import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines.errors import Refused
from engines.http.forced_call import forced_call
from engines.messages import Delta, Finish
from engines.templates.control_tokens import ControlTokens
from tests.support.asking import Reply, chat

TREE = {"properties": {"child": {"$ref": "#"}, "leaf": {"$ref": "#/$defs/x"}}, "$defs": {"x": {}}}
TOOLS = [{"function": {"name": "grow", "parameters": TREE}}, {"function": {"name": "rest"}}]


async def forced(pieces, choice="required", finish="stop", tools=TOOLS):
    async def generate(request):
        sent.append(request)
        yield Delta(reasoning="Hm")
        for piece in filter(None, pieces):
            yield Delta(piece)
        yield Finish(finish)

    sent, request = [], chat("Hi", tools=tools, tool_choice=choice)
    return Reply([event async for event in forced_call(generate, request)]), sent[0]


VALUES = st.recursive(st.text('}{" \\a', max_size=3), lambda v: st.dictionaries(st.just("k"), v))


@given(
    arguments=st.dictionaries(st.sampled_from("ab"), VALUES),
    indent=st.sampled_from([None, 2]),
    cuts=st.lists(st.integers(0, 80)),
)
async def test_a_wrapped_call_is_unwrapped_however_it_is_split(arguments, indent, cuts):
    text = json.dumps({"name": "grow", "arguments": arguments}, indent=indent) + "\n"
    reply, _ = await forced([text[a:b] for a, b in pairwise([0, *sorted(cuts), len(text)])])
    [call] = reply.calls
    assert (call["name"], json.loads(call["arguments"])) == ("grow", arguments)
    assert (reply.text, reply.reasoning, reply.finish.reason) == ("", "Hm", "tool_calls")


async def test_a_named_tool_is_asked_for_by_its_own_schema():
    reply, sent = await forced(["{", "}"], {"type": "function", "function": {"name": "grow"}})
    assert sent.constraint.schema == {"type": "object", **TREE}
    assert (sent.body["tools"], sent.body["tool_choice"]) == (TOOLS, "none")
    assert (reply.calls[0]["name"], reply.calls[0]["arguments"]) == ("grow", "{}")


async def test_references_follow_a_schema_that_is_moved():
    _, sent = await forced(["{"], finish="length")
    moved = sent.constraint.schema["$defs"]["tool0"]["properties"]
    assert moved == {"child": {"$ref": "#/$defs/tool0"}, "leaf": {"$ref": "#/$defs/tool0/$defs/x"}}


@pytest.mark.parametrize("tools", [[], [{"type": "web_search"}], "grow"])
async def test_a_call_to_nothing_is_refused(tools):
    with pytest.raises(Refused, match="tools"):
        await forced([], tools=tools)


async def test_a_call_is_held_to_its_schema_without_the_seams_that_the_model_reads():
    async def generate(request):
        sent.append(request.constraint.schema["properties"])
        yield Finish("length")

    properties = {"tag": {"pattern": "^<s>$"}}
    tools = [{"function": {"name": "<s>", "parameters": {"properties": properties}}}]
    choice = {"type": "function", "function": {"name": "<s>"}}
    sent, request = [], ControlTokens(["<s>"]).seamed(chat("Hi", tools=tools, tool_choice=choice))
    assert request.seam and [event async for event in forced_call(generate, request)]
    assert sent == [properties]
