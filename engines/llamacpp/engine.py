"""The adapter: from a variant's settings to a running llama-server."""

import asyncio
import secrets
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from engines import headers
from engines.base import Engine, Files, Instance, Launch, Traits
from engines.command_line import (
    CommandLine,
    Flags,
    fingerprint,
    read_help,
    refuse_listening_flags,
    shows_tools,
)
from engines.errors import Fault, OutOfMemory, StartFailed, Unexplained
from engines.fit import Budget, Fit, NoFit
from engines.http import launched, read_listing
from engines.installs.environment import HAS_RUN, mark, start_or_roll_back
from engines.llamacpp import builds, flags, install, projector, sizing
from engines.llamacpp.builds import Build, program_in
from engines.llamacpp.convert import as_gguf, lora_as_gguf, require_same_vectors
from engines.llamacpp.devices import confine
from engines.llamacpp.encoder_limits import require_exact
from engines.llamacpp.instance import NEUTRAL_SAMPLING, LlamaCppInstance
from engines.llamacpp.saved_slots import offer_folder
from engines.llamacpp.startup_log import read_startup_log
from engines.messages import Generation
from engines.model_info import Format, ModelInfo
from engines.progress import Progress
from engines.sizing import require_cache_type
from engines.spec import Feature, Spec, Task
from engines.weights import locate

if TYPE_CHECKING:
    from engines.llamacpp.encoder import Encoder

# llama-server logs from a thread that it does not wait for, so on a busy machine about one failed
# start in fifty loses its last lines. Without them, even running out of memory goes unrecognised.
_TRIES_FOR_A_CAUSE = 2
_DRAFT_ALONE = "GEARSHIFT_DRAFT_ALONE"  # See tuning.cmake.
# It uses no template, whose faults are the model's. The second token takes the decoding kernels.
_TRIAL = Generation("completion", {"prompt": "1, 2, 3,", "max_tokens": 2})


class LlamaCpp(Engine):
    name = "llamacpp"
    traits = Traits(
        formats=frozenset({Format.GGUF, Format.SAFETENSORS}),
        required=frozenset({"weights"}),
        optional=frozenset(
            {"kv_cache", "draft", "speculation", "mmproj", "lora", "chat_template"}
            | {"executable", "args", "env"}
        ),
        # From a published comparison; see docs/engines.md.
        speed={1: 142.1, 8: 198.6, 16: 214.0},
        prompt_speed=3100.0,
        start_seconds=5.0,
        splits=True,
    )

    def validate(self, spec: Spec) -> None:
        require_cache_type(spec, sizing.CACHE_TYPES)
        refuse_listening_flags(
            spec, "--host", "--port", "--api-key", "--api-key-file", "--api-prefix"
        )

    def inspect(self, spec: Spec) -> ModelInfo:
        info = headers.inspect(spec, as_gguf=True)
        assert spec.weights is not None
        if info.task is not Task.CHAT:
            require_exact(weights := locate(spec.weights), info.task)
            require_same_vectors(weights)
        return projector.with_projector(spec, info)

    def probe(self, spec: Spec) -> str:
        program = install.find(spec.executable)
        # The same before and after it installs itself, so that a first run's profile is kept.
        if program is None or program.match(f"engines/{builds.READY_MADE}/*/bin/*"):
            return "conda-forge's build"
        return fingerprint(program)

    def describe(self, spec: Spec) -> str:
        if own := install.users_own(spec.executable):
            return str(own)
        best = install.folders()[:1]
        return str(Build.read(best[0])) if best else "conda-forge's build, on first use"

    def advice(self, spec: Spec) -> list[str]:
        if install.users_own(spec.executable) or not install.is_tuning_due():
            return []
        return [
            "llama.cpp is not tuned for this machine yet. That happens in the background once a "
            "model is served, or now with `gearshift install llamacpp --native`."
        ]

    def features(self, spec: Spec, info: ModelInfo | None) -> frozenset[Feature]:
        assert info is not None
        if info.task is not Task.CHAT:
            return frozenset()
        sees = info.vision or Flags(spec.args).has(*projector.PROJECTOR_FLAGS)
        conditional = {
            Feature.TOOLS: shows_tools(spec, info),
            Feature.VISION: sees,
            Feature.INFILL: info.infill,
            Feature.PROMPT_LOGPROBS: False,
        }
        return frozenset(feature for feature in Feature if conditional.get(feature, True))

    def fit(self, spec: Spec, info: ModelInfo | None, budget: Budget) -> Fit | NoFit:
        return sizing.fit(spec, info, budget)

    def prepare(self, spec: Spec, progress: Progress) -> Files:
        assert spec.weights is not None
        install.ensure(spec.executable, progress)
        check = partial(install.ensure_architecture, spec.executable, progress=progress)
        weights = locate(spec.weights)
        if weights.is_gguf:  # before the download
            check(headers.read_model_info(weights).architecture)
        check(_architecture(gguf := as_gguf(weights, progress, check)))
        if task := spec.task:  # Whether a conversion has a classifier shows only in the result.
            require_exact(locate(str(gguf)), task)
        return Files(
            weights=gguf,
            draft=as_gguf(locate(spec.draft), progress) if spec.draft else None,
            mmproj=projector.fetch(spec, progress),
            lora={
                name: lora_as_gguf(locate(source), weights, progress)
                for name, source in spec.lora.items()
            },
        )

    async def start(self, launch: Launch) -> Instance:
        instance = await self._start_seeing(launch)
        try:
            if not isinstance(instance, LlamaCppInstance) or await instance.restore_prompts():
                return instance
        except BaseException:
            await instance.stop()
            raise
        await instance.stop()
        return await self._start_seeing(launch)

    async def _start_seeing(self, launch: Launch) -> Instance:
        try:
            return await self._start_best_build(launch)
        except StartFailed as error:
            if launch.spec.mmproj or not launch.files.mmproj or isinstance(error, OutOfMemory):
                raise
            cause = f"This llama.cpp cannot load it, though an upgrade may. {error}"
        # A build may know a language model and not its projector, which nobody has asked for.
        blind = replace(launch, files=replace(launch.files, mmproj=None))
        instance = await self._start_best_build(blind)
        projector.give_up(launch.spec, cause)
        return instance

    async def _start_best_build(self, launch: Launch) -> Instance:
        if own := install.users_own(launch.spec.executable):
            return await _start(launch, own, str(own))
        assert launch.files.weights is not None
        gguf = launch.files.weights
        if not (folders := await asyncio.to_thread(lambda: install.folders(_architecture(gguf)))):
            raise StartFailed("llama-server has gone. Run `gearshift install llamacpp`.")

        async def start_from(folder: Path) -> Instance:
            build = await asyncio.to_thread(Build.read, folder)
            instance = await _start(launch, program_in(folder), str(build))
            if len(folders) > 1 and not mark(folder, HAS_RUN).exists():
                await _put_on_trial(instance, launch)
            return instance

        return await start_or_roll_back(folders, start_from)

    def tune(self, spec: Spec, progress: Progress) -> None:
        if not install.users_own(spec.executable):
            install.tune(progress)

    def install(self, progress: Progress, *, native: bool = False, upgrade: bool = False) -> str:
        return install.install(progress, compiled=native, upgrade=upgrade)


