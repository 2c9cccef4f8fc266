import json
import re
import subprocess
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from engines.command_line import CommandLine
from engines.errors import Refused
from engines.spec import Spec
from engines.templates.markup import CALL_ID, INDEX, MARKER, NAME, ReasoningState
from engines.vllm.parsers import Parsers, add_parsers, parsers_for, parsers_of
from tests.support import published, real
from tests.support.published import calls_message, prompt_of, source_of, template_of, turn_of

THOUGHT, ANSWER = "Let me see.", "It is noon."
CALL = ["run_code", {"code": "print(1)", "days": 3}]
ALWAYS_THINK = ("ByteDance-Seed-OSS", "Kimi-K2-Thinking")
HISTORY = [calls_message(content="Earlier.", reasoning="Then."), published.QUESTION]
# Tokens that real vocabularies have, and that no rendered turn shows whole.
OTHER_TOKENS = ["<|python_tag|>", "<|tool_call_start|>", "<|tool_call_end|>", "<function", "<param"]


def chosen(name):
    parsers = parsers_of(source_of(name))
    return tuple(next(iter(names), None) for names in (parsers.tools, parsers.reasoning))


def written(name, state, *, thought, call):
    """What the model would write after a prompt that leaves it in this state."""
    markup = template_of(name).markup
    text = markup.content.opener + ANSWER + markup.content.closer
    if call:
        turn = turn_of(name, calls_message(CALL, reasoning="" if "Horizon" in name else None))
        start = re.split(f"[{NAME}{CALL_ID}{INDEX}]", markup.calls.openers[0])[0] or CALL[0]
        # Mistral's models write no id, though the template prints one.
        text = re.sub(r"\[CALL_ID\]\w+", "", turn[turn.index(start) :])
        for ending in markup.endings:
            text = text.partition(ending)[0]
    if thought:
        opener = "" if state is ReasoningState.BEGUN else markup.reasoning.opener
        text = opener + THOUGHT + markup.reasoning.closer + text
    return text


def trial_of(name):
    """Answers with and without reasoning and calls, however reasoning may be switched."""
    markup, parsers = template_of(name).markup, parsers_of(source_of(name))
    kinds = {"plain": [], "thoughts": [], "calls": []}
    for asked in (None,) if markup.thinks_unasked is None else (False, None, True):
        variables = {} if asked is None else {"enable_thinking": asked}
        prompt = prompt_of(name, *HISTORY, variables=variables)
        if name == "MiniMax-M3":  # Its parser takes any closer in the prompt for this turn's.
            prompt = markup.header
        if parsers.thinking is not None:
            variables = {"enable_thinking": parsers.thinking} | variables
        state, thinks = (
            markup.state_after(prompt),
            markup.thinks_unasked if asked is None else asked,
        )
        if state is not ReasoningState.POSSIBLE:
            thinks = state is ReasoningState.BEGUN
        elif thinks is None and name in ALWAYS_THINK:
            thinks = True
        for thought in (False, True) if thinks is None else (thinks,):
            for call in (False, True) if markup.calls else (False,):
                parts = [THOUGHT if thought else "", "" if call else ANSWER, [CALL] if call else []]
                text = written(name, state, thought=thought, call=call)
                kind = "calls" if call else "thoughts" if thought else "plain"
                kinds[kind].append(
                    {"variables": variables, "prompt": prompt, "text": text, "parts": parts}
                )
    return kinds | {
        "chosen": chosen(name),
        "markers": [*published.markers_of(markup), *MARKER.findall(prompt), *OTHER_TOKENS],
        "template": source_of(name),
        "tools": published.TOOLS,
    }


