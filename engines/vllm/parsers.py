"""Chooses vLLM's parsers for a model's tool calls and reasoning, by what its template renders.

A fine-tune keeps its architecture and changes its markup, so only the markup counts. vLLM cannot
be asked which parser reads it without importing torch, and perhaps is not installed yet. So this
lists what each parser reads, and a test holds the choice to the real ones.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from engines.command_line import CommandLine
from engines.errors import BadWeights
from engines.installs import packages
from engines.model_info import ModelInfo
from engines.spec import Spec
from engines.templates.markup import NAME, Markup
from engines.vllm import install

# How a call to `f` begins, without white space. Later names are for older releases.
_CALLS: Mapping[str, tuple[str, ...]] = {
    r'<tool_call>\{"name":"f","arguments":': ("hermes",),
    r"<tool_call><function=f><parameter=": ("qwen3_coder",),
    r"<tool_call>f<arg_key>": ("glm47", "glm45"),
    r"<seed:tool_call><function=f>": ("seed_oss",),
    r"<minimax:tool_call>": ("minimax_m2",),
    r"\]<\]minimax\[>\[<tool_call>": ("minimax_m3",),
    r"<.DSML.function_calls>": ("deepseek_v32",),
    r"<.DSML.tool_calls>": ("deepseek_v4",),
    r"<.DSML.calls>": ("deepseek_v41",),
    r"<.tool▁calls▁begin.><.tool▁call▁begin.>function<": ("deepseek_v3",),
    r"<.tool▁calls▁begin.><.tool▁call▁begin.>f<": ("deepseek_v31",),
    r"<\|tool_calls_section_begin\|>": ("kimi_k2",),
    r".*<\|open\|>tools<\|sep\|>": ("kimi_k3",),
    r"to=f<\|message\|><atem:function_calls>": ("muse_glimmer",),
    r".*<\|content_invoke_tool_json\|>": ("inkling",),
    r"<\|tool_call>call:f\{": ("gemma4",),
    r"\[TOOL_CALLS\]": ("mistral",),
    r"<\|tool_call_start\|>\[f\(": ("lfm2",),
    r"(<\|python_start\|>)?\[f\(": ("llama4_pythonic", "pythonic"),
    r"<function_calls>f\(": ("olmo3",),
    r"<\|tools_prefix\|>": ("apertus",),
    r"<ifm\|tool_calls>": ("k2_horizon",),
    r'<functionname="f"><paramname=': ("minicpm5",),
    r"<tool_calls(:\w+)?><tool_call(:\w+)?>f<tool_sep": ("hy_v3",),
    r"<tool_calls(:\w+)?><tool_call(:\w+)?>f<arg_key": ("hy_v4",),
    r'(<tool_call>)?\[\{"name":"f","arguments":': ("xlam",),
}
# These parsers need more of a model than the form of its calls, or their models' templates print
# no past calls. The first whose marks are all in the template's source is taken.
_MARKS: Mapping[tuple[str, ...], tuple[str, ...]] = {
    ("<|start_header_id|>", "ipython", '"parameters": '): ("llama3_json",),
    ("<|header_start|>", '"parameters": '): ("llama4_json", "llama3_json"),
    ("<|header_start|>",): ("llama4_pythonic", "pythonic"),
    ("<|tool_call|>", "<|start_of_role|>"): ("granite",),
    ("<function_call>", "<|function_call_library|>"): ("granite-20b-fc",),
    ("List of tools: ", "<|im_start|>"): ("lfm2",),
    ("<|role_sep|>", "function"): ("gigachat3",),
    ("<|action_start|>", "<|plugin|>"): ("internlm",),
    ("<tool_calls>", "<|bom|>"): ("jamba",),
    ("<tool_calls>", "<|extra_0|>"): ("hunyuan_a13b",),
    ("<longcat_tool_call>",): ("longcat",),
    ("<dots_function_call>",): ("dots",),
    ("<start_function_call>",): ("functiongemma",),
    ("<|plamo:begin_tool_requests:plamo|>",): ("plamo3",),
    ("<\uff5ctool_calls_begin\uff5c>",): ("step3",),
    ("functools[",): ("phi4_mini_json",),
    ("<tool_call>", '"arguments'): ("hermes",),
}
# How reasoning begins, where that is not `<think>`.
_REASONING: Mapping[str, tuple[str, ...]] = {
    r"<\|channel>": ("gemma4",),
    r"<seed:think>": ("seed_oss",),
    r"<mm:think>": ("minimax_m3",),
    r"<ifm\|think>": ("k2_horizon",),
    r"<think:\w+>": ("hy_v3",),
    r"\[THINK\]": ("mistral",),
    r"<\|open\|>think": ("kimi_k3",),
    r"to=self<\|message\|>": ("muse_glimmer",),
    r".*<\|content_thinking\|>": ("inkling",),
    r"<\|plamo:begin_think:plamo\|>": ("plamo3",),
}
# These parsers of calls have their own for `<think>`, which knows how the model goes on to a call.
_THINK_BESIDE = {
    "qwen3_coder": "qwen3",
    "glm47": "glm45",
    "kimi_k2": "kimi_k2",
    "minimax_m2": "minimax_m2",
    "deepseek_v4": "deepseek_v4",
    "deepseek_v41": "deepseek_v41",
    "hunyuan_a13b": "hunyuan_a13b",
}


@dataclass(frozen=True)
class Parsers:
    """Each kind's best comes first."""

    tools: tuple[str, ...] = ()
    reasoning: tuple[str, ...] = ()
    thinking: bool | None = None
    """What `enable_thinking` must default to, for the parser to assume what the template does."""
    unparsed: Markup | None = None
    """The markup of reasoning that vLLM may leave in the content."""


