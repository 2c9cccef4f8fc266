"""The environment that an engine starts in."""

import os
import re
from collections.abc import Collection, Sequence

from engines.fit import Device, DeviceKind

# Credentials, and what systemd meant for the gateway alone. A variant's `env` can pass any on.
_PRIVATE = re.compile(
    r"(^|_)((API)?KEYS?|TOKEN|SECRET|PASSWORD)(_|$)|^(NOTIFY_SOCKET$|WATCHDOG_|LISTEN_)", re.I
)
_NO_STATISTICS = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
}


def inherited_variables(withheld: Collection[str] = ()) -> dict[str, str]:
    """The gateway's environment without its secrets, and without the variables named."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if name not in withheld and not _PRIVATE.search(name)
    }
    # Python buffers what it writes to a pipe, and a killed engine's last words would be lost.
    return variables | _NO_STATISTICS | {"PYTHONUNBUFFERED": "1"}


def device_variables(devices: Sequence[Device]) -> dict[str, str]:
    """What confines an engine to these devices, and numbers them in this order."""
    if not devices:
        return {}
    if all(device.kind is DeviceKind.CPU for device in devices):
        return {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    variables = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    selectors = [device.selector for device in devices if device.selector is not None]
    # A declared device not named `gpuN` has no selector; across nodes, Ray hands out the GPUs.
    if len(selectors) == len(devices) and len({device.node for device in devices}) == 1:
        vendor = "HIP" if devices[0].kind is DeviceKind.ROCM else "CUDA"
        variables[f"{vendor}_VISIBLE_DEVICES"] = ",".join(selectors)
    return variables