def _architecture(gguf: Path) -> str:
    return headers.read_model_info(locate(str(gguf))).architecture


def _encoder(launch: Launch) -> "Encoder":
    from engines.llamacpp.encoder import Encoder  # It imports numpy.

    assert launch.info and launch.files.weights
    return Encoder.read(launch.files.weights, launch.info.task)


async def _put_on_trial(instance: Instance, launch: Launch) -> None:
    """A new build may load a model, and then die of its first request."""
    assert launch.info is not None
    try:
        async with asyncio.timeout(launch.timeout_seconds):
            await instance.try_out(launch.info.task, _TRIAL)
    except BaseException as error:
        await instance.stop()
        if isinstance(error, Fault | TimeoutError):
            raise StartFailed(f"It failed a test request: {str(error) or 'no answer'}") from error
        raise


async def _start(launch: Launch, program: Path, build: str) -> Instance:
    if "mtp_tokens" in launch.fit.options:
        # llama.cpp keeps the heads of more architectures than it can run.
        with suppress(StartFailed):
            return await _start_once(launch, program, build)
        options = {name: v for name, v in launch.fit.options.items() if name != "mtp_tokens"}
        launch = replace(launch, fit=replace(launch.fit, options=options))
    for _ in range(_TRIES_FOR_A_CAUSE):
        with suppress(Unexplained):
            return await _start_once(launch, program, build)
    return await _start_once(launch, program, build)


async def _start_once(launch: Launch, program: Path, build: str) -> Instance:
    spec, info, fit = launch.spec, launch.info, launch.fit
    assert info is not None
    help_text = await read_help([str(program), "--help"], fingerprint(program), launch)
    line = CommandLine(help_text, spec.args)
    drafts_alone = "ngram_tokens" in fit.options and await asyncio.to_thread(
        builds.holds, program, _DRAFT_ALONE.encode()
    )
    flags.fill(line, launch, drafts_alone=drafts_alone)
    if encoder := None if info.task is Task.CHAT else await asyncio.to_thread(_encoder, launch):
        encoder.add_flags(line)
    names, env = await confine(program, line, launch)
    env |= await projector.encode_with_blas(program, line, launch)
    if drafts_alone:
        env[_DRAFT_ALONE] = "1"
    keeps_prompts = not encoder and await offer_folder(line, launch, program)
    key = None
    if ".sock" in help_text or not help_text:
        line.require("--host", "{socket}")
    else:  # Any user of the machine can reach a port, but not read our child's environment.
        key = env["LLAMA_API_KEY"] = secrets.token_urlsafe()
        line.require("--host", "127.0.0.1")
        line.require("--port", "{port}")

    argv = [str(program), *line.words()]
    async with launched(launch, argv, env=env, api_key=key, ready_path="/health") as server:
        listing = await read_listing(server.client, spec.model)
        loaded = read_startup_log(server.process.output.text(), info, fit, names)
        loaded = replace(loaded, context=listing.context_within(fit.context), build=build)
        if encoder:
            return encoder.around(server, spec.model, loaded)
        instance = LlamaCppInstance(
            server,
            spec.model,
            loaded,
            adapters=list(launch.files.lora),
            configured=[n for n in NEUTRAL_SAMPLING if line.is_given(f"--{n.replace('_', '-')}")],
            has_logprobs=not launch.files.draft or flags.is_recent(line),
        )
        if info.task is Task.CHAT:
            await instance.test_continuation()
        if keeps_prompts:
            await instance.keep_prompts(launch)
        if "shared_cache" in fit.options:
            await instance.share_cache(int(fit.options["total_context"]))
        return instance
