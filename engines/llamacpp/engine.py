"""The adapter: from a variant's settings to a running llama-server."""

import secrets
import sys
from contextlib import suppress
from dataclasses import replace

from engines import headers
from engines.base import Engine, Files, Instance, Launch, Traits
from engines.command_line import CommandLine, fingerprint, read_help, refuse_listening_flags
from engines.errors import StartFailed, Unexplained
from engines.fit import Budget, Fit, NoFit
from engines.installs import llamacpp as installs
from engines.installs.gpu import cuda_version
from engines.llamacpp import flags
from engines.llamacpp.instance import NEUTRAL_SAMPLING, LlamaCppInstance
from engines.llamacpp.placement import read_placement
from engines.progress import Progress
from engines.server import launched
from engines.server.listing import read_listing
from engines.shape import Format, Shape
from engines.sizing import llamacpp as sizing
from engines.sizing.cache import require_cache_type
from engines.spec import Feature, Spec, Task
from engines.templates import shows_tools, with_template
from engines.weights import locate
from engines.weights.convert import as_gguf, lora_as_gguf

# llama-server logs from a thread that it does not wait for, so on a busy machine about one failed
# start in fifty loses its last lines. Without them, even running out of memory goes unrecognised.
_TRIES_FOR_A_CAUSE = 2


class LlamaCpp(Engine):
    name = "llamacpp"
    traits = Traits(
        formats=frozenset({Format.GGUF, Format.SAFETENSORS}),
        required=frozenset({"weights"}),
        optional=frozenset(
            {"kv_cache", "draft", "mmproj", "lora", "chat_template", "executable", "args", "env"}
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

    def inspect(self, spec: Spec) -> Shape:
        return with_template(spec, headers.inspect(spec, as_gguf=True))

    def probe(self, spec: Spec) -> str:
        program = installs.present(spec.executable)
        # The same before and after it installs itself, so that a first run's profile is kept.
        if program is None or installs.is_ready_made(program):
            return "conda-forge's build"
        return fingerprint(program)

    def advice(self, spec: Spec) -> list[str]:
        program = installs.find(spec.executable)
        if cuda_version():
            if program and installs.is_for_the_cpu_alone(program):
                return [
                    "This llama.cpp was installed when there was no GPU, and cannot use one. Run "
                    "`gearshift install llamacpp` to get the CUDA build."
                ]
            return []
        if sys.platform == "darwin" or (program and not installs.is_ready_made(program)):
            return []
        return [
            "conda-forge's llama.cpp is built for any processor. `gearshift install llamacpp "
            "--native` builds one for this one, which can be several times faster."
        ]

    def features(self, spec: Spec, shape: Shape | None) -> frozenset[Feature]:
        assert shape is not None
        if shape.task is not Task.CHAT:
            return frozenset()
        conditional = {Feature.TOOLS: shows_tools(spec, shape), Feature.VISION: bool(spec.mmproj)}
        return frozenset(feature for feature in Feature if conditional.get(feature, True))

    def fit(self, spec: Spec, shape: Shape | None, budget: Budget) -> Fit | NoFit:
        return sizing.fit(spec, shape, budget)

    def prepare(self, spec: Spec, progress: Progress) -> Files:
        assert spec.weights is not None
        installs.ensure(spec.executable, progress)
        weights = locate(spec.weights)
        return Files(
            weights=as_gguf(weights, progress),
            draft=as_gguf(locate(spec.draft), progress) if spec.draft else None,
            mmproj=locate(spec.mmproj, projector=True).fetch(progress) if spec.mmproj else None,
            lora={
                name: lora_as_gguf(locate(source), weights, progress)
                for name, source in spec.lora.items()
            },
        )

    async def start(self, launch: Launch) -> Instance:
        for _ in range(_TRIES_FOR_A_CAUSE):
            with suppress(Unexplained):
                return await self._start(launch)
        return await self._start(launch)

    async def _start(self, launch: Launch) -> Instance:
        spec, shape, fit = launch.spec, launch.shape, launch.fit
        assert shape is not None
        program = installs.find(spec.executable)
        if program is None:
            raise StartFailed("llama-server has gone. Run `gearshift install llamacpp`.")
        help_text = await read_help([str(program), "--help"], fingerprint(program), launch)
        line = CommandLine(help_text, spec.args)
        flags.fill(line, launch)
        key = None
        if ".sock" in help_text or not help_text:
            line.require("--host", "{socket}")
        else:  # Any user of the machine can reach a port, but not read our child's environment.
            key = secrets.token_urlsafe()
            line.require("--host", "127.0.0.1")
            line.require("--port", "{port}")

        argv, env = [str(program), *line.words()], {"LLAMA_API_KEY": key} if key else {}
        async with launched(launch, argv, env=env, api_key=key, ready_path="/health") as server:
            listing = await read_listing(server.connection, spec.model)
            loaded = read_placement(server.process.output.text(), shape, fit)
            instance = LlamaCppInstance(
                server,
                spec.model,
                replace(loaded, context=listing.context_within(fit.context)),
                adapters=list(launch.files.lora),
                configured=[
                    n for n in NEUTRAL_SAMPLING if line.is_given(f"--{n.replace('_', '-')}")
                ],
            )
            if shape.task is Task.CHAT:
                await instance.test_continuation()
            return instance

    def install(self, progress: Progress, *, native: bool = False, upgrade: bool = False) -> str:
        return installs.install(progress, native=native)
