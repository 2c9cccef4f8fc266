"""The stages, most valuable first. `python -m gpu_kit.stages NAME` is one stage's process."""

import sys
from importlib import import_module

from gpu_kit.results import Result, StageFailed
from gpu_kit.runner import Lane, Stage
from gpu_kit.workspace import Workspace

V2, LLAMACPP, V3 = "exllamav2", "llamacpp", "exllamav3"
COMPARISONS = ("speculation", "flash-attention", "shared-cache", "batch", "batch-in-ram")


def _build(engine: str) -> Stage:
    entry = "builds.llamacpp" if engine == LLAMACPP else "builds.extension"
    args = () if engine == LLAMACPP else (engine,)
    return Stage(f"build-{engine}", Lane.BUILD, entry, args, ("setup",), limit_seconds=None)


def _quantise(engine: str, size: str) -> Stage:
    name = f"quantise-{engine}-{size}"
    if engine == LLAMACPP:
        return Stage(name, Lane.HOST, "quantise.gguf", (size,), ("weights",), environment="engines")
    args, needs = (engine, size), ("weights", f"build-{engine}")
    return Stage(
        name, Lane.GPU, "quantise.exl", args, needs, environment="engines", limit_seconds=480
    )


def _trial(
    name: str, entry: str, args: tuple[str, ...], size: str, *engines: str, timed: bool = False
) -> Stage:
    """ExLlama reads 16-bit weights too, so a converter that fails does not block its trials."""
    needs = ["weights", *(f"build-{engine}" for engine in engines)]
    needs += [f"quantise-{LLAMACPP}-{size}"] if LLAMACPP in engines else []
    after = tuple(f"quantise-{engine}-{size}" for engine in engines)
    return Stage(name, Lane.GPU, entry, args, tuple(needs), after, timed=timed)


def _conformance(engine: str) -> Stage:
    return _trial(f"conformance-{engine}", "conformance.run", (engine,), "tiny", engine)


def _memory(engine: str) -> Stage:
    return _trial(f"memory-{engine}", "memory.compare", (engine,), "large", engine)


STAGES = (
    Stage("setup", Lane.HOST, "setup.run", environment=None),
    Stage("nvml", Lane.GPU, "card.check_nvml", needs=("setup",)),
    Stage("weights", Lane.HOST, "weights.make", needs=("setup",), environment="engines"),
    _build(V2),
    _quantise(V2, "tiny"),
    _conformance(V2),
    _build(LLAMACPP),
    _quantise(LLAMACPP, "tiny"),
    _conformance(LLAMACPP),
    _quantise(V2, "large"),
    _quantise(LLAMACPP, "large"),
    _memory(V2),
    _trial("serving", "serving.run", (), "large", V2, LLAMACPP),
    _memory(LLAMACPP),
    _build(V3),
    _quantise(V3, "tiny"),
    _conformance(V3),
    *(
        _trial(f"settings-{name}", "settings.compare", (name,), "large", LLAMACPP, timed=True)
        for name in COMPARISONS
    ),
    _quantise(V3, "large"),
    _memory(V3),
)


def command(workspace: Workspace, stage: Stage) -> list[str]:
    python = workspace.python(stage.environment) if stage.environment else sys.executable
    return [str(python), "-m", "gpu_kit.stages", stage.name]


def _main(name: str) -> None:
    workspace = Workspace.inherited()
    stage = next(stage for stage in STAGES if stage.name == name)
    result = Result.load(workspace.results, name)
    module, function = stage.entry.split(".")
    try:
        getattr(import_module(f"gpu_kit.{module}"), function)(workspace, result, *stage.args)
    except StageFailed as failure:
        result.error = str(failure)
        result.save()
        sys.exit(result.error)


if __name__ == "__main__":
    _main(sys.argv[1])
