"""What a log may hold of text that could quote a request: only words that are written here.

An engine's output, its error replies and an exception's message can each quote a prompt, a schema
or an answer, in any form. So nothing is ever cut out of such text. It is replaced whole, by the
names of the known signs of trouble that it shows.
"""

import builtins
import os
import re

SWITCH = "GEARSHIFT_REDACT"

OUT_OF_MEMORY = re.compile(
    # In the words of torch and C++, then of llama.cpp, vLLM and ExLlama.
    r"out of memory|OutOfMemory|\bMemoryError|bad_alloc|(Cannot|can't) allocate memory"
    r"|cudaMalloc failed|(failed|unable) to allocate|OutOfDeviceMemory"
    r"|Free memory on device|No available memory for the cache|To serve at least one request"
    r"|Error in memory profiling|maximum number of tokens that can be stored in KV cache"
    r"|Available memory on node|Insufficient VRAM",
    re.I,
)
_PHRASES = (
    *("CUDA error", "ROCm error", "HIP error", "NCCL error", "CUBLAS_STATUS", "ErrorDeviceLost"),
    *("illegal memory access", "misaligned address", "device-side assert", "no kernel image"),
    *("unspecified launch failure", "launch timed out", "uncorrectable ECC error"),
    *("GGML_ASSERT", "Segmentation fault", "Illegal instruction", "terminate called"),
    *("Context size has been exceeded", "Failed to parse", "failed to parse grammar"),
    *("EngineDeadError", "No space left on device", "Too many open files"),
    *(name for name in dir(builtins) if name.endswith("Error")),
)
_SIGN = re.compile(rf"\b(?:{'|'.join(_PHRASES)})(?![a-z])")


def is_on() -> bool:
    return os.environ.get(SWITCH, "").lower() not in ("off", "0", "false", "no")


def signs(text: str) -> list[str]:
    memory = ["out of memory"] if OUT_OF_MEMORY.search(text) else []
    return list(dict.fromkeys([*_SIGN.findall(text), *memory]))


def redacted(summary: str, text: str) -> str:
    """A sentence for a log. `summary` is in our own words, and `text` may be anything."""
    if not is_on():
        return f"{summary}: {text}"
    found = signs(text)
    return f"{summary} ({', '.join(found)})." if found else f"{summary}."
