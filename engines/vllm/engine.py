"""The adapter: from a variant's settings to a running vLLM."""

import asyncio
import json
import os
import platform
import secrets
import shutil
import sys
from dataclasses import replace

import psutil

from engines import cards, headers
from engines.base import Engine, Files, Instance, Launch, Traits
from engines.command_line import (
    CommandLine,
    Flags,
    read_help,
    refuse_listening_flags,
)
from engines.errors import BadWeights, StartFailed, Unavailable
from engines.fit import Budget, Device, DeviceKind, Fit, NoFit
from engines.http import launched, read_listing
from engines.installs import environment
from engines.installs.environment import start_or_roll_back
from engines.model_info import Format, ModelInfo
from engines.progress import Progress
from engines.sizing import require_cache_type
from engines.spec import Feature, Spec, Task
from engines.templates.markup import Markup
from engines.vllm import flags, install, sizing
from engines.vllm.install import VllmInstall
from engines.vllm.parsers import parsers_for
from engines.vllm.parsing import ParsingInstance, ResumingInstance
from engines.vllm.startup_log import read_startup_log
from engines.vllm.vocabulary import control_tokens_in
from engines.weights import fetch_files

_RAM_TO_SLEEP = 1.5  # A multiple of the weights, which move to pinned RAM, with a margin.
_ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"
_SAMPLER = "VLLM_USE_FLASHINFER_SAMPLER"
_PARSER_REFUSED = "cannot be used with the tokenizer"


class Vllm(Engine):
    name = "vllm"
    traits = Traits(
        formats=frozenset({Format.SAFETENSORS, Format.AWQ, Format.GPTQ, Format.FP8}),
        required=frozenset({"weights"}),
        optional=frozenset(
            {"kv_cache", "draft", "speculation", "lora", "chat_template", "trust_remote_code"}
            | {"executable", "args", "env"}
        ),
        # From a published comparison up to 8; see docs/engines.md. Beyond, each doubling adds
        # 1.34 times, as it did on average from 1 to 8.
        speed={1: 128.7, 8: 312.4, 16: 420.0, 32: 564.0, 64: 758.0},
        prompt_speed=2800.0,
        start_seconds=200.0,  # The first start compiles: published logs show 200 to 300 s.
        splits=True,
        spans_nodes=True,
    )

    def __init__(self) -> None:
        self._oldest_card: dict[str | None, cards.Capability] = {}
        """Found by `probe` for each `executable`, because `device_problem` may do no I/O."""

    def validate(self, spec: Spec) -> None:
        require_cache_type(spec, sizing.CACHE_TYPES)
        refuse_listening_flags(spec, "--host", "--port", "--uds", "--api-key")

    def inspect(self, spec: Spec) -> ModelInfo:
        info = headers.inspect(spec)
        for part in filter(None, (info, info.draft)):
            if part.format not in self.traits.formats:
                raise BadWeights(
                    f"vLLM does not read {part.format.upper()} weights. Give it safetensors "
                    "(16-bit, AWQ, GPTQ or FP8), or choose another engine."
                )
        return info

    def probe(self, spec: Spec) -> str:
        vllm = VllmInstall.find(spec.executable)
        self._oldest_card[spec.executable] = vllm.oldest_card
        official = install.is_official(vllm.program)
        if official and (problem := install.hardware_warning(vllm.prefix)):
            raise Unavailable(problem)
        return vllm.identity

    def device_problem(self, spec: Spec, device: Device) -> str | None:
        least = self._oldest_card.get(spec.executable, install.OLDEST_CARD)
        return cards.device_problem(device, "vLLM", least)

    def advice(self, spec: Spec) -> list[str]:
        official = install.is_official(VllmInstall.find(spec.executable).program)
        return [tip] if official and (tip := install.toolchain_warning()) else []

    def features(self, spec: Spec, info: ModelInfo | None) -> frozenset[Feature]:
        assert info is not None
        if info.task is not Task.CHAT:
            return frozenset()
        parsed = parsers_for(spec, info).tools
        conditional = {
            Feature.TOOLS: bool(parsed) or Flags(spec.args).has("--tool-call-parser"),
            Feature.VISION: info.vision,
            Feature.INFILL: info.infill,
        }
        return frozenset(feature for feature in Feature if conditional.get(feature, True))

    def fit(self, spec: Spec, info: ModelInfo | None, budget: Budget) -> Fit | NoFit:
        return sizing.fit(spec, info, budget)

    def prepare(self, spec: Spec, progress: Progress) -> Files:
        return fetch_files(spec, progress)

    async def start(self, launch: Launch) -> Instance:
        vllm = VllmInstall.find(launch.spec.executable)
        if launch.spec.executable or not install.is_official(vllm.program):
            return await self._start(vllm, launch)
        return await start_or_roll_back(
            environment.installs(install.NAME),
            lambda folder: self._start(VllmInstall.at(folder / "bin" / "vllm"), launch),
        )

    async def _start(self, vllm: VllmInstall, launch: Launch) -> Instance:
        """Many parsers need their markers to be tokens, which a borrowed template's may not be."""
        assert launch.info is not None
        try:
            return await self._launch(vllm, launch, None)
        except StartFailed as error:
            if _PARSER_REFUSED not in str(error) or not launch.info.chat_template:
                raise
        return await self._launch(vllm, launch, _markup_of(launch.info.chat_template))

    async def _launch(self, vllm: VllmInstall, launch: Launch, markup: Markup | None) -> Instance:
        """Given `markup`, the gateway parses it, and vLLM gets no parser."""
        spec = launch.spec
        on_cpu = launch.fit.devices[0].kind is DeviceKind.CPU
        if on_cpu and vllm.version and not vllm.is_cpu_build and sys.platform == "linux":
            raise StartFailed(
                f"vLLM {vllm.version} is built for GPUs, and this variant is to run on the "
                "CPU. Use `engine: llamacpp`, or name a CPU build of vLLM as its `executable`."
            )
        line = CommandLine(await _help(vllm, launch), spec.args)
        flags.fill(line, launch, parsers=markup is None)
        env, key, can_sleep = _environment(vllm, launch), None, False
        if line.prefer("--uds", "{socket}"):
            # The sleep routes come with others that run code, so only behind a private socket.
            if can_sleep := _sleep_frees_memory(vllm, launch, line):
                line.require("--enable-sleep-mode")
                env["VLLM_SERVER_DEV_MODE"] = "1"
        else:
            key = env["VLLM_API_KEY"] = secrets.token_urlsafe()
            line.require("--host", "127.0.0.1")
            line.require("--port", "{port}")

        assert launch.files.weights is not None and launch.info is not None
        unparsed = markup or parsers_for(spec, launch.info).unparsed
        argv = [str(vllm.program), "serve", str(launch.files.weights), *line.words()]
        async with launched(launch, argv, env=env, api_key=key, ready_path="/health") as server:
            listing = await read_listing(server.client, spec.model)
            loaded = read_startup_log(server.process.output.text(), launch)
            name = listing.names[0] if listing.names else spec.model
            loaded = replace(loaded, context=listing.context_within(launch.fit.context))
            instance = (
                ParsingInstance(server, name, loaded, unparsed)
                if unparsed
                else ResumingInstance(server, name, loaded)
            )
            instance.can_sleep = can_sleep
            instance.template = await asyncio.to_thread(_markup_of, launch.info.chat_template)
            instance.known_control_tokens = await asyncio.to_thread(
                control_tokens_in, launch.files.weights, launch.info.chat_template
            )
            return instance

    def install(self, progress: Progress, *, native: bool = False, upgrade: bool = False) -> str:
        if native:
            raise Unavailable("vLLM has no native build. Leave out --native.")
        return install.install(progress, upgrade=upgrade)