@pytest.mark.full
@pytest.mark.timeout(3600)  # The first run builds vLLM.
def test_real_parsers_read_back_each_template_that_gets_one_and_no_other(tmp_path):
    trials = {}
    for name in published.all_names():
        with suppress(Refused):  # Some are for speech or translation, and take no chat.
            trials[name] = trial_of(name)
    (tmp_path / "trials").write_text(json.dumps(trials))
    python, script = (
        real.vllm_executable().with_name("python"),
        Path(__file__).with_name("read_back.py"),
    )
    subprocess.run([python, script, tmp_path / "trials", tmp_path / "results"], check=True)
    results = json.loads((tmp_path / "results").read_text())
    # Cohere's parsers are chosen only where their package is installed.
    faults = {
        n: r["wrong"] for n, r in results.items() if "cohere_melody" not in (r["wrong"] or "")
    }
    assert {name: fault for name, fault in faults.items() if fault} == {}
    assert {name: r["missed"] for name, r in results.items() if r["missed"]} == {}
    with_tools, with_reasoning = (
        sum(bool(t["chosen"][n]) for t in trials.values()) for n in (0, 1)
    )
    assert with_tools >= 58 and with_reasoning >= 41


@pytest.mark.parametrize(
    ("name", "tools", "reasoning", "thinking"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", "hermes", None, None),
        ("Qwen-Qwen3-0.6B", "hermes", "qwen3", True),
        ("Bielik-11B-v3.0-Instruct", "hermes", "deepseek_v3", False),
        ("meta-llama-Llama-3.1-8B-Instruct", "llama3_json", None, None),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "mistral", "mistral", None),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", None, "step3p5", None),
        ("LFM2.5-Instruct", "lfm2", None, None),
        ("meetkai-functionary-medium-v3.1", None, None, None),
    ],
)
def test_a_template_picks_its_parsers(name, tools, reasoning, thinking):
    assert (*chosen(name), parsers_of(source_of(name)).thinking) == (tools, reasoning, thinking)


def test_reasoning_that_no_parser_gets_right_is_left_to_the_gateway():
    names = ("LFM2.5-8B-A1B", "MiniMax-M3", "Qwen-Qwen3-0.6B", "Qwen-Qwen2.5-7B-Instruct")
    left = [parsers_of(source_of(name)).unparsed for name in names]
    assert [m and m.reasoning.opener for m in left] == ["<think>", "<mm:think>", None, None]


def variant(architecture, template=None, executable=None):
    spec = Spec(model="m", variant="v", engine="vllm", executable=executable)
    return spec, SimpleNamespace(architecture=architecture, chat_template=template)


def parsers_with(*model):
    return parsers_for(*variant(*model))


def program_in(prefix):
    (prefix / "bin").mkdir()
    (prefix / "bin" / "vllm").touch(0o755)
    return str(prefix / "bin" / "vllm")


def test_where_vllm_writes_the_prompt_itself_the_architecture_decides():
    harmony = source_of("openai-gpt-oss-120b")
    assert parsers_with("gpt_oss", harmony) == Parsers(("openai",), ("openai_gptoss",))
    assert parsers_with("llama", harmony) == parsers_with("llama") == Parsers()
    assert parsers_with("deepseek_v32").tools == ("deepseek_v32",)


def test_a_release_that_lacks_the_best_parser_gets_the_next(tmp_path):
    registry = tmp_path / "lib/python3.11/site-packages/vllm/reasoning/__init__.py"
    registry.parent.mkdir(parents=True)
    registry.write_text('PARSERS = ["deepseek_r1"]')
    template = source_of("deepseek-ai-DeepSeek-R1-Distill-Llama-8B")
    line = CommandLine("", [])
    add_parsers(line, *variant("llama", template, program_in(tmp_path)))
    assert line.words() == ["--reasoning-parser", "deepseek_r1"]


def test_coheres_parsers_are_chosen_only_where_their_package_is_installed(tmp_path):
    model = ("cohere2_moe", source_of("Cohere2MoE"), program_in(tmp_path))
    assert parsers_with(*model) == Parsers()
    (tmp_path / "lib/python3.11/site-packages/cohere_melody-0.15.3.dist-info").mkdir(parents=True)
    assert parsers_with(*model).tools == ("cohere_command4",)
