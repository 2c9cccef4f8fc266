"""llama-server's command line, from a `Fit`."""

import re

from engines.base import Launch
from engines.cgroups import core_limit
from engines.command_line import CommandLine
from engines.fit import DeviceKind
from engines.spec import Task

_DEFAULT_LOGICAL_BATCH = 2048
_SPARE_THREADS = 8
_FIT_MARGIN_MIB = 512  # what Gearshift leaves free on a GPU
# How many tokens must match earlier text before the rest is guessed. See docs/benchmarks.md.
_NGRAM_MATCH_TOKENS = 4
# A wrong guess costs a mixture of experts more weights to read, and a recurrent model a replay.
_CAUTIOUS_MATCH_TOKENS = 12


def fill(line: CommandLine, launch: Launch, *, drafts_alone: bool = False) -> None:
    """`drafts_alone` is True if the build stops speculating while it has several requests."""
    line.require("--model", launch.files.weights)
    line.require("--alias", launch.spec.model.replace(",", " "))
    _memory(line, launch)
    _task(line, launch)
    _companions(line, launch)
    _speculation(line, launch, drafts_alone)

    # llama.cpp counts the machine's cores, and threads that wait for a core hold up all the others.
    if cores := core_limit():
        line.require("--threads", cores)
    # A thread is tied up by each idle connection, and for a while by each cancelled request.
    line.prefer("--threads-http", 2 * launch.fit.slots + _SPARE_THREADS)
    line.prefer("--no-ui") or line.prefer("--no-webui")
    line.prefer("--no-slots")  # That page can show prompts.
    line.prefer("--offline")
    if not line.is_given("--sleep-idle-seconds"):  # A scrape wakes some builds.
        line.prefer("--metrics")
    # Buffer sizes moved to a new level, 4, in build 9150 or so. Before that, 4 printed prompts.
    # The help was corrected only later, but `--no-ui` dates from two days after the change.
    if "4: trace" in line.help or "--no-ui" in line.help:
        line.prefer("--verbosity", 4)


def _memory(line: CommandLine, launch: Launch) -> None:
    options = launch.fit.options
    line.require("--ctx-size", options["total_context"])
    shares = "shared_cache" not in options or line.prefer("--kv-unified")
    line.require("--parallel", launch.fit.slots if shares else 1)
    _offload(line, launch)
    older_batch = None if is_recent(line) else options.get("older_batch")
    line.require("--ubatch-size", older_batch or options["batch"])
    line.require("--batch-size", max(int(options["batch"]), _DEFAULT_LOGICAL_BATCH))
    line.require("--cache-type-k", options["kv_cache"])
    line.require("--cache-type-v", options["kv_cache"])
    if not line.help or re.search(r"--flash-attn \S*on\|off", line.help):
        line.require("--flash-attn", options["flash_attention"])
    elif options["flash_attention"] != "off":
        line.prefer("--flash-attn")
    if _on_cpu(launch):
        line.prefer("--device", "none")  # Metal and Vulkan have no variable that hides a GPU.
    # Some builds would restore a prompt from RAM that was cached under another adapter.
    line.prefer("--cache-ram", 0 if launch.files.lora else options["prompt_cache_mib"])
    if "checkpoints" in options:
        for flag in ("--ctx-checkpoints", "--swa-checkpoints"):  # The second is its older name.
            if line.prefer(flag, options["checkpoints"]):
                break


def _offload(line: CommandLine, launch: Launch) -> None:
    options, info = launch.fit.options, launch.info
    # Where the plan is only a bound, llama.cpp places the layers itself, by their true sizes.
    if info and info.unknown and not _on_cpu(launch) and line.prefer("--fit", "on"):
        line.prefer("--fit-target", _FIT_MARGIN_MIB)
        return
    line.prefer("--fit", "off")  # It would silently change the planned settings.
    line.require("--n-gpu-layers", options["gpu_layers"])
    if "cpu_moe_layers" in options and not line.is_given("--cpu-moe"):
        line.require("--n-cpu-moe", options["cpu_moe_layers"])
    if "tensor_split" in options:
        line.require("--tensor-split", options["tensor_split"])


def _task(line: CommandLine, launch: Launch) -> None:
    assert launch.info is not None
    if launch.info.task is Task.RERANK:
        line.require("--reranking")
    elif launch.info.task is Task.EMBEDDING:
        line.require("--embeddings")
        line.require("--pooling", launch.info.pooling or "mean")
    else:
        line.prefer("--jinja")
        line.prefer("--no-prefill-assistant")  # A trailing assistant message is a finished turn.
        line.prefer("--no-context-shift")  # It would drop the start of the prompt.
        if launch.spec.chat_template and not line.is_given("--chat-template"):
            line.require("--chat-template-file", launch.spec.chat_template)


def _companions(line: CommandLine, launch: Launch) -> None:
    files = launch.files
    if files.draft:
        line.require("--model-draft", files.draft)
        line.prefer("--gpu-layers-draft", 0 if _on_cpu(launch) else 999)
        if _on_cpu(launch):
            line.prefer("--device-draft", "none")
        if not line.help or "draft-simple" in line.help:
            line.require("--spec-type", "draft-simple")
    if files.mmproj:
        line.require("--mmproj", files.mmproj)
        if _on_cpu(launch):
            line.prefer("--no-mmproj-offload")
    for path in files.lora.values():
        line.repeat("--lora", path)


def is_recent(line: CommandLine) -> bool:
    """Whether it is from late 2026 or after. Builds do not report their version reliably.

    Before that, a token that had been guessed came back with a logprob of 0.
    """
    return line.offers("--spec-draft-sampling")


def _speculation(line: CommandLine, launch: Launch, drafts_alone: bool) -> None:
    options = launch.fit.options
    if "ngram_tokens" not in options or not is_recent(line):
        return
    # The other n-gram methods share what they have seen between requests, and so between users.
    methods = ["ngram-simple"]
    info = launch.info
    assert info is not None
    cautious = info.active_experts < 1 or any(cache.state_size for cache in info.caches)
    match_tokens = _CAUTIOUS_MATCH_TOKENS if cautious else _NGRAM_MATCH_TOKENS
    line.require("--spec-ngram-simple-size-n", match_tokens)
    line.require("--spec-ngram-simple-size-m", options["ngram_tokens"])
    # Published figures have an MTP head double one user's speed, and slow a batch by a quarter.
    if "mtp_tokens" in options and (drafts_alone or launch.fit.slots == 1):
        methods.append("draft-mtp")
        line.require("--spec-draft-n-max", options["mtp_tokens"])
    line.require("--spec-type", ",".join(methods))


def _on_cpu(launch: Launch) -> bool:
    return all(device.kind is DeviceKind.CPU for device in launch.fit.devices)
