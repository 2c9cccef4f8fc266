"""Converts safetensors to GGUF with llama.cpp's own scripts, once, and keeps the result."""

import json
import logging
import os
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TypeAlias

from engines.errors import BadWeights
from engines.headers import converted, read_model_info
from engines.installs import conda, environment
from engines.installs.commands import CommandFailed, run
from engines.llamacpp.conversions import (
    ENCODER_FORMAT,
    PROJECTOR,
    convert_once,
    folder_for,
    model_folder,
)
from engines.llamacpp.encoder_limits import dense_folders
from engines.llamacpp.quantise import quantise, quantiser
from engines.llamacpp.source import llamacpp_source
from engines.progress import Progress
from engines.sizing import format_bytes
from engines.spec import Task
from engines.weights import locate
from engines.weights.base import Weights, require_space

log = logging.getLogger(__name__)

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
# What the converter can write. The other precisions are made from a 16-bit file.
_DIRECT = ("f16", "bf16", "q8_0")

Check: TypeAlias = Callable[[str], None]
"""Called with llama.cpp's name for the architecture before anything is written. It may raise."""


def as_gguf(weights: Weights, progress: Progress, check: Check = lambda _: None) -> Path:
    """The weights as llama.cpp reads them: as they are if GGUF, or else converted. Blocks."""
    if weights.is_gguf:
        return weights.fetch(progress)

    def command() -> list[str | Path]:
        folder = weights.fetch(progress)
        script = converter("convert_hf_to_gguf.py", progress)
        return [*script, folder, "--model-name", _name(weights)]

    def convert(folder: Path) -> None:
        info = converted(read_model_info(weights))
        precision = info.precision.lower()
        _convert(weights, command, precision, info.weights_bytes, folder, progress, check)
        if info.task is Task.EMBEDDING and _outdated_conversion(weights):
            log.warning(
                "%s was converted again, to follow its tokenizer exactly. Its vectors change for "
                "Korean text, and if it is a cased model, for capitals and accents. Rebuild any "
                "index that holds such text.",
                weights.source,
            )

    return convert_once(model_folder(weights, *_format(weights)), weights, convert, progress)


def projector_as_gguf(weights: Weights, progress: Progress) -> Path:
    """A vision model's projector, at f16 since quantisation hurts it. Blocks."""
    if weights.is_gguf:
        return weights.fetch(progress)

    def command() -> list[str | Path]:
        folder = weights.fetch(progress)
        script = converter("convert_hf_to_gguf.py", progress)
        return [*script, folder, "--mmproj", "--model-name", _name(weights)]

    def convert(folder: Path) -> None:
        size_bytes = projector_bytes(weights)
        _convert(weights, command, "f16", size_bytes, folder, progress, projector=True)

    return convert_once(folder_for(weights.identity, PROJECTOR), weights, convert, progress)


def projector_bytes(weights: Weights) -> int:
    """The size of what `projector_as_gguf` will make of these safetensors."""
    info = read_model_info(weights.original)
    return info.vision_bytes * 16 // info.float_bits


def require_same_vectors(weights: Weights) -> None:
    """Refuse to add the Dense layers that an earlier conversion left out, under an index."""
    if dense_folders(weights) and (outdated := _outdated_conversion(weights)):
        raise BadWeights(
            f"{weights.source} was converted without its Dense layers, so its vectors were wrong, "
            f"and the right ones cannot share an index with them. Delete {outdated} and rebuild "
            "the index; or name that file as the weights, to go on as before."
        )


def _format(weights: Weights) -> list[str]:
    is_bert = read_model_info(weights).architecture in ("bert", "distilbert")
    return [ENCODER_FORMAT] if is_bert or dense_folders(weights) else []


def _outdated_conversion(weights: Weights) -> Path | None:
    """An encoder's GGUF from before `ENCODER_FORMAT`."""
    return next(folder_for(weights.identity).glob("*.gguf"), None) if _format(weights) else None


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

    return convert_once(folder_for(adapter.identity, base.identity), adapter, convert, progress)


