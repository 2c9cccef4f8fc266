from dataclasses import replace

import pytest

from engines.command_line import CommandLine
from engines.errors import StartFailed
from engines.fit import Device, DeviceKind
from engines.llamacpp.devices import confine
from engines.llamacpp.startup_log import read_startup_log
from tests.support import real
from tests.support.launching import launch_of

RADEON = "AMD Radeon RX 7900 XTX (RADV NAVI31)"
GEFORCE = "NVIDIA GeForce RTX 3090"
NO_VULKAN = {"GGML_DISABLE_VULKAN": "1"}


def card(number, kind):
    return Device(f"gpu{number}", kind, 24 << 30, "", str(number), None, f"0000:0{number}:00.0")


@pytest.fixture
def confined(tmp_path):
    async def run(devices, listed, buses=(), args=()):
        listing = [f"  {name}: {label} (24560 MiB, 24000 MiB free)" for name, label in listed]
        loading = [
            f"I llama_prepare_model_devices: using device {name} ({label}) (0000:0{bus}:00.0) - 9"
            for (name, label), bus in zip(listed, buses, strict=False)
        ]
        (tmp_path / "--list-devices").write_text("\n".join(["Available devices:", *listing, ""]))
        (tmp_path / "--model").write_text("\n".join([*loading, ""]))
        (program := tmp_path / "llama-server").write_text(f"#!/bin/sh\ncat '{tmp_path}'/$1\n")
        program.chmod(0o755)
        launch = launch_of(real.llamacpp_variant(), tmp_path, gpus=1)
        launch = replace(launch, fit=replace(launch.fit, devices=tuple(devices)))
        line = CommandLine("", args)
        _, env = await confine(program, line, launch)
        return line.words(), env

    return run


async def test_with_cuda_vulkan_is_kept_out(confined):
    listed = [("CUDA0", GEFORCE), ("Vulkan0", GEFORCE), ("Vulkan1", GEFORCE)]
    assert await confined([card(1, DeviceKind.CUDA)], listed) == (["--device", "CUDA0"], NO_VULKAN)


async def test_with_vulkan_a_card_is_found_by_its_maker(confined):
    listed = [("CUDA0", GEFORCE), ("Vulkan0", GEFORCE), ("Vulkan1", RADEON)]
    assert await confined([card(0, DeviceKind.ROCM)], listed) == (["--device", "Vulkan1"], {})


async def test_two_alike_are_told_apart_by_their_addresses(confined):
    listed = [("Vulkan0", RADEON), ("Vulkan1", RADEON)]
    words, _ = await confined([card(0, DeviceKind.ROCM)], listed, buses=[1, 0])
    assert words == ["--device", "Vulkan1"]
    with pytest.raises(StartFailed, match="Vulkan does not show gpu2"):
        await confined([card(2, DeviceKind.ROCM)], listed, buses=[1, 0])


async def test_the_users_choice_stands(confined):
    args = ["--device", "Vulkan0"]
    assert await confined([card(0, DeviceKind.CUDA)], [("CUDA0", GEFORCE)], args=args) == (args, {})


def test_a_buffer_is_booked_to_the_card_that_has_it(tmp_path):
    launch = launch_of(real.llamacpp_variant(), tmp_path, gpus=2)
    log = "Vulkan2 model buffer size = 100.00 MiB\nVulkan0 model buffer size = 50.00 MiB"
    loaded = read_startup_log(log, launch.info, launch.fit, ["Vulkan2", "Vulkan0"])
    assert loaded.buffers == {"gpu0": 100 << 20, "gpu1": 50 << 20}
