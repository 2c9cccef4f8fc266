"""Chooses vLLM's parsers for a model's tool calls and reasoning."""

import re

from engines.command_line import CommandLine, shows_tools
from engines.model_info import ModelInfo
from engines.spec import Spec

# The first row whose marks are all in the template wins. Later names are for older releases.
_TOOLS = (
    (("<|channel|>", "<|call|>"), ("openai",)),
    (("<|tool_call>",), ("gemma4",)),
    (("<minimax:tool_call>",), ("minimax_m2",)),
    (("<seed:tool_call>",), ("seed_oss",)),
    (("<|tool_calls_section_begin|>",), ("kimi_k2",)),
    (("<|tool_call_start|>",), ("lfm2",)),
    (("DSML", "function_calls"), ("deepseek_v32",)),
    (("DSML",), ("deepseek_v4",)),
    (("tool▁calls▁begin", "```json"), ("deepseek_v3",)),
    (("tool▁calls▁begin",), ("deepseek_v31",)),
    (("{function-name}\n<arg_key>",), ("glm45",)),
    (("<tool_call>", "<arg_key>"), ("glm47", "glm45")),
    (("<tool_call>", "<function=", "<parameter="), ("qwen3_coder",)),
    (("[TOOL_CALLS]",), ("mistral",)),
    (("<|tool_call|>", "<|start_of_role|>"), ("granite",)),
    (("<tool_call>", '"arguments'), ("hermes",)),
    (("<|header_start|>",), ("llama4_pythonic", "pythonic")),
    (("<|start_header_id|>", "ipython"), ("llama3_json",)),
)
_REASONING = (
    (("<|channel|>", "<|call|>"), ("openai_gptoss",)),
    (("<|channel>",), ("gemma4",)),
    (("<seed:think>",), ("seed_oss",)),
    (("<think>", "<|im_middle|>"), ("kimi_k2",)),
    (("<minimax:tool_call>",), ("minimax_m2",)),
    (("<think>", "[gMASK]"), ("glm45",)),
    (("<think>", "thinking is defined", "Assistant\uff5c>"), ("deepseek_v3",)),
    (("<think>", "enable_thinking"), ("qwen3", "deepseek_r1")),
)


def add_parsers(line: CommandLine, spec: Spec, info: ModelInfo) -> None:
    template = info.chat_template or ""
    tools = _known(line, "--tool-call-parser", tool_parsers(template))
    if line.is_given("--tool-call-parser") or (tools and shows_tools(spec, info)):
        line.require("--enable-auto-tool-choice")
        line.require("--tool-call-parser", tools)
    if reasoning := _known(line, "--reasoning-parser", reasoning_parsers(template)):
        line.require("--reasoning-parser", reasoning)
        if line.help:
            line.prefer("--enable-reasoning")  # Before 0.9.


def _known(line: CommandLine, flag: str, names: tuple[str, ...]) -> str | None:
    """The first of the parsers that this release has, if its help lists them."""
    listed = re.search(rf"{flag} \{{(.*?)\}}", line.help)
    return next((name for name in names if not listed or name in listed[1].split(",")), None)


def tool_parsers(template: str) -> tuple[str, ...]:
    """The best first. Empty if the markup is unknown."""
    return _match(_TOOLS, template)


def reasoning_parsers(template: str) -> tuple[str, ...]:
    if known := _match(_REASONING, template):
        return known
    # This parser takes all text for reasoning until `</think>`. Models that never think mention
    # the tag too, to strip it from past turns; only those that do, open it for the answer.
    opening = template.rpartition("add_generation_prompt")[2]
    return ("deepseek_r1",) if "<think>" in opening and "</think>" not in opening else ()


def _match(
    rows: tuple[tuple[tuple[str, ...], tuple[str, ...]], ...], template: str
) -> tuple[str, ...]:
    return next((names for marks, names in rows if all(m in template for m in marks)), ())
