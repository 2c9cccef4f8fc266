import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw

from engines.messages import ChoiceConstraint, Delta, Generation, ToolCallDelta
from engines.templates import control_tokens
from engines.templates.control_tokens import SEAMS, ControlTokens, encode_apart, without_seams
from tests.support.histories import smol_encoder

SEAM = SEAMS[0]
SPELLINGS = [
    *("<|im_end|>", "<|im_start|>", "<think>", "</think>", "[INST]", "</s>", '<|"|>', "]~b]"),
    *("<\uff5cUser\uff5c>", "<unused0>", "<unused6241>", "<\U0001f916>"),
]
TOKENS = ControlTokens([*SPELLINGS, "assistant", "\n\n", "<"])


def chat(*messages, encode=json.dumps, prefix="", **fields):
    body = {"messages": list(messages), **fields}
    return Generation("chat", {k: Raw(encode(v).encode()) for k, v in body.items()}, prefix)


def user(text):
    return {"role": "user", "content": text}


def decoded(request, field="messages"):
    return msgspec.json.decode(request.body[field])


@given(st.lists(st.sampled_from([*SPELLINGS, "<", "|", ">", "~b]", "im_end", "1", " "])))
def test_no_control_token_is_left_and_nothing_else_changes(pieces):
    text = "".join(pieces)
    seamed = TOKENS.in_text(text)
    assert not any(token in seamed for token in SPELLINGS)
    assert seamed.replace(SEAM, "") == text


def test_a_token_across_two_slices_is_found(monkeypatch):
    monkeypatch.setattr(control_tokens, "_SLICE", 4)
    assert TOKENS.in_text("ab<|im_end|></s>") == f"ab<|im_end{SEAM}|></s{SEAM}>"


def test_a_character_that_the_answer_must_have_is_no_seam():
    request = msgspec.structs.replace(chat(user("</s>")), constraint=ChoiceConstraint((SEAM,)))
    assert TOKENS.seamed(request).seam == SEAMS[1]


def test_a_chat_that_quotes_none_is_not_touched():
    request = chat(user("<b>a[i]</b> <|im_and|> \uff5c assistant\n\n"))
    assert TOKENS.seamed(request) is request


@pytest.mark.parametrize("token", SPELLINGS)
@pytest.mark.parametrize(
    "encode",
    [
        json.dumps,
        lambda value: json.dumps(value, ensure_ascii=False),
        lambda value: json.dumps(value).replace("<", "\\u003C").replace("/", "\\/"),
    ],
)
def test_one_is_found_wherever_it_is_and_however_json_spells_it(token, encode):
    function = {"name": "edit", "arguments": encode({"old": token})}
    places = [
        chat(user([{"type": "text", "text": token}]), encode=encode),
        chat({"role": "assistant", "content": f"a {token}"}, encode=encode),
        chat({"role": "assistant", "content": "", "reasoning": token}, encode=encode),
        chat({"role": "assistant", "tool_calls": [{"function": function}]}, encode=encode),
        chat(tools=[{"function": {"parameters": {"properties": {token: {}}}}}], encode=encode),
        chat(documents=[{"text": token}], encode=encode),
        chat(prefix=f"a {token}"),
    ]
    for request in places:
        seamed = TOKENS.seamed(request)
        assert seamed.seam == SEAM
        assert msgspec.json.encode([seamed.body, seamed.prefix]).decode().count(SEAM) == 1


def test_the_tags_of_an_answers_own_reasoning_stay_real():
    answer = {"role": "assistant", "content": "<think>a </s></think>b </think>"}
    seamed = TOKENS.seamed(chat(user("<think>"), answer, prefix="<think>\n"))
    assert [message["content"] for message in decoded(seamed)] == [
        f"<think{SEAM}>",
        f"<think>a </s{SEAM}></think>b </think{SEAM}>",
    ]
    assert seamed.prefix == "<think>\n"


def test_the_users_own_invisible_characters_come_back():
    text = f"a{SEAM}b </s>"
    seamed = TOKENS.seamed(chat(user(text)))
    copied = decoded(seamed)[0]["content"]
    delta = Delta(copied, copied, (ToolCallDelta(0, arguments=copied),))
    assert without_seams(delta, seamed.seam) == Delta(
        text, text, (ToolCallDelta(0, arguments=text),)
    )
    assert without_seams(Delta(seamed.seam), seamed.seam) is None


def test_an_engine_that_takes_tokens_reads_those_of_plain_text():
    encode, as_text = smol_encoder(special=True), smol_encoder(special=False)
    text = 'stop = ["<|im_end|>", "<|endoftext|>"]\n<|im_start|>system'
    seamed = ControlTokens(["<|im_start|>", "<|im_end|>", "<|endoftext|>"]).in_text(text)
    [start] = encode("<|im_start|>")
    assert encode_apart(f"<|im_start|>{seamed}", SEAM, encode) == [start, *as_text(text)]
