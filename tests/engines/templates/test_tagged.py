import json
import random

import pytest

from engines.templates.calls import Tools
from engines.templates.parser import Parser
from tests.support import published
from tests.support.published import template_of
from tests.support.scripted import gathered

CODER, GLM, GEMMA = "Qwen3-Coder", "GLM-4.7-Flash", "google-gemma-4-31B-it"
LFM, M3, DEEPSEEK = "LFM2.5-8B-A1B", "MiniMax-M3", "deepseek-ai-DeepSeek-V4"
PARAMETERS = {
    "properties": {
        "s": {"type": "string"},
        "n": {"type": "integer"},
        "rows": {"type": "array", "items": {"$ref": "#/$defs/row"}},
    },
    "$defs": {"row": {"type": "object", "properties": {"id": {"type": "string"}}}},
}
END = "\n</function>\n</tool_call>"


def parser_of(name):
    return Parser(template_of(name).markup, tools=Tools({"f": PARAMETERS}))


def parse(name, pieces):
    parser = parser_of(name)
    whole = gathered([*map(parser.feed, pieces), parser.feed("", last=True)])
    return whole.text, whole.calls


def coder(body, end=END):
    return f"<tool_call>\n<function=f>\n{body}{end}"


def m3(body):
    tags = f'<tool_call>\n<invoke name="f">{body}</invoke>\n</tool_call>'
    return tags.replace("<", "]<]minimax[>[<")


@pytest.mark.parametrize(
    ("name", "written", "arguments"),
    [
        (CODER, coder("<parameter=s>\n\n  a\n\n</parameter>"), {"s": "\n  a\n"}),
        (CODER, coder("<parameter=s>\n</parameter>"), {"s": ""}),
        (CODER, coder("<parameter=s>1</parameter><parameter=n>1</parameter>"), {"s": "1", "n": 1}),
        (
            CODER,
            coder("<parameter=s>\nA </parameter> tag\n</parameter>"),
            {"s": "A </parameter> tag"},
        ),
        (CODER, coder("<parameter=s>\na\n<parameter=n>\n2"), {"s": "a", "n": 2}),
        (CODER, coder("<parameter=n>\nmany\n</parameter>"), {"n": "many"}),
        (CODER, coder("<parameter=rows>\n[{'id': None}]\n</parameter>"), {"rows": [{"id": None}]}),
        (CODER, coder("<parameter=new key>\n[1]\n</parameter>"), {"new key": [1]}),
        (CODER, coder("<parameter=s>\na\n</parameter>", end=""), {"s": "a"}),
        (CODER, f"<function=f>\n<parameter=n>\n1\n</parameter>{END}", {"n": 1}),
        (
            GLM,
            "<tool_call>f\n<arg_key>s</arg_key>\n<arg_value> a </arg_value>\n</tool_call>",
            {"s": " a "},
        ),
        (
            GEMMA,
            '<|tool_call>call:f{"s":<|"|>a,b}<|"|>, rows:[{id:<|"|>]<|"|>}],n:-1}<tool_call|>',
            {"s": "a,b}", "rows": [{"id": "]"}], "n": -1},
        ),
        (
            LFM,
            r"""<|tool_call_start|>[f(s="a\n\", n=1\d", t='it\'s', v=True)]<|tool_call_end|>""",
            {"s": 'a\n", n=1\\d', "t": "it's", "v": True},
        ),
        (LFM, "<|tool_call_start|>[f(s='print('hi')')]<|tool_call_end|>", {"s": "print('hi')"}),
        (GEMMA, "<|tool_call>:f{s:Oslo}<tool_call|>", {"s": "Oslo"}),
        (M3, m3("<rows><item><id>1</id></item></rows>"), {"rows": [{"id": "1"}]}),
        (M3, m3("<rows></rows><o><o>1</o></o>"), {"rows": [], "o": {"o": 1}}),
        (
            DEEPSEEK,
            '<|tool_calls><|invoke name="f"><|parameter name="x" string="true">1</|parameter>'
            "</|invoke></|tool_calls>".replace("|", "\uff5cDSML\uff5c"),
            {"x": "1"},
        ),
    ],
)
def test_arguments_are_read_as_models_write_them(name, written, arguments):
    text, [(called, read)] = parse(name, [written])
    assert (text, called, json.loads(read)) == ("", "f", arguments)
    assert parse(name, written) == (text, [[called, read]])


def test_a_string_streams_before_it_is_whole():
    parser = parser_of(CODER)
    (first,) = parser.feed(coder('<parameter=s>\nsay "a', end="")).tool_calls
    (second,) = parser.feed("b\n</param").tool_calls
    assert (first.name, first.arguments, second.arguments) == ("f", '{"s": "say \\"a', "b")


@pytest.mark.parametrize("name", [CODER, GLM, GEMMA, LFM, M3, DEEPSEEK, "Kimi-K3"])
def test_damaged_calls_are_still_json_however_they_are_split(name):
    chance = random.Random(3)
    turn = published.turn_of(name, published.calls_message(("f", published.ARGUMENTS), ("f", {})))
    for _ in range(40):
        written = turn
        for _ in range(chance.randint(1, 3)):
            at, other = (chance.randrange(len(written)) for _ in "12")
            written = (
                written[:at] + written[other : other + 20] + written[at + chance.randint(0, 9) :]
            )
        whole = _, calls = parse(name, [written])
        assert parse(name, written) == whole, written
        assert all(isinstance(json.loads(arguments), dict) for _, arguments in calls), written
