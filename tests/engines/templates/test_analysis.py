import json
import random
from dataclasses import replace

import pytest
from jinja2 import TemplateError

from engines.templates.analysis import markup_of
from engines.templates.calls import Tools
from engines.templates.markup import Delimiters, ReasoningState
from engines.templates.parser import Parser
from tests.support import published
from tests.support.published import ARGUMENTS, calls_message, prompt_of, template_of, turn_of
from tests.support.scripted import gathered

THOUGHT, ANSWER = "First a < b.\n\nThen [1].", "Here: <b>x</b>\n\n- [y]"
CALLS = [("run_code", ARGUMENTS), ("get-time", {})]
CHAT = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}CALLS<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def parse(markup, pieces, state=ReasoningState.POSSIBLE, *, cut_off=False):
    control, endings = frozenset(published.markers_of(markup)), frozenset(markup.endings)
    tools = Tools(published.PARAMETERS)
    parser = Parser(markup, state, tools, control=control - endings, endings=endings)
    return gathered([*map(parser.feed, pieces), parser.feed("", last=True, cut_off=cut_off)])


def rendered(name, *messages):
    """The first of the messages that the template accepts."""
    for message in messages:
        try:
            return turn_of(name, message)
        except TemplateError:
            continue
    raise AssertionError(f"{name} refuses them all")


def check_calls(name, markup):
    calls = CALLS if markup.calls.separator else CALLS[:1]
    turn = rendered(name, calls_message(*calls), calls_message(*calls, reasoning=""))
    for pieces in ([turn], turn):
        whole = parse(markup, pieces)
        read = [(called, json.loads(arguments)) for called, arguments in whole.calls]
        assert (whole.reasoning, whole.text, read) == ("", "", calls)
    # Until it names a tool, a call that is bare JSON could be an answer.
    for end in range(40 if turn.startswith("{") else 1, len(turn), 7):
        cut = parse(markup, [turn[:end]], cut_off=True)
        assert cut.reasoning == "" and CALLS[0][0].startswith(cut.text.strip()), turn[:end]
        for (_, start), (_, arguments) in zip(cut.calls, whole.calls, strict=False):
            assert arguments.startswith(start), turn[:end]


def check_reasoning(name, markup):
    """Returns whether the template printed any."""
    messages = [calls_message(content=ANSWER, reasoning=THOUGHT)]
    if markup.calls:
        messages.append(calls_message(CALLS[1], reasoning=THOUGHT))
    turns = [rendered(name, message) for message in messages]
    for turn, message in zip(turns, messages, strict=True):
        if THOUGHT in turn:
            # Apriel's prompt opens the reasoning, and its past turns leave the opener out.
            opened = not turn.lstrip().startswith(markup.reasoning.opener.strip())
            state = markup.state_after(prompt_of(name)) if opened else ReasoningState.POSSIBLE
            whole = parse(markup, turn, state)
            assert (whole.reasoning, whole.text) == (THOUGHT, message["content"])
            assert len(whole.calls) == len(message["tool_calls"])
    return any(THOUGHT in turn for turn in turns)


def test_every_published_template_parses_back_exactly_what_it_claims(subtests):
    with_tools, with_reasoning = [], []
    for name in published.all_names():
        with subtests.test(name):
            markup = template_of(name).markup
            if markup.calls:
                check_calls(name, markup)
                with_tools.append(name)
            if markup.reasons and check_reasoning(name, markup):
                with_reasoning.append(name)
    assert len(with_tools) >= 63
    assert len(with_reasoning) >= 38
    families = ("Qwen3.5", "Qwen3-Coder", "GLM", "gemma-4-", "gpt-oss", "DeepSeek-V3.2")
    families += ("DeepSeek-V4", "Nemotron", "Kimi", "MiniMax-M1", "MiniMax-M2", "MiniMax-M3")
    wanted = {name for name in published.all_names() if any(f in name for f in families)}
    assert wanted <= set(with_tools)