def _markup_of(template: str | None) -> Markup | None:
    from engines.templates.analysis import markup_of  # Jinja is slow to import.

    try:
        return markup_of(template) if template else None
    except BadWeights:  # vLLM has taken it all the same.
        return None


async def _help(vllm: VllmInstall, launch: Launch) -> str:
    # Newer releases list only groups of flags unless asked for all; older ones refuse to be.
    for flag in ("--help=all", "--help"):
        text = await read_help([str(vllm.program), "serve", flag], vllm.identity, launch)
        if "--max-model-len" in text:
            return text
    return ""


def _environment(vllm: VllmInstall, launch: Launch) -> dict[str, str]:
    # Its environment is not activated, and it runs tools from there to compile kernels.
    env = {"PATH": os.pathsep.join([str(vllm.program.resolve().parent), *os.get_exec_path()])}
    # FlashInfer's sampler is compiled on first use, which fails where there is only a driver.
    if not shutil.which("nvcc") and _SAMPLER not in os.environ:
        env[_SAMPLER] = "0"
    # It takes sentence-transformers' `max_seq_length`, which is only where that library truncates,
    # for the most positions that the model has.
    info, context = launch.info, launch.fit.context or 0
    if info and info.task is not Task.CHAT and context <= info.trained_context:
        env["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"
    if not launch.spec.trust_remote_code:
        env["HF_HUB_OFFLINE"] = "1"
    if not flags.spans_nodes(launch):  # Its workers would otherwise listen on the network.
        env["VLLM_HOST_IP"] = "127.0.0.1"
        env["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    elif vllm.version:  # Ray would start them with its own Python, which has no vLLM.
        python = vllm.program.resolve().with_name("python")
        job = {"runtime_env": {"py_executable": str(python)}}
        env["RAY_JOB_CONFIG_JSON_ENV_VAR"] = json.dumps(job)
    return env


def _sleep_frees_memory(vllm: VllmInstall, launch: Launch, line: CommandLine) -> bool:
    """On a CPU the routes answer and free nothing, and asking for them can fail the start."""
    fit = launch.fit
    allocator = launch.spec.env.get(_ALLOCATOR) or os.environ.get(_ALLOCATOR, "")
    return (
        all(device.kind is DeviceKind.CUDA and device.selector for device in fit.devices)
        and not vllm.is_cpu_build
        and not flags.spans_nodes(launch)
        and line.offers("--enable-sleep-mode")
        and not line.given.has("--no-enable-sleep-mode")
        and "expandable_segments:True" not in allocator
        and "microsoft" not in platform.release().lower()  # WSL2 has little pinned RAM.
        and psutil.virtual_memory().available > _RAM_TO_SLEEP * fit.weights_bytes
    )
