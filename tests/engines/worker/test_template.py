import json

import pytest

from engines.errors import BadWeights, Refused
from engines.worker.request import RequestFields
from engines.worker.template import Template
from tests.support.published import source_of

TOOL = {"type": "function", "function": {"name": "f", "description": "<é>", "parameters": {}}}
CALL = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
USER = {"role": "user", "content": "Hi"}
HISTORY = [
    USER,
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": "42"},
]


def render(source, messages=(USER,), **fields):
    return Template(source).render(
        RequestFields(messages=list(messages), **fields), bos="<s>", eos="</s>"
    )


def test_tools_are_printed_in_their_own_order_and_unescaped():
    assert render("{{ tools[0] | tojson }}", tools=[TOOL]) == json.dumps(TOOL, ensure_ascii=False)


def test_past_calls_reach_the_template_as_objects():
    source = "{{ messages[1].content }}|{{ messages[1].tool_calls[0].function.arguments.a }}"
    assert render(source, HISTORY) == "|1"
    assert CALL["function"]["arguments"] == '{"a": 1}'


def test_a_message_is_text_and_not_more_template():
    message = {"role": "user", "content": "{{ 1 + 1 }}"}
    assert render("{{ messages[0].content }}", [message]) == "{{ 1 + 1 }}"


def test_text_parts_are_joined_and_images_refused():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert render("{{ messages[0].content }}", [{"role": "user", "content": parts}]) == "a\nb"
    with pytest.raises(Refused, match="text only"):
        render("", [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}])


def test_variables_reach_the_template_but_cannot_replace_the_messages():
    variables = {"enable_thinking": False, "messages": []}
    source = "{{ enable_thinking }} {{ messages | length }}"
    assert render(source, chat_template_kwargs=variables) == "False 1"


def test_the_extensions_of_hugging_face_work():
    source = (
        "{% for n in [1, 2] %}{%- generation %}{{ n }}{% endgeneration -%}{% break %}{% endfor %}"
        "{{ strftime_now('%%') }}{{ bos_token }}"
    )
    assert render(source) == "1%<s>"


@pytest.mark.parametrize(
    "source", ["{{ ''.__class__.mro() }}", "{{ cycler.__init__.__globals__.items() }}"]
)
def test_a_template_cannot_leave_the_sandbox(source):
    with pytest.raises(Refused, match="unsafe"):
        render(source)


def test_a_templates_own_objection_reaches_the_client():
    with pytest.raises(Refused, match="Roles must alternate"):
        render("{{ raise_exception('Roles must alternate') }}")


def test_a_broken_template_names_the_setting_that_replaces_it():
    with pytest.raises(BadWeights, match=r"line 2.*`chat_template`"):
        Template("\n{% if %}")


def test_a_template_that_is_only_for_tools_renders_a_chat_without_any():
    assert "Hi<|im_end|>" in render(source_of("NousResearch-Hermes-3-Llama-3.1-8B-tool_use"))


def test_either_name_for_thinking_reaches_the_template():
    assert render("{{ enable_thinking }} {{ thinking }}", reasoning_effort="none") == "False False"


def test_a_template_that_prints_arguments_as_they_come_is_given_json():
    prompt = render(source_of("meetkai-functionary-medium-v3.2"), HISTORY, tools=[TOOL])
    assert '>>>f\n{"a": 1}' in prompt


def test_a_template_that_prints_only_ids_is_given_ids_that_name_the_tool():
    source = (
        "{{ tools }}{% for m in messages %}{{ m.tool_call_id }}{{ m.content }}"
        "{% for call in m.tool_calls %}<|call|>{{ call.id }}<|arguments|>"
        "{{ call.function.arguments | tojson }}{% endfor %}<|end|>{% endfor %}"
    )
    assert render(source, HISTORY).endswith(
        '<|call|>functions.f:0<|arguments|>{"a": 1}<|end|>functions.f:042<|end|>'
    )


def test_a_template_that_reads_only_parts_still_gets_the_text():
    source = (
        "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}<end>{% endfor %}"
    )
    assert render(source) == "Hi<end>"
    assert Template(source).markup.endings == ("<end>",)
