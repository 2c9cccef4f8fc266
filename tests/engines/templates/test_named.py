import pytest

from engines.templates.analysis import markup_of
from engines.templates.jinja import compile_template
from engines.templates.named import by_tools
from tests.support.published import QUESTION, TOOLS, source_of


@pytest.mark.parametrize("tools", [None, TOOLS])
def test_tool_use_is_rendered_only_with_tools_and_each_as_it_would_be_alone(tools):
    default = "\n {% for m in messages %}<|im_start|>{{ m.content }}\n{% endfor %}\n  \n"
    tool_use = source_of("NousResearch-Hermes-3-Llama-3.1-8B-tool_use")
    joined, alone = (
        compile_template(source).render(messages=[QUESTION], tools=tools)
        for source in (by_tools(default, tool_use), tool_use if tools else default)
    )
    assert joined == alone


def test_calls_are_learnt_from_tool_use():
    default = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    tool_use = source_of("NousResearch-Hermes-3-Llama-3.1-8B-tool_use")
    assert markup_of(by_tools(default, tool_use)).calls.openers[0].startswith("<tool_call>")


def test_one_template_is_left_as_it_is():
    assert [by_tools("a", ""), by_tools("", "b"), by_tools("", "")] == ["a", "b", None]
