"""Safetensors as GGUF, converted once and kept."""

import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from engines.atomic import is_whole, make_once
from engines.errors import BadWeights
from engines.folders import cache_dir
from engines.headers import converted, read_model_info
from engines.installs import source
from engines.installs.tethered import CommandFailed
from engines.progress import Progress
from engines.sizing import format_bytes
from engines.weights import locate
from engines.weights.base import Weights, fingerprint
from engines.weights.converter import Check, converter, write
from engines.weights.disk import require_space


def as_gguf(weights: Weights, progress: Progress, check: Check = lambda _: None) -> Path:
    """The weights as llama.cpp reads them: as they are if GGUF, else at q8_0. Blocks."""
    if weights.is_gguf:
        return weights.fetch(progress)

    def command() -> list[str | Path]:
        folder = weights.fetch(progress)
        script = converter("convert_hf_to_gguf.py", progress)
        return [*script, folder, "--model-name", _name(weights)]

    def convert(folder: Path) -> None:
        size_bytes = converted(read_model_info(weights)).weights_bytes
        _convert(weights, command, "q8_0", size_bytes, folder, progress, check)

    return _once([weights], convert, progress)


def lora_as_gguf(adapter: Weights, base: Weights, progress: Progress) -> Path:
    """A PEFT adapter as llama.cpp reads it. Of `base`, only the configuration is needed."""
    if adapter.is_gguf:
        return adapter.fetch(progress)
    if not {"adapter_config.json", "adapter_model.safetensors"} <= adapter.files.keys():
        raise BadWeights(
            f"{adapter.source} is not a LoRA adapter, which has the files adapter_config.json and "
            "adapter_model.safetensors."
        )

    def command() -> list[str | Path]:
        config = (_trained_on(adapter) if base.is_gguf else base).fetch(progress, tensors=False)
        folder = adapter.fetch(progress)
        return [*converter("convert_lora_to_gguf.py", progress), folder, "--base", config]

    def convert(folder: Path) -> None:
        size_bytes = adapter.files["adapter_model.safetensors"]
        _convert(adapter, command, "f16", size_bytes, folder, progress)

    return _once([adapter, base], convert, progress)


def _once(inputs: list[Weights], convert: Callable[[Path], None], progress: Progress) -> Path:
    """Keyed by content alone, so that every spelling of a source finds the same file."""
    key = fingerprint(source.PINNED.version, *(weights.identity for weights in inputs))
    folder = cache_dir() / "converted" / key
    try:
        if is_whole(folder) and not any(folder.glob("*.gguf")):
            shutil.rmtree(folder)  # the file was deleted by hand, to make room
        return next(make_once(folder, lambda: convert(folder), progress).glob("*.gguf"))
    except OSError as error:
        raise BadWeights(
            f"Could not convert {inputs[0].source}: {error}. GEARSHIFT_CACHE_DIR can name another "
            "folder for converted weights."
        ) from error


def _convert(
    weights: Weights,
    prepare: Callable[[], list[str | Path]],
    precision: str,
    size_bytes: int,
    folder: Path,
    progress: Progress,
    check: Check = lambda _: None,
) -> None:
    """Say the cost first. `prepare` then downloads what is needed, and gives the command."""

    def check_space() -> None:
        require_space(folder, size_bytes, f"Converting {weights.source}", "GEARSHIFT_CACHE_DIR")

    progress.say(
        f"llama.cpp reads GGUF, so {weights.source} will be converted once, to {precision}: "
        f"about {format_bytes(size_bytes)} in {folder.parent}."
    )
    check_space()
    command = [*prepare(), "--outtype", precision]
    check_space()  # the downloads may have gone to the same disk
    try:
        write(command, folder / f"{_name(weights)}-{precision}.gguf", size_bytes, progress, check)
    except CommandFailed as error:
        raise BadWeights(
            f"llama.cpp could not convert {weights.source}. Use a GGUF of it that is ready made, "
            f"or another engine. The converter said: {_complaint(str(error))}"
        ) from error


def _complaint(output: str) -> str:
    """The last error, without the traceback before it."""
    lines = output.splitlines()
    errors = [
        n for n, line in enumerate(lines) if re.match(r"ERROR:|[\w.]+(Error|Exception):", line)
    ]
    return " ".join(lines[errors[-1] if errors else -1 :]).removeprefix("ERROR:hf-to-gguf:")


def _trained_on(adapter: Weights) -> Weights:
    """The converter cannot read a GGUF base, so it is given the one that the adapter names."""
    with adapter.open("adapter_config.json") as file:
        try:
            base = locate(json.load(file)["base_model_name_or_path"])
            if base.is_gguf:
                raise BadWeights(f"{base.source} is GGUF too.")
        except (BadWeights, ValueError, KeyError, TypeError) as error:
            raise BadWeights(
                f"Converting {adapter.source} needs the model that it was trained on, in "
                "safetensors. Correct `base_model_name_or_path` in its adapter_config.json, or "
                f"use a GGUF of the adapter. ({error})"
            ) from error
    return base


def _name(weights: Weights) -> str:
    return re.sub(r"[^\w.]+", "-", Path(weights.source).name).strip("-.")[:60] or "model"
