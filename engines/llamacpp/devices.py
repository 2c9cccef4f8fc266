"""Keeps llama-server to the GPUs that it was given.

CUDA and ROCm heed the variables that hide a card. Vulkan heeds none of them, numbers the cards in
an order of its own, and is part of most builds for Linux.
"""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

from engines.base import Launch
from engines.command_line import CommandLine, output_of
from engines.errors import StartFailed
from engines.fit import Device, DeviceKind
from engines.process import device_variables

_NO_VULKAN = {"GGML_DISABLE_VULKAN": "1"}
_OWN_BACKEND = {DeviceKind.CUDA: "CUDA", DeviceKind.ROCM: "ROCm"}
_VENDOR = {DeviceKind.CUDA: "NVIDIA|GeForce|Quadro|Tesla", DeviceKind.ROCM: "AMD|Radeon|RADV"}
_LISTED = re.compile(r"^ +(\w+\d): (.*)", re.M)
_ADDRESSED = re.compile(r"using device (Vulkan\d+) .*\((\w{4}:\w\w:\w\w\.\w)\)")


async def confine(
    program: Path, line: CommandLine, launch: Launch
) -> tuple[list[str], dict[str, str]]:
    """Add `--device`. Returns llama.cpp's names for the fit's devices, and variables to set."""
    devices = launch.fit.devices
    kind = devices[0].kind
    if line.is_given("--device") or not line.offers("--list-devices"):
        return [], {}
    if kind not in _OWN_BACKEND:
        return [], dict(_NO_VULKAN)
    argv = [str(program), "--list-devices"]
    listed = dict(_LISTED.findall(await output_of(argv, launch, device_variables(devices))))
    own = [name for name in listed if name.startswith(_OWN_BACKEND[kind])]
    vulkan = [n for n in listed if n.startswith("Vulkan") and re.search(_VENDOR[kind], listed[n])]
    if own or not vulkan:
        names, env = own[: len(devices)], dict(_NO_VULKAN)
    else:
        addresses = await _addresses(program, launch) if len(vulkan) > 1 else {}
        names, env = [_vulkan_name(device, vulkan, addresses) for device in devices], {}
    if names:
        line.require("--device", ",".join(names))
    return names, env


async def _addresses(program: Path, launch: Launch) -> dict[str, str]:
    """Vulkan's names by PCI address. Only a load prints them, so one is made to fail early."""
    doomed = ["--override-kv", "tokenizer.ggml.model=str:none-such", "--fit", "off"]
    argv = [str(program), "--model", str(launch.files.weights), "--verbosity", "4", *doomed]
    with TemporaryDirectory(dir="/tmp") as private:
        log = await output_of([*argv, "--host", f"{private}/s.sock"], launch, failing=True)
    return {address: name for name, address in _ADDRESSED.findall(log)}


def _vulkan_name(device: Device, vendors_cards: list[str], addresses: dict[str, str]) -> str:
    if name := addresses.get(device.pci_address):
        return name
    number = 0 if len(vendors_cards) == 1 else int(device.selector or 0)
    if (addresses and device.pci_address) or number >= len(vendors_cards):
        raise StartFailed(
            f"Vulkan does not show {device.name} ({device.label}). Check `vulkaninfo --summary`, "
            "or name llama.cpp's device in `args`: [--device, Vulkan0]."
        )
    return vendors_cards[number]
