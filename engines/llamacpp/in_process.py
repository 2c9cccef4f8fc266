"""llama.cpp inside the gateway's own process, through the extra `gearshift[llamacpp]`."""

import asyncio
import os
import re
from dataclasses import replace
from functools import partial
from importlib import import_module, metadata

import psutil

from engines import headers, worker
from engines.base import Engine, Files, Instance, Launch, Traits
from engines.command_line import Flags
from engines.errors import BadSpec, OutOfMemory, StartFailed, Unavailable
from engines.fit import Budget, Fit, NoFit
from engines.llamacpp import sizing
from engines.llamacpp.convert import as_gguf
from engines.llamacpp.startup_log import read_startup_log
from engines.model_info import ModelInfo
from engines.process.output import Output
from engines.progress import Progress
from engines.sizing import require_cache_type
from engines.spec import Feature, Spec, Speculation
from engines.weights import locate
from engines.worker.ngrams import DRAFT_TOKENS

_INSTALL = (
    "Add the extra gearshift[llamacpp], with `uv tool install '.[llamacpp]'` in Gearshift's source "
    "folder; or use the engine llamacpp, which needs no compiler."
)


class LlamaCppPython(Engine):
    name = "llamacpp-python"
    # No `formats`: it is used only when asked for, since a crash in it ends the gateway.
    traits = Traits(
        required=frozenset({"weights"}),
        optional=frozenset({"kv_cache", "speculation", "chat_template", "args"}),
        speed={1: 142.1},  # llama.cpp on an RTX 4090, from a published comparison
        prompt_speed=3100,
        start_seconds=5,
        splits=True,
    )

    def validate(self, spec: Spec) -> None:
        if spec.slots not in (None, 1):
            raise BadSpec(
                f"{self.name} serves one request at a time. Remove `slots`, or use the engine "
                "llamacpp."
            )
        require_cache_type(spec, sizing.CACHE_TYPES)
        words = [part for word in spec.args for part in word.split("=")]
        if words and (len(words) != 2 or not _threads(spec)):
            raise BadSpec(f"The only `args` that {self.name} takes are [--threads, N].")

    def inspect(self, spec: Spec) -> ModelInfo:
        return worker.require_chat(spec, headers.inspect(spec, as_gguf=True))

    def probe(self, spec: Spec) -> str:
        return _version()

    def features(self, spec: Spec, info: ModelInfo | None) -> frozenset[Feature]:
        return worker.features(info)

    def fit(self, spec: Spec, info: ModelInfo | None, budget: Budget) -> Fit | NoFit:
        # The bindings cannot leave experts alone in RAM, so what spills is whole layers.
        # Speculation here needs no extra memory, unlike llama-server's.
        plain = replace(spec, slots=1, args=("--n-cpu-moe", "0"), speculation=Speculation.OFF)
        return sizing.fit(plain, info, budget)

    def prepare(self, spec: Spec, progress: Progress) -> Files:
        assert spec.weights is not None
        # Gearshift numbers GPUs by PCI bus, and CUDA reads this once, as the library loads.
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
        try:
            # Slow imports, made here so that `start` does not make them on the event loop.
            import_module("engines.worker.instance")
            import_module("engines.llamacpp.driver")
        except (ImportError, OSError, RuntimeError) as error:
            raise Unavailable(f"llama-cpp-python does not load ({error}). {_INSTALL}") from error
        return Files(weights=as_gguf(locate(spec.weights), progress))

    async def start(self, launch: Launch) -> Instance:
        from engines.llamacpp.driver import LlamaCppDriver, Settings
        from engines.worker.instance import DriverInstance

        fit, output = launch.fit, Output(launch.log_file)
        assert launch.info and launch.files.weights and fit.context
        settings = Settings(
            weights=launch.files.weights,
            context=fit.context,
            batch_tokens=int(fit.options["batch"]),
            kv_cache=str(fit.options["kv_cache"]),
            threads=_threads(launch.spec) or psutil.cpu_count(logical=False) or 1,
            gpu_layers=int(fit.options["gpu_layers"]),
            gpu_shares=_gpu_shares(fit),
            draft_tokens=DRAFT_TOKENS if launch.spec.speculation is Speculation.AUTO else 0,
        )
        try:
            async with asyncio.timeout(launch.timeout_seconds):
                load = partial(LlamaCppDriver, settings, output.write)
                instance = await DriverInstance.start(load, launch.info.chat_template)
        except TimeoutError:
            raise StartFailed(
                f"{self.name} had not loaded after {launch.timeout_seconds:g} s. "
                "Raise limits.start_timeout."
            ) from None
        except StartFailed as error:
            failure = OutOfMemory if output.ran_out_of_memory() else StartFailed
            raise failure(f"{error}: {output.cause()}. Its log is {launch.log_file}.") from None
        placed = read_startup_log(output.text(), launch.info, fit)
        warnings = instance.loaded.warnings or placed.warnings
        instance.loaded = replace(placed, context=fit.context, warnings=warnings)
        output.begin_serving()
        return instance

    def install(self, progress: Progress, *, native: bool = False, upgrade: bool = False) -> str:
        return f"{_version()}, in Gearshift's own environment"


def _version() -> str:
    try:
        metadata.version("llguidance")
        return f"llama-cpp-python {metadata.version('llama-cpp-python')}"
    except metadata.PackageNotFoundError as error:
        raise Unavailable(f"The package {error.name} is not installed. {_INSTALL}") from None


def _threads(spec: Spec) -> int | None:
    return Flags(spec.args).count("--threads", "-t")


def _gpu_shares(fit: Fit) -> dict[int, float]:
    """A process cannot hide GPUs from a part of itself, so they are chosen by number."""
    if not fit.options["gpu_layers"]:
        return {}
    indexes = [int(re.split(r"\D", device.name)[-1] or 0) for device in fit.devices]
    shares = str(fit.options.get("tensor_split", 1)).split(",")
    return dict(zip(indexes, map(float, shares), strict=True))
