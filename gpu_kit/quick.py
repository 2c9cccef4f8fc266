"""A quick rehearsal's compiler launcher: `quick.py JOURNAL ENGINE COMPILER ARGS...`.

Nothing is optimised. CUDA files outside the sample are checked for syntax, and get no device code.
Of ExLlamaV3, which is too large even for that, files outside the sample are left out.
"""

import os
import re
import subprocess
import sys
from enum import StrEnum
from pathlib import Path

# One file of each kind: every library's headers, tensor-core PTX, and the Python bindings.
SAMPLES = {
    "exllamav2": r"/(h_gemm|q_matrix|quantize|unit_exl2_1a)\.cu$",
    "llamacpp": r"/(ggml-cuda|argsort|mmq-instance-q8_0|fattn-mma-f16-\S+1_8-ncols2_4)\.cu$",
    "exllamav3": (
        r"/(bindings|cuda_drv|hgemm|gumbel|all_reduce|exl3_gemm|exl3_comp_unit_4_cb2"
        r"|quantize_tiles_inst_k4)\.(cu|cpp)$"
    ),
}
_TORCH = "#include <torch/extension.h>"


class Depth(StrEnum):
    HOST = "compiled as C or C++"
    DEVICE = "compiled with device code"
    SYNTAX = "compiled with their device code only checked for syntax"
    NONE = "left out"


def depth_of(engine: str, source: str) -> Depth:
    sampled = re.search(SAMPLES[engine], source)
    if engine == "exllamav3" and not sampled:
        return Depth.NONE
    if not source.endswith(".cu"):
        return Depth.HOST
    # CMake's own test programs must be real, for it to learn about the compiler.
    return Depth.DEVICE if sampled or "CMake" in source else Depth.SYNTAX


def _main(journal: str, engine: str, compiler: str, *args: str) -> None:
    source = next((arg for arg in args if arg.endswith((".c", ".cpp", ".cu"))), None)
    # nvcc hands its own temporary files to the host compiler, which is this launcher again.
    if source is None or "-c" not in args or "tmpxft" in source:
        os.execv(compiler, [compiler, *args])
    depth = depth_of(engine, source)
    if "CMake" not in source:
        with Path(journal).open("a") as file:
            print(depth.name, source, file=file)
    if depth is Depth.NONE:
        empty = Path(journal).with_name("empty.cpp")
        if not empty.exists():
            empty.touch()
        args = tuple(str(empty) if arg == source else arg for arg in args)
    flags = ["-O0"]
    if source.endswith(".cu"):
        args = tuple(arg for arg in args if not re.fullmatch(r"-O\w+|-lineinfo", arg))
        flags += ["-fdevice-syntax-only" if depth is Depth.SYNTAX else "--Ofast-compile=max"]
    elif engine == "exllamav2" and Path(source).read_text().lstrip().startswith(_TORCH):
        flags += _precompiled([compiler, *args, *flags], source, Path(journal).parent)
    os.execv(compiler, [compiler, *args, *flags])


def _precompiled(command: list[str], source: str, folder: Path) -> list[str]:
    """torch's header is most of the work of each file that begins with it, so it is done once."""
    header = folder / "torch" / "extension.h"
    target, draft = header.with_suffix(".h.gch"), header.with_name(str(os.getpid()))
    if not target.exists():
        header.parent.mkdir(exist_ok=True)
        header.write_text("#include_next <torch/extension.h>\n")
        changes = {source: str(header), command[command.index("-o") + 1]: str(draft)}
        subprocess.run([changes.get(word, word) for word in command], check=True)
        draft.replace(target)
    return [f"-I{folder}"]


if __name__ == "__main__":
    _main(*sys.argv[1:])