@pytest.mark.parametrize(
    ("name", "endings"),
    [
        ("meta-llama-Llama-3.1-8B-Instruct", {"<|eot_id|>"}),
        ("meetkai-functionary-medium-v3.1", {"<|eot_id|>", "<|eom_id|>"}),
        ("microsoft-Phi-3.5-mini-instruct", {"<|end|>"}),
        ("openai-gpt-oss-120b", {"<|return|>", "<|call|>"}),
        ("upstage-Solar-Open-100B", {"<|calls|>"}),
        ("GLM-4.6", {"<|user|>", "<|observation|>"}),
        ("google-gemma-4-31B-it", {"<turn|>", "<|tool_response>"}),
        ("Cohere2MoE", {"<|END_OF_TURN_TOKEN|>"}),
        ("MiniMax-M2", {"[e~["}),
        ("mistralai-Mistral-Nemo-Instruct-2407", set()),
    ],
)
def test_a_turn_ends_at_what_closes_it_and_stands_nowhere_inside_it(name, endings):
    assert set(template_of(name).markup.endings) == endings


@pytest.mark.parametrize(
    ("name", "when_on", "when_off"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", "UNSUPPORTED", "UNSUPPORTED"),
        ("Qwen-Qwen3-0.6B", "POSSIBLE", "OVER"),
        ("Qwen3.5-4B", "BEGUN", "OVER"),
        ("Bielik-11B-v3.0-Instruct", "BEGUN", "POSSIBLE"),
        ("deepseek-ai-DeepSeek-V3.1", "BEGUN", "OVER"),
        ("google-gemma-4-31B-it", "POSSIBLE", "OVER"),
        ("openai-gpt-oss-120b", "POSSIBLE", "POSSIBLE"),
        ("Kimi-K3", "BEGUN", "OVER"),
    ],
)
def test_the_prompt_shows_whether_the_model_is_reasoning(name, when_on, when_off):
    prompts = (prompt_of(name, variables={"enable_thinking": on}) for on in (True, False))
    assert [template_of(name).markup.state_after(p).name for p in prompts] == [when_on, when_off]


def test_markers_that_no_family_has_are_learnt_like_any_other():
    calls = (
        "{% for call in m.tool_calls %}<<run {{ call.function.name }}>>"
        "{% for key, value in call.function.arguments.items() %}<set {{ key }}>"
        "{{ value if value is string else value | tojson }}<unset>{% endfor %}<ran>{% endfor %}"
    )
    thought = "{% if m.reasoning %}<hm>{{ m.reasoning }}<aha>{% endif %}{{ m.content }}"
    source = "{{ tools }}" + CHAT.replace("CALLS", calls).replace("{{ m.content }}", thought)
    whole = parse(markup_of(source), "<hm>So.<aha>Wait.<<run run_code>><set zip>1<unset><ran>")
    assert (whole.reasoning, whole.text) == ("So.", "Wait.")
    assert whole.calls == [["run_code", '{"zip": "1"}']]


def test_a_header_may_be_indented_only_in_past_turns():
    calls = "{% for c in m.tool_calls %}  <call>{{ c.function | tojson }}</call>{% endfor %}"
    source = "{{ tools }}" + CHAT.replace("CALLS", calls).replace("%}<|{{", "%}   <|{{")
    assert markup_of(source).calls.openers[0].startswith("<call>{")


def test_a_model_writes_python_although_its_template_quotes_every_value():
    calls = (
        "{% for c in m.tool_calls %}[{{ c.function.name }}("
        '{% for key, value in c.function.arguments.items() %}{{ key }}="{{ value }}"'
        "{{ '' if loop.last else ', ' }}{% endfor %})]{% endfor %}"
    )
    markup = markup_of("{{ tools }}" + CHAT.replace("CALLS", calls))
    whole = parse(markup, """[run_code(zip='1', days=2, ratio="3")]""")
    assert whole.calls == [["run_code", '{"zip": "1", "days": 2, "ratio": 3}']]
    assert parse(markup, "[note(1)] Hello").text == "[note(1)] Hello"


