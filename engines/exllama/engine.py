"""ExLlamaV2 and V3. Neither has a server, so each runs under `engines.worker`."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import ClassVar

from engines import cards, headers, worker
from engines.base import Engine, Files, Instance, Launch, Traits
from engines.cards import cuda_version, nvidia
from engines.errors import BadWeights, Unavailable
from engines.exllama import install, sizing
from engines.exllama.buffers import CACHE_TYPES
from engines.exllama.options import INSTANCE_KEY, user_flags
from engines.fit import Budget, Device, Fit, NoFit
from engines.http import EngineServer, launched
from engines.installs import environment
from engines.installs.environment import start_or_roll_back
from engines.model_info import Format, ModelInfo
from engines.process import inherited_variables
from engines.progress import Progress
from engines.rpc.client import RpcInstance
from engines.sizing import require_cache_type
from engines.spec import Feature, Spec
from engines.weights import fetch_files

_BOOT = Path(__file__).with_name("boot.py")
# Neither the gateway's search path nor the script's own folder may shadow ExLlama's packages.
_ISOLATED = {"PYTHONPATH": "", "PYTHONHOME": "", "PYTHONSAFEPATH": "1"}
_READERS = {Format.EXL2: "exllamav2", Format.EXL3: "exllamav3", Format.GGUF: "llamacpp"}

# ExLlamaV2 on an RTX 4090, from a published comparison. None was found for V3, so it starts equal.
_TRAITS = Traits(
    required=frozenset({"weights"}),
    optional=frozenset(
        {"kv_cache", "draft", "speculation", "chat_template", "executable", "args", "env"}
    ),
    speed={1: 187.3, 8: 156.2},
    prompt_speed=4200,
    start_seconds=10,
    splits=True,
)


class ExLlama(Engine):
    release: ClassVar[install.Release]

    def __init__(self) -> None:
        self._one_at_a_time: dict[str | None, bool] = {}
        """Found by `probe` for each `executable`, because `fit` may do no I/O."""
        self._oldest_card: dict[str | None, cards.Capability] = {}

    def validate(self, spec: Spec) -> None:
        require_cache_type(spec, CACHE_TYPES)
        user_flags().parse_args(spec.args)

    def inspect(self, spec: Spec) -> ModelInfo:
        info = headers.inspect(spec)
        for source, part in ((spec.weights, info), (spec.draft, info.draft)):
            # Both load 16-bit weights too, though `serve WEIGHTS` has better engines for those.
            if part and part.format not in {*self.traits.formats, Format.SAFETENSORS}:
                raise BadWeights(
                    f"{self.name} cannot read {source}, which is {part.format.upper()}. "
                    f"Use the engine {_READERS.get(part.format, 'vllm')}."
                )
        return worker.require_chat(spec, info)

    def probe(self, spec: Spec) -> str:
        python = install.find(self.release, spec.executable)
        # The user's own install may be for a GPU that NVIDIA's library does not see.
        if not spec.executable and cuda_version() is None:
            raise Unavailable(f"{self.name} needs an NVIDIA GPU. Check that nvidia-smi lists one.")
        env = {**inherited_variables(), **_ISOLATED, **spec.env}
        found = install.versions(self.release, python, env)
        if self.release.flash_attention:
            self._one_at_a_time[spec.executable] = "flash-attn" not in found
        self._oldest_card[spec.executable] = install.oldest_card(self.release, python, found)
        names = (self.name, "torch", "flash-attn")
        return ", ".join(f"{name} {found[name]}" for name in names if name in found)

    def advice(self, spec: Spec) -> list[str]:
        if not self._one_at_a_time.get(spec.executable):
            return []
        if (gpus := nvidia()) and gpus.capabilities[-1] < cards.AMPERE:
            return []  # flash-attn would not run.
        return [
            f"Without flash-attn, {self.name} serves one request at a time. Add flash-attn to its "
            f"environment, or use that of a plain `gearshift install {self.name}`."
        ]

    def device_problem(self, spec: Spec, device: Device) -> str | None:
        least = self._oldest_card.get(spec.executable) or self.release.oldest_card(native=False)
        return cards.device_problem(device, self.name, least)

    def features(self, spec: Spec, info: ModelInfo | None) -> frozenset[Feature]:
        return worker.features(info)

    def fit(self, spec: Spec, info: ModelInfo | None, budget: Budget) -> Fit | NoFit:
        cause = self._why_one_at_a_time(spec, budget) if spec.slots != 1 else None
        slots = 1 if cause else spec.slots
        fit = sizing.fit(replace(spec, slots=slots), info, budget, v3=self.release is install.V3)
        if isinstance(fit, NoFit) or not cause:
            return fit
        return replace(fit, reason=f"{fit.reason} One request at a time, {cause}.")

    def _why_one_at_a_time(self, spec: Spec, budget: Budget) -> str | None:
        devices = (room.device for room in budget.compute)
        if self.release.flash_attention and cards.any_before(cards.AMPERE, devices):
            return "since flash-attn needs an Ampere or newer card"
        return "for lack of flash-attn" if self._one_at_a_time.get(spec.executable) else None

    def prepare(self, spec: Spec, progress: Progress) -> Files:
        return fetch_files(spec, progress)

    async def start(self, launch: Launch) -> Instance:
        python = install.find(self.release, launch.spec.executable)
        if launch.spec.executable:
            return await self._start(python, launch)
        return await start_or_roll_back(
            environment.installs(self.name),
            lambda folder: self._start(folder / "bin" / "python", launch),
        )

    async def _start(self, python: Path, launch: Launch) -> Instance:
        spec, info = launch.spec, launch.info
        argv = [str(python), str(_BOOT), self.name, *_flags(launch), *spec.args]
        with NamedTemporaryFile(suffix=".jinja", buffering=0) as template:
            if info and info.chat_template:
                template.write(info.chat_template.encode())
                argv.append(f"--chat-template={template.name}")
            async with launched(launch, argv, env=_ISOLATED, ready_path="/health") as server:
                instance = WorkerInstance(server)
                instance.loaded = await instance.read_loaded()
                return instance

    def install(self, progress: Progress, *, native: bool = False, upgrade: bool = False) -> str:
        return install.install(self.release, progress, native=native, upgrade=upgrade)


class ExLlamaV2(ExLlama):
    name = "exllamav2"
    release = install.V2
    traits = replace(_TRAITS, formats=frozenset({Format.EXL2, Format.GPTQ}))


class ExLlamaV3(ExLlama):
    name = "exllamav3"
    release = install.V3
    traits = replace(_TRAITS, formats=frozenset({Format.EXL3}))


class WorkerInstance(RpcInstance):
    def __init__(self, server: EngineServer) -> None:
        super().__init__(server.client, INSTANCE_KEY)
        self._server, self.pid = server, server.pid

    async def wait(self) -> str:
        return await self._server.wait()

    async def stop(self) -> None:
        await self._server.stop()


def _flags(launch: Launch) -> Iterator[str]:
    fit = launch.fit
    values = {
        "socket": "{socket}",
        "weights": launch.files.weights,
        "draft": launch.files.draft,
        "context": fit.context,
        "slots": fit.slots,
        "cache-tokens": fit.options["cache_tokens"],
        "kv-cache": fit.options["kv_cache"],
        "gpu-split": fit.options.get("gpu_split"),
        "checkpoint-mib": fit.options.get("checkpoint_mib"),
        "speculation": fit.options.get("speculation"),
    }
    return (f"--{name}={value}" for name, value in values.items() if value is not None)
