"""Converts safetensors to GGUF, once, with llama.cpp's own converter."""

import json
import os
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from engines.atomic import make_once
from engines.errors import BadWeights
from engines.folders import cache_dir
from engines.installs import conda, environment, source
from engines.installs.tethered import CommandFailed, run
from engines.progress import Progress
from engines.sizing import format_bytes
from engines.weights import locate
from engines.weights.base import Weights, fingerprint
from engines.weights.disk import require_space

# conda-forge has torch for the CPU on every platform; the package index's is 3 GB with CUDA.
_PACKAGES = (
    "python=3.12",
    "pytorch-cpu>=2.6",
    "transformers>=4.57",
    "sentencepiece",
    "protobuf",
    "pyyaml",
    "requests",
)
_CHILD = Path(__file__).with_name("convert_child.py")


def as_gguf(weights: Weights, progress: Progress) -> Path:
    """The weights as llama.cpp reads them: as they are if GGUF, else at q8_0. Blocks."""
    if weights.is_gguf:
        return weights.fetch(progress)
    target = _target(weights, "q8_0", weights.identity)

    def convert() -> None:
        size_bytes = sum(weights.files.values()) * 34 // 64
        _announce(weights, "8 bits (q8_0)", size_bytes, target, progress)
        arguments = [weights.fetch(progress), "--outtype", "q8_0", "--model-name", _name(weights)]
        _convert("convert_hf_to_gguf.py", arguments, weights, size_bytes, target, progress)

    return _once(target, convert, progress)


def lora_as_gguf(adapter: Weights, base: Weights, progress: Progress) -> Path:
    """A PEFT adapter as llama.cpp reads it. Of `base`, only the configuration is needed."""
    if adapter.is_gguf:
        return adapter.fetch(progress)
    if "adapter_config.json" not in adapter.files:
        raise BadWeights(f"{adapter.source} is not a LoRA adapter: it has no adapter_config.json.")
    target = _target(adapter, "f16", adapter.identity, base.identity)

    def convert() -> None:
        size_bytes = adapter.files.get("adapter_model.safetensors", 0)
        _announce(adapter, "16 bits", size_bytes, target, progress)
        config = (_trained_on(adapter) if base.is_gguf else base).fetch(progress, tensors=False)
        arguments = [adapter.fetch(progress), "--outtype", "f16", "--base", config]
        _convert("convert_lora_to_gguf.py", arguments, adapter, size_bytes, target, progress)

    return _once(target, convert, progress)


def _trained_on(adapter: Weights) -> Weights:
    """The converter cannot read a GGUF base, so it is given the one that the adapter names."""
    with adapter.open("adapter_config.json") as file:
        try:
            base = locate(json.load(file)["base_model_name_or_path"])
            if base.is_gguf:
                raise BadWeights(f"{base.source} is GGUF too.")
        except (BadWeights, ValueError, KeyError, TypeError) as error:
            raise BadWeights(
                f"To convert {adapter.source}, `base_model_name_or_path` in its adapter_config.json "
                f"must name the model in safetensors. Or use a GGUF of the adapter. ({error})"
            ) from error
    return base


def _name(weights: Weights) -> str:
    return re.sub(r"[^\w.]+", "-", Path(weights.source).name).strip("-.")[:80] or "model"


def _target(weights: Weights, precision: str, *identities: str) -> Path:
    """Keyed by content alone, so that every spelling of a source finds the same file."""
    folder = cache_dir() / "converted" / fingerprint(source.VERSION, *identities)
    return folder / f"{_name(weights)}-{precision}.gguf"


def _once(target: Path, convert: Callable[[], None], progress: Progress) -> Path:
    try:
        made = next(make_once(target.parent, convert, progress).glob("*.gguf"), None)
        if made is None:  # deleted by hand, to make room
            shutil.rmtree(target.parent)
            return _once(target, convert, progress)
    except OSError as error:
        raise BadWeights(
            f"Could not write {target}: {error}. GEARSHIFT_CACHE_DIR can name another folder."
        ) from error
    return made


def _announce(
    weights: Weights, precision: str, size_bytes: int, target: Path, progress: Progress
) -> None:
    progress.say(
        f"llama.cpp reads GGUF, so {weights.source} will be converted once, at {precision}: "
        f"about {format_bytes(size_bytes)} in {target.parent.parent}."
    )
    require_space(target, size_bytes, f"Converting {weights.source}", "GEARSHIFT_CACHE_DIR")


def _convert(
    script: str,
    arguments: Sequence[str | Path],
    weights: Weights,
    size_bytes: int,
    target: Path,
    progress: Progress,
) -> None:
    def fill(folder: Path) -> None:
        conda.fill(folder, _PACKAGES, "the converter", progress)

    python = environment.make("converter", _PACKAGES, fill, progress) / "bin" / "python"
    converter = source.llamacpp_source(progress) / script
    with progress.step(f"Converting {_name(weights)}", size_bytes) as advance:
        counted_bytes = 0

        def follow(line: str) -> bool:
            nonlocal counted_bytes
            written_bytes = target.stat().st_size if target.exists() else 0
            advance(written_bytes - counted_bytes)
            counted_bytes = written_bytes
            return line.startswith(("INFO:", "Writing:"))

        command = [python, "-I", _CHILD, converter, *arguments, "--outfile", target]
        try:
            run(command, env={"HF_HUB_OFFLINE": "1"}, consume=follow)
        except CommandFailed as error:
            raise BadWeights(
                f"llama.cpp could not convert {weights.source}. Use a GGUF of it that is ready "
                f"made, or another engine. The converter said: {str(error).splitlines()[-1]}"
            ) from error
    with target.open("rb") as file:
        os.fsync(file.fileno())