def test_reasoning_that_is_dropped_from_the_past_is_known_by_the_prompt():
    source = CHAT.replace("{{ m.content }}CALLS", "{{ m.content.split('</thought>')[-1] }}")
    markup = markup_of(source.replace("<|assistant|>", "<|assistant|><thought>\n"))
    assert replace(markup.reasoning, closer=markup.reasoning.closer.strip()) == Delimiters(
        "<thought>\n", "</thought>"
    )


@pytest.mark.parametrize(
    "source",
    [
        "{{ tools }}" + CHAT.replace("CALLS", ""),
        CHAT.replace("CALLS", "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"),
        "{{ tools }}"
        + CHAT.replace(
            "CALLS",
            "{% for c in m.tool_calls %}<call>{{ c.function.name }}"
            " {{ c.function.arguments.values() | join(' ') }}{% endfor %}",
        ),
        "{{ raise_exception('Only for speech') }}",
    ],
    ids=["prints no calls", "shows no tools", "loses the keys", "renders nothing"],
)
def test_a_template_whose_calls_cannot_be_read_back_claims_none(source):
    assert markup_of(source).calls is None


SKELETON = (
    "{{ tools }}{% for m in messages %}~{{ m.role }}~{% if m.reasoning %}~{{ m.reasoning }}~"
    "{% endif %}~{{ m.content }}{% for c in m.tool_calls %}~{{ c.function.name }}~ARGUMENTS~"
    "{% endfor %}~{% endfor %}{% if add_generation_prompt %}~assistant~{% endif %}"
)
ARGUMENT_FORMS = (
    "{{ c.function.arguments | tojson }}",
    "{% for k, v in c.function.arguments.items() %}~{{ k }}~{{ v }}~{% endfor %}",
)


@pytest.mark.parametrize("rounds", [60, pytest.param(1_500, marks=pytest.mark.full)])
def test_no_choice_of_markup_breaks_the_analysis_or_the_parser(rounds):
    chance, with_tools = random.Random(5), 0
    pieces = ["", "", "\n", " ", "<a>", "</a>", "<b>", "<|c|>", "[D]", *"\"'(),:=<>[]}\\", "e", "1"]
    for _ in range(rounds):
        parts = SKELETON.replace("ARGUMENTS", chance.choice(ARGUMENT_FORMS)).split("~")
        gaps = ["".join(chance.choices(pieces, k=chance.randint(0, 2))) for _ in parts]
        gaps[-3:-1] = gaps[:2]  # The prompt has the header of a past turn.
        source = "".join(part + gap for part, gap in zip(parts, [*gaps[:-1], ""], strict=True))
        markup = markup_of(source)
        parse(markup, "".join(chance.choices([*pieces, *gaps, "run_code"], k=30)))
        with_tools += markup.calls is not None
    assert with_tools > rounds / 10


@pytest.mark.parametrize(("empty", "label"), [("", ""), ("<|aside>plan <aside|>", "plan ")])
def test_reasoning_is_learnt_from_a_template_that_only_cuts_it_out(empty, label):
    markup = markup_of(
        "{% for m in messages %}<|{{ m.role }}|>{% for part in m.content.split('<aside|>') %}"
        "{{ part.split('<|aside>')[0] }}{% endfor %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% if not enable_thinking %}"
        + empty
        + "{% endif %}{% endif %}"
    )
    whole = parse(markup, f"<|aside>{label}{THOUGHT}<aside|>{ANSWER}")
    assert (markup.reasons, whole.reasoning, whole.text) == (True, THOUGHT, ANSWER)


def test_what_closes_an_earlier_turn_ends_one_that_the_template_closes_with_its_eos():
    closer = "{{ eos_token if loop.last and m.role == 'assistant' else '<|end|>' }}"
    assert markup_of(CHAT.replace("CALLS<|end|>", closer)).endings == ("<|end|>",)
