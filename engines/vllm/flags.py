"""vLLM's command line, from a `Fit`, with the parsers for a model's tool calls and reasoning.

The parsers follow the chat template, not the architecture, because a fine-tune keeps its
architecture and changes its markup.
"""

import json
import re

from engines.base import Launch
from engines.command_line import CommandLine, shows_tools
from engines.spec import Task

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # All that --max-lora-rank takes.
_DRAFT_TOKENS = 4  # vLLM has no default; its examples use 3 to 5.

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


def fill(line: CommandLine, launch: Launch) -> None:
    line.require("--served-model-name", launch.spec.model)
    _memory(line, launch)
    _task(line, launch)
    _companions(line, launch)
    if launch.spec.trust_remote_code:
        line.require("--trust-remote-code")
    line.prefer("--generation-config", "vllm")  # The gateway applies the model's defaults.
    line.prefer("--enable-prompt-tokens-details")
    line.prefer("--disable-uvicorn-access-log")
    if not line.offers("--enable-log-requests"):  # Until 0.10, it logged prompts by default.
        line.prefer("--disable-log-requests")


def spans_nodes(launch: Launch) -> bool:
    return len({device.node for device in launch.fit.devices}) > 1


def _memory(line: CommandLine, launch: Launch) -> None:
    fit, options = launch.fit, launch.fit.options
    line.require("--max-model-len", fit.context)
    line.require("--max-num-seqs", fit.slots)
    # The fraction is checked against free memory even when the cache's size is given.
    line.require("--gpu-memory-utilization", options["memory_fraction"])
    if "kv_cache_bytes" in options and not line.is_given("--gpu-memory-utilization"):
        line.prefer("--kv-cache-memory-bytes", options["kv_cache_bytes"])
    if "kv_cache" in options:
        line.require("--kv-cache-dtype", options["kv_cache"])
    if "dtype" in options:
        line.require("--dtype", options["dtype"])
    if options.get("enforce_eager"):
        line.require("--enforce-eager")
    if len(fit.devices) > 1:
        line.require("--tensor-parallel-size", options["tensor_parallel"])
        line.require("--pipeline-parallel-size", options["pipeline_parallel"])
    if spans_nodes(launch):
        line.require("--distributed-executor-backend", "ray")


def _task(line: CommandLine, launch: Launch) -> None:
    spec, info = launch.spec, launch.info
    assert info is not None
    if info.task is not Task.CHAT:
        if not line.prefer("--runner", "pooling"):
            line.require("--task", "embed" if info.task is Task.EMBEDDING else "score")
        return
    if spec.chat_template:
        line.require("--chat-template", spec.chat_template)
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


def _companions(line: CommandLine, launch: Launch) -> None:
    files, info = launch.files, launch.info
    assert info is not None
    # `speculation: auto` adds nothing here. With any kind of speculation on, vLLM refuses every
    # request that has a `min_p` or a `logit_bias`, whatever the batch's size.
    if files.draft:  # vLLM tells a draft model from an EAGLE or Medusa head by itself.
        draft = {"model": str(files.draft), "num_speculative_tokens": _DRAFT_TOKENS}
        line.require("--speculative-config", json.dumps(draft))
    if files.lora:
        line.require("--enable-lora")
        modules = ({"name": name, "path": str(path)} for name, path in files.lora.items())
        line.require("--lora-modules", *map(json.dumps, modules))
        line.require("--max-loras", min(len(files.lora), launch.fit.slots))
        if info.lora_rank:
            rank = next((rank for rank in _LORA_RANKS if rank >= info.lora_rank), info.lora_rank)
            line.require("--max-lora-rank", rank)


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
