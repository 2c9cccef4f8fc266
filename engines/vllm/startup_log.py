"""Where vLLM really put the weights, from what it prints as it loads them."""

import re

from engines.base import Launch, Loaded
from engines.fit import DeviceKind
from engines.sizing import GIB, format_bytes

_CACHE = re.compile(
    r"(?:Available KV cache memory:|reserved|Explicitly set \() ?([\d.]+)"
    r"(?: GiB$| GiB memory for KV|/[\d.]+\) GiB for KV)",
    re.M,
)
_OFFLOAD = re.compile(r"'cpu_offload_gb': ([\d.]+)|\bcpu_offload_gb=([\d.]+)")


def read_startup_log(log: str, launch: Launch) -> Loaded:
    """`buffers` is left empty: vLLM never prints its activations, so a sum would be low."""
    fit = launch.fit
    cache = _CACHE.search(log)
    kv_bytes = round(float(cache[1]) * GIB) * len(fit.devices) if cache else None
    if fit.devices[0].kind is DeviceKind.CPU:
        return Loaded(kv_bytes=kv_bytes, spilled_bytes=0)
    if "device_config=cpu" in log:
        step = "Remove the variant's `executable`, and run" if launch.spec.executable else "Run"
        warning = f"This vLLM is a CPU build, and uses no GPU. {step} `gearshift install vllm`."
        return Loaded(kv_bytes=kv_bytes, spilled_bytes=fit.weights_bytes, warnings=(warning,))
    offload = _OFFLOAD.search(log)
    each_bytes = round(float(offload[1] or offload[2]) * GIB) if offload else 0
    if spilled := min(each_bytes * len(fit.devices), fit.weights_bytes):
        warning = f"--cpu-offload-gb leaves up to {format_bytes(spilled)} of weights in RAM."
        return Loaded(kv_bytes=kv_bytes, spilled_bytes=spilled, warnings=(warning,))
    return Loaded(kv_bytes=kv_bytes, spilled_bytes=0)
