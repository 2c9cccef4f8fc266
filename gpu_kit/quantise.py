"""Quantises the random models, each with its engine's own converter."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpu_kit.results import Result, StageFailed
from gpu_kit.setup import site_packages
from gpu_kit.weights import large_shape, original
from gpu_kit.workspace import Workspace

_CONVERTERS = {
    "exllamav2": "convert_exl2 --in_dir {source} --out_dir {work} --compile_full {target} -b 4.5",
    "exllamav3": "convert_model --in_dir {source} --work_dir {work} --out_dir {target} -b 4 -cr 50",
}
# Within the stage's own limit, so that there is time left to fall back on 16-bit weights.
_CONVERTER_SECONDS = 400
_RUN_MODULE = "import runpy; runpy.run_module({!r}, run_name='__main__', alter_sys=True)"
_STAND_IN_EXTENSION = "import cpu_kernels; cpu_kernels.Extension({!r}); "
# What the stub driver and the stand-in extension raise.
_NO_GPU = re.compile(r"^\S*Error: .*(?:driver is a stub library|needs a GPU)", re.MULTILINE)


def quantised(workspace: Workspace, engine: str, size: str) -> Path:
    return workspace.weights / f"{size}-{engine}{'.gguf' if engine == 'llamacpp' else ''}"


def unquantised(workspace: Workspace, size: str) -> Path:
    """What ExLlama is given if its converter could not run."""
    return workspace.weights / "large-16-bit" if size == "large" else original(workspace, size)


def repeated(names: Iterable[str], prefix: str, layers: int) -> Iterator[tuple[str, str]]:
    """Each tensor of the whole model, with the tensor of the one-layer model that it copies."""
    first = f"{prefix}0."
    for name in names:
        if name.startswith(first):
            yield from ((f"{prefix}{n}.{name.removeprefix(first)}", name) for n in range(layers))
        else:
            yield name, name


def gguf(workspace: Workspace, result: Result, size: str) -> None:
    target = quantised(workspace, "llamacpp", size)
    converted = target.with_suffix(".converted")
    script = workspace.llamacpp_source / "convert_hf_to_gguf.py"
    flags = ["--outtype", "q8_0", "--outfile", str(converted)]
    subprocess.run([sys.executable, script, original(workspace, size), *flags], check=True)
    if size == "large":
        _repeat_gguf(workspace, converted, target)
    else:
        converted.replace(target)
    result.note(f"q8_0 by llama.cpp's converter: {target.stat().st_size / 2**20:,.0f} MiB.")


def exl(workspace: Workspace, result: Result, engine: str, size: str) -> None:
    target = quantised(workspace, engine, size)
    work, converted = target.with_suffix(".work"), target.with_suffix(".converted")
    for folder in (target, work, converted):
        shutil.rmtree(folder, ignore_errors=True)
    module, *flags = (
        word.format(source=original(workspace, size), work=work, target=converted)
        for word in _CONVERTERS[engine].split()
    )
    code, env = _RUN_MODULE.format(f"{engine}.conversion.{module}"), dict(os.environ)
    if (
        workspace.rehearsing
        and not (site_packages(workspace, "engines") / f"{engine}_ext.so").exists()
    ):
        code = _STAND_IN_EXTENSION.format(f"{engine}_ext") + code
        env["PYTHONPATH"] = str(workspace.source / "tests/support/no_gpu")
        result.stand_in("The extension was not built whole, so the tests' stand-in is imported.")
    command = ["timeout", "--verbose", str(_CONVERTER_SECONDS), sys.executable, "-c", code, *flags]
    ended = subprocess.run(command, env=env, stderr=subprocess.PIPE, text=True)
    print(ended.stderr)

    # Both converters exit with 0 after some of their errors.
    if ended.returncode == 0 and any(converted.glob("*.safetensors")):
        if size == "large":
            _repeat_safetensors(workspace, converted, target)
        else:
            converted.replace(target)
        size_bytes = sum(file.stat().st_size for file in target.glob("*.safetensors"))
        result.note(f"Quantised by {engine}'s converter: {size_bytes / 2**20:,.0f} MiB.")
        return
    if not unquantised(workspace, size).exists():
        _repeat_safetensors(workspace, original(workspace, size), unquantised(workspace, size))
    if not (workspace.rehearsing and _NO_GPU.search(ended.stderr.rpartition("Traceback")[2])):
        ending = "\n".join(ended.stderr.splitlines()[-15:])
        raise StageFailed(f"The converter wrote no weights; see the stage's log.\n{ending}")
    result.note("The converter took its flags, configuration and tokenizer, and then needed a GPU.")
    result.skip("The quantising itself.")


def _repeat_safetensors(workspace: Workspace, source: Path, target: Path) -> None:
    from safetensors.torch import load_file, save_file

    layers, draft = large_shape(workspace).layers, target.with_suffix(".draft")
    stored = {n: t for file in source.glob("*.safetensors") for n, t in load_file(file).items()}
    # The index and the list of quantised tensors would describe the one layer.
    stale = shutil.ignore_patterns("*.safetensors*", "quantization_config.json")
    shutil.copytree(source, draft, ignore=stale, dirs_exist_ok=True)
    config = json.loads((source / "config.json").read_text())
    (draft / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
    whole = {new: stored[old].clone() for new, old in repeated(stored, "model.layers.", layers)}
    save_file(whole, draft / "model.safetensors", {"format": "pt"})
    draft.replace(target)


def _repeat_gguf(workspace: Workspace, source: Path, target: Path) -> None:
    sys.path.insert(0, str(workspace.llamacpp_source / "gguf-py"))
    from gguf import GGUFReader, GGUFWriter

    layers = large_shape(workspace).layers
    reader, writer = GGUFReader(source), GGUFWriter(target, "llama")
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            value = layers if name == "llama.block_count" else field.contents()
            writer.add_key_value(name, value, *field.types)
    stored = {tensor.name: tensor for tensor in reader.tensors}
    for new, old in repeated(stored, "blk.", layers):
        writer.add_tensor(new, stored[old].data, raw_dtype=stored[old].tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
