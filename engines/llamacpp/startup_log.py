"""Where llama.cpp really put the weights, from what it prints as it loads them."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import TypeAlias

from engines.base import Loaded
from engines.fit import DeviceKind, Fit
from engines.model_info import ModelInfo
from engines.sizing import MIB, format_bytes

_MODEL_BEGINS = "loaded meta data with"
_BUFFER = re.compile(r"(\S+) +(model|KV|RS|compute|output|LoRA) buffer size = +([\d.]+) MiB")
_SLACK = 0.02  # Of the weights: padding, and tensors that llama.cpp does not load.

_Buffers: TypeAlias = Counter[tuple[str, str]]
"""Bytes by device name and kind of buffer."""


def read_startup_log(log: str, info: ModelInfo, fit: Fit, names: Sequence[str] = ()) -> Loaded:
    """It reads the buffer sizes: "offloaded 49/49 layers" is printed even with no GPU.

    `names` are llama.cpp's for the fit's devices, if it was told which to use.
    """
    gpus = [device.name for device in fit.devices if device.kind is not DeviceKind.CPU]
    host = f"{fit.devices[0].node}/host".lstrip("/")
    sections = [_buffers(text, gpus, host, names) for text in log.split(_MODEL_BEGINS)]
    # `--fit` first tries models that have no weights. The real one follows, then any draft.
    models = [found for found in sections if _by_device(found, "model").total()]
    if not models:
        return Loaded()
    everything: _Buffers = sum(models, Counter())

    weights = _by_device(models[0], "model")
    in_ram = weights.pop(host, 0)
    # Each measure can overstate: a mapping spans tensors that were copied out, and the headers
    # count tensors that are never loaded.
    missing = info.layer_bytes + info.output_bytes - weights.total()
    spilled = min(in_ram - info.embedding_bytes, missing) if weights else missing
    slack = _SLACK * info.weights_bytes
    spilled = spilled if gpus and spilled > slack else 0

    warnings: tuple[str, ...] = ()
    if gpus and not weights and fit.options.get("gpu_layers") != 0:
        warnings = (
            "llama.cpp found no GPU, and runs wholly on the CPU. Check the driver, and that this "
            "llama-server was built for the GPU (`llama-server --list-devices`).",
        )
    elif spilled > fit.spilled_bytes + slack:
        warnings = (
            f"llama.cpp left {format_bytes(spilled)} of weights in RAM, where "
            f"{format_bytes(fit.spilled_bytes)} was planned.",
        )
    return Loaded(
        buffers=dict(_by_device(everything)),
        kv_bytes=_by_device(everything, "KV", "RS").total(),
        spilled_bytes=spilled,
        warnings=warnings,
    )


def _buffers(text: str, gpus: list[str], host: str, names: Sequence[str]) -> _Buffers:
    found: _Buffers = Counter()
    for backend, kind, mib in _BUFFER.findall(text):
        device = gpus[names.index(backend)] if backend in names else _device(backend, gpus, host)
        key, size = (device, kind), round(float(mib) * MIB)
        # A compute buffer is printed again whenever it is reserved anew; the others add up.
        found[key] = max(found[key], size) if kind == "compute" else found[key] + size
    return found


def _device(backend: str, gpus: list[str], host: str) -> str:
    """The engine sees only the GPUs that it was given, and numbers them from 0."""
    if not gpus or backend.startswith(("CPU", "AMX", "BLAS")) or backend.endswith("_Host"):
        return host
    number = re.search(r"\d+", backend)
    return gpus[min(int(number[0]) if number else 0, len(gpus) - 1)]


def _by_device(buffers: _Buffers, *kinds: str) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for (device, kind), size in buffers.items():
        if size and (kind in kinds or not kinds):
            sizes[device] += size
    return sizes