# vLLM writes these architectures' prompts by its own code, so their weights may have no template.
_OWN_PROMPTS = {
    "gpt_oss": Parsers(("openai",), ("openai_gptoss",)),
    "deepseek_v32": Parsers(("deepseek_v32",), ("deepseek_v3",)),
    "deepseek_v4": Parsers(("deepseek_v4",), ("deepseek_v4",)),
    "deepseek_v41": Parsers(("deepseek_v41",), ("deepseek_v41",)),
    "kimi_k3": Parsers(("kimi_k3",), ("kimi_k3",)),
    "inkling_model": Parsers(("inkling",), ("inkling",)),
    "inkling_mm_model": Parsers(("inkling",), ("inkling",)),
}


def add_parsers(line: CommandLine, spec: Spec, info: ModelInfo) -> None:
    parsers = parsers_for(spec, info)
    tools = _known(line, "--tool-call-parser", parsers.tools)
    if line.is_given("--tool-call-parser") or tools:
        line.require("--enable-auto-tool-choice")
        line.require("--tool-call-parser", tools)
    if reasoning := _known(line, "--reasoning-parser", _installed(spec, parsers.reasoning)):
        line.require("--reasoning-parser", reasoning)
        if parsers.thinking is not None:
            default = json.dumps({"enable_thinking": parsers.thinking})
            line.prefer("--default-chat-template-kwargs", default)
        if line.help:
            line.prefer("--enable-reasoning")  # Before 0.9.


def _known(line: CommandLine, flag: str, names: tuple[str, ...]) -> str | None:
    """The first of the parsers that this release has, if its help lists them."""
    listed = re.search(rf"{flag} \{{(.*?)\}}", line.help)
    return next((name for name in names if not listed or name in listed[1].split(",")), None)


def _installed(spec: Spec, names: tuple[str, ...]) -> tuple[str, ...]:
    """Newer releases' help lists no reasoning parsers, but their source does."""
    prefix = _prefix(spec)
    files = prefix.glob("lib/python*/site-packages/vllm/reasoning/*.py") if prefix else ()
    source = b"".join(file.read_bytes() for file in files)
    return tuple(name for name in names if not source or f'"{name}"'.encode() in source)


def _prefix(spec: Spec) -> Path | None:
    program = install.find(spec.executable)
    return install.VllmInstall.at(program).prefix if program else None


def parsers_for(spec: Spec, info: ModelInfo) -> Parsers:
    if own := _OWN_PROMPTS.get(info.architecture):
        return own
    if not info.chat_template:  # Mistral's own tokenizer needs none.
        return Parsers(("mistral",), ("mistral",)) if info.architecture == "mistral3" else Parsers()
    parsers = parsers_of(info.chat_template)
    if "cohere" in "".join(parsers.reasoning):  # These need a package that vLLM leaves out.
        prefix = _prefix(spec)
        return parsers if prefix and packages.version_in(prefix, "cohere_melody") else Parsers()
    return parsers


def parsers_of(template: str) -> Parsers:
    from engines.templates.analysis import markup_of  # Jinja is slow to import.

    try:
        markup = markup_of(template)
    except BadWeights:  # vLLM will say what is wrong with it.
        return Parsers()
    if markup.reasoning.opener == "<|START_THINKING|>":
        both = ("cohere_command4" if "TEXT" in markup.content.opener else "cohere_command3",)
        return Parsers(both if markup.calls else (), both)
    tools = _tool_parsers(markup, template) if markup.shows_tools else ()
    reasoning = _reasoning_parsers(markup, tools) if markup.reasons else ()
    # M3's parser gives up on a prompt that holds a closer, and M3's own instructions do.
    is_left = reasoning in ((), ("minimax_m3",)) and markup.reasons and not markup.opens_reasoning
    unparsed = Markup(reasoning=markup.reasoning) if is_left and not markup.content.opener else None
    return Parsers(tools, reasoning, markup.thinks_unasked if reasoning else None, unparsed)


def _tool_parsers(markup: Markup, template: str) -> tuple[str, ...]:
    marked = next(
        (names for marks, names in _MARKS.items() if all(m in template for m in marks)), ()
    )
    # A call that is printed, and is not Hermes's, outweighs a mention of its tag.
    is_other = marked == ("hermes",) and NAME in markup.sample_call
    return _matching(_CALLS, markup.sample_call) or (() if is_other else marked)


def _reasoning_parsers(markup: Markup, tools: tuple[str, ...]) -> tuple[str, ...]:
    """Every parser of `<think>` takes text for reasoning until `</think>`, unless switched off."""
    if markup.reasoning.opener.strip() != "<think>":
        return _matching(_REASONING, markup.reasoning.opener)
    own = _THINK_BESIDE.get(tools[0]) if tools else None
    if markup.thinks_unasked is not None:
        return (
            own or ("qwen3" if markup.thinks_unasked else "deepseek_v3"),
            "qwen3",
            "deepseek_r1",
        )
    # Kimi's template prints reasoning only if the model always writes some. Its own parser takes a
    # `</think>` in an earlier turn for the end of this one's, and Step's needs no special tokens.
    return ("step3p5", "deepseek_r1") if markup.opens_reasoning or own == "kimi_k2" else ()


def _matching(table: Mapping[str, tuple[str, ...]], markup: str) -> tuple[str, ...]:
    text = "".join(markup.split()).replace(NAME, "f")
    return next((names for start, names in table.items() if re.match(start, text)), ())