def _convert(
    weights: Weights,
    prepare: Callable[[], list[str | Path]],
    precision: str,
    size_bytes: int,
    folder: Path,
    progress: Progress,
    check: Check = lambda _: None,
    *,
    projector: bool = False,
) -> None:
    """Say the cost first. `prepare` then downloads what is needed, and gives the command."""
    what = f"the vision projector of {weights.source}" if projector else weights.source
    target = folder / f"{'mmproj-' if projector else ''}{_name(weights)}-{precision}.gguf"
    is_direct = precision in _DIRECT
    whole_bytes = (
        0 if is_direct else converted(read_model_info(weights.original), "F16").weights_bytes
    )

    def check_space() -> None:
        require_space(folder, size_bytes + whole_bytes, f"Converting {what}", "GEARSHIFT_CACHE_DIR")

    meanwhile = f", and {format_bytes(whole_bytes)} more until it is done" if whole_bytes else ""
    progress.say(
        f"llama.cpp reads GGUF, so {what} will be converted once, to {precision}: "
        f"about {format_bytes(size_bytes)} in {folder.parent}{meanwhile}."
    )
    check_space()
    command = [*prepare(), "--outtype", precision if is_direct else "auto"]
    check_space()  # the downloads may have gone to the same disk
    try:
        if is_direct:
            write(command, target, size_bytes, progress, check)
        else:
            whole = folder / f"{_name(weights)}-16-bit.gguf"
            programs = []

            def check_both(architecture: str) -> None:
                check(architecture)
                programs.append(quantiser(architecture, progress))

            write(command, whole, whole_bytes, progress, check_both)
            quantise(programs[0], whole, target, precision.upper(), size_bytes, progress)
            whole.unlink()
    except CommandFailed as error:
        raise BadWeights(
            f"llama.cpp could not convert {what}. Use a GGUF of it that is ready made, "
            f"or another engine. The converter said: {_last_error(str(error))}"
        ) from error


def _last_error(output: str) -> str:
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
    plain = re.sub(r"[@:].*", "", Path(weights.source).name)
    return re.sub(r"[^\w.]+", "-", plain).strip("-.")[:60] or "model"


def converter(script: str, progress: Progress) -> list[str | Path]:
    """The command that runs one of llama.cpp's scripts, installed if need be."""

    def fill(folder: Path) -> None:
        progress.say("llama.cpp's converter needs an environment of its own: about 2 GB, once.")
        conda.fill(folder, _PACKAGES, "the converter", progress)

    python = environment.make("converter", _PACKAGES, fill, progress) / "bin" / "python"
    return [python, "-I", _CHILD, llamacpp_source(progress) / script]


def write(
    command: Sequence[str | Path], target: Path, size_bytes: int, progress: Progress, check: Check
) -> None:
    """Have a converter write `target`, which appears only when whole. Raises `CommandFailed`."""
    partial = target.with_suffix(".partial")
    counted_bytes = 0
    with ExitStack() as step:
        # It writes nothing until it has imported torch and read the tokenizer.
        advance = step.enter_context(progress.step("Starting the converter"))

        def follow(line: str) -> bool:
            nonlocal advance, counted_bytes
            if line.startswith("@architecture "):
                check(line.split()[1])
                return True
            if written_bytes := partial.stat().st_size if partial.exists() else 0:
                if not counted_bytes:
                    step.close()
                    advance = step.enter_context(
                        progress.step(f"Writing {target.name}", size_bytes)
                    )
                advance(written_bytes - counted_bytes)
                counted_bytes = written_bytes
            return line.startswith(("INFO:", "Writing:"))

        run([*command, "--outfile", partial], env={"HF_HUB_OFFLINE": "1"}, consume=follow)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
    partial.replace(target)
