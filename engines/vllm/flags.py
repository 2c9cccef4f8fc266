"""vLLM's command line, from a `Fit`."""

import json

from engines.base import Launch
from engines.command_line import CommandLine
from engines.errors import StartFailed
from engines.spec import Task
from engines.vllm import install
from engines.vllm.needs import DRAFT_TOKENS
from engines.vllm.parsers import add_parsers
from engines.vllm.sizing import cache_type

_ADA = (8, 9)
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # All that --max-lora-rank takes.


def fill(line: CommandLine, launch: Launch, *, parsers: bool = True) -> None:
    line.require("--served-model-name", launch.spec.model)
    _memory(line, launch)
    _attention(line, launch)
    _task(line, launch, parsers)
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
    # Where the plan is only a bound, vLLM takes the longest context that the cache truly holds.
    unsure = launch.info and launch.info.unknown and not launch.spec.context
    fits_itself = unsure and (not line.help or "-1 or 'auto'" in " ".join(line.help.split()))
    line.require("--max-model-len", -1 if fits_itself else fit.context)
    line.require("--max-num-seqs", fit.slots)
    sized = "kv_cache_bytes" in options and line.offers("--kv-cache-memory-bytes")
    line.require(
        "--gpu-memory-utilization", options["memory_fraction" if sized else "whole_fraction"]
    )
    if sized and not line.is_given("--gpu-memory-utilization"):
        line.require("--kv-cache-memory-bytes", options["kv_cache_bytes"])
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


def _attention(line: CommandLine, launch: Launch) -> None:
    """Except on Hopper, vLLM gives an FP8 cache to FlashInfer, even if that has no kernels."""
    spec, info = launch.spec, launch.info
    assert info is not None
    capability = min((d.capability for d in launch.fit.devices if d.capability), default=None)
    latent = any(cache.heads and not cache.value_size for cache in info.caches)
    if (
        not cache_type(spec, info).startswith("fp8")
        or not capability
        or capability[0] == 9
        or latent
    ):
        return
    program = install.find(spec.executable)
    chosen = line.is_given("--attention-backend") or "CUDA_HOME" in spec.env
    if chosen or not program or install.VllmInstall.at(program).can_use_flashinfer:
        return
    if capability < _ADA:
        raise StartFailed(
            "On this card, an FP8 cache needs FlashInfer's kernels or nvcc, and vLLM has neither. "
            f"Run `{program} download-kernels`, or install the CUDA toolkit."
        )
    line.prefer("--attention-backend", "TRITON_ATTN")


def _task(line: CommandLine, launch: Launch, parsers: bool) -> None:
    spec, info = launch.spec, launch.info
    assert info is not None
    if info.task is not Task.CHAT:
        if not line.prefer("--runner", "pooling"):
            line.require("--task", "embed" if info.task is Task.EMBEDDING else "score")
        if (launch.fit.context or 0) <= info.trained_context:
            # It would refuse a context above sentence-transformers' default for truncation.
            line.prefer("--hf-overrides", json.dumps({"model_max_length": launch.fit.context}))
        return
    if spec.chat_template:
        line.require("--chat-template", spec.chat_template)
    if parsers:
        add_parsers(line, spec, info)


def _companions(line: CommandLine, launch: Launch) -> None:
    files, info = launch.files, launch.info
    assert info is not None
    # `speculation: auto` adds nothing here. With any kind of speculation on, vLLM refuses every
    # request that has a `min_p` or a `logit_bias`, whatever the batch's size.
    if files.draft:  # vLLM tells a draft model from an EAGLE or Medusa head by itself.
        draft = {"model": str(files.draft), "num_speculative_tokens": DRAFT_TOKENS}
        line.require("--speculative-config", json.dumps(draft))
    if files.lora:
        line.require("--enable-lora")
        modules = ({"name": name, "path": str(path)} for name, path in files.lora.items())
        line.require("--lora-modules", *map(json.dumps, modules))
        line.require("--max-loras", min(len(files.lora), launch.fit.slots))
        if info.lora_rank:
            rank = next((rank for rank in _LORA_RANKS if rank >= info.lora_rank), info.lora_rank)
            line.require("--max-lora-rank", rank)
