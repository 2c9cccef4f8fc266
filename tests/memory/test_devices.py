import os
import platform
import subprocess
import sys
from contextlib import ExitStack, closing
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from engines.fit import DeviceKind
from engines.sizing import GIB, MIB
from gateway.memory import drivers
from gateway.memory.devices import Devices
from gateway.memory.drivers import UnifiedDevice
from gateway.scheduling.types import MemoryReading
from tests.support.gateway import eventually
from tests.support.nvml import StandInCards

RESERVE = 512 * MIB


@pytest.fixture
def root(tmp_path):
    """Stands for the folder that holds /sys and /proc. Call it to put files there."""

    def root(files=None):
        for name, content in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        return tmp_path

    return root


@pytest.fixture
def find(root, monkeypatch):
    """On a machine with 64 GiB of RAM, 48 of them free, and no NVIDIA card unless one is added."""
    ram = SimpleNamespace(total=64 * GIB, available=48 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: ram)
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.delenv("HIP_VISIBLE_DEVICES")
    with ExitStack() as stack:
        yield lambda **declared: stack.enter_context(closing(Devices(declared, root())))


@pytest.fixture
def cards(find, tmp_path, monkeypatch):
    cards = StandInCards(tmp_path / "nvml", [24 * GIB, 12 * GIB])
    cards.attach(monkeypatch)
    return cards


def test_free_memory_follows_other_programs(cards, find):
    devices = find()
    assert list(devices.all) == ["gpu0", "gpu1", "host"]
    assert devices.all["gpu0"].label == "Stand-in GPU 0"
    cards.set(0, others=10 * GIB)
    usable = 24 * GIB - RESERVE
    assert devices.read()["gpu0"] == MemoryReading(usable, usable - 10 * GIB, usable)
    assert devices.problems == []


def test_gpus_are_numbered_in_pci_order(cards, find):
    cards.set(0, bus=0x81)
    assert find().all["gpu0"].total_bytes == 12 * GIB


@pytest.mark.parametrize(
    ("visible", "sizes", "problems"),
    [("1", [12], 0), ("1, 0", [24, 12], 0), ("GPU-b", [12], 0), ("-1", [], 0), ("0,7,1", [24], 1)],
)
def test_cuda_visible_devices_is_honoured(cards, find, monkeypatch, visible, sizes, problems):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    devices = find()
    *gpus, _ = devices.all.values()
    assert [gpu.total_bytes // GIB for gpu in gpus] == sizes
    assert all(gpu.selector.isdecimal() for gpu in gpus)
    assert len(devices.problems) == problems


def test_a_cap_is_used_with_no_further_reserve(cards, find):
    assert find(gpu0=22 * GIB).read()["gpu0"] == MemoryReading(22 * GIB, 24 * GIB, 24 * GIB)


def test_a_cap_above_the_hardware_is_reported_and_not_believed(cards, find):
    devices = find(gpu1=24 * GIB)
    assert devices.read()["gpu1"].capacity_bytes == 12 * GIB
    assert "gpu1 has only 12.0 GiB" in devices.problems[0]


def test_a_declared_device_has_no_reading(find):
    assert find(gpu0=8 * GIB).read()["gpu0"] == MemoryReading(8 * GIB, None, 8 * GIB)


def test_a_declared_device_with_a_strange_name_is_reported(find):
    assert "`devices.ram` is taken for a GPU" in find(ram=8 * GIB).problems[0]


def test_a_failed_driver_is_not_taken_for_no_gpu(cards, find):
    cards.break_driver(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
    (problem,) = find().problems
    assert "version mismatch" in problem
    assert "restart the machine" in problem


def test_a_missing_driver_is_a_problem_only_beside_a_card(cards, find, root):
    cards.break_driver(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    assert find().problems == []
    card = "sys/bus/pci/devices/0000:01:00.0"
    root({f"{card}/vendor": "0x10de", f"{card}/class": "0x030000"})
    assert "Install the driver" in find().problems[0]


def test_a_gpu_that_is_lost_and_returns_is_reported_meanwhile(cards, find):
    devices = find()
    cards.set(1, memory_error=pynvml.NVML_ERROR_GPU_IS_LOST)
    assert devices.read()["gpu1"].free_bytes is None
    assert "GPU 1 no longer answers" in devices.problems[0]
    assert list(find().all) == ["gpu0", "host"]
    cards.set(1, memory_error=0)
    assert devices.read()["gpu1"].free_bytes
    assert devices.problems == []


def test_a_gpu_without_memory_of_its_own_reads_the_hosts(cards, find):
    cards.set(0, memory_error=pynvml.NVML_ERROR_NOT_SUPPORTED)
    devices = find()
    assert isinstance(devices.all["gpu0"], UnifiedDevice)
    assert devices.read()["gpu0"].free_bytes == 48 * GIB - RESERVE


def test_usage_covers_descendants_where_the_driver_can_tell(cards, find):
    devices = find()
    command = cards.holding(3 * GIB, [sys.executable, "-c", "input()"], index=1)
    with subprocess.Popen(command, stdin=subprocess.PIPE) as child:
        try:
            assert eventually(lambda: devices.usage(os.getpid()).get("gpu1")) == 3 * GIB
            assert set(devices.usage(child.pid)) == {"gpu1", "host"}
            cards.set(1, **{str(child.pid): 2**64 - 1})  # NVML's "not available", as under WSL2
            assert set(devices.usage(child.pid)) == {"host"}
            cards.set(1, process_error=pynvml.NVML_ERROR_NOT_SUPPORTED)
            assert set(devices.usage(child.pid)) == {"host"}
        finally:
            child.kill()
    assert devices.usage(child.pid) == {}


def amd_cards(root, *cards):
    for index, (address, total_gib) in enumerate(cards):
        folder = f"sys/devices/{address}"
        root({f"{folder}/mem_info_vram_total": total_gib * GIB})
        root({f"{folder}/mem_info_vram_used": GIB})
        link = root() / f"sys/class/drm/card{index}/device"
        link.parent.mkdir(parents=True)
        link.symlink_to(root() / folder)


def test_amd_cards_are_read_from_sysfs_and_integrated_graphics_left_out(find, root, monkeypatch):
    amd_cards(root, ("0000:0c:00.0", 16), ("0000:03:00.0", 24), ("0000:05:00.0", 2))
    devices = find()
    first, second, _ = devices.all.values()
    assert (first.kind, first.total_bytes, first.selector) == (DeviceKind.ROCM, 24 * GIB, "0")
    assert (second.total_bytes, second.selector) == (16 * GIB, "2")
    assert devices.read()["gpu0"].free_bytes == 23 * GIB - RESERVE
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "2")
    assert find().all["gpu0"].total_bytes == 16 * GIB


@pytest.mark.parametrize(("wired_limit", "gib"), [("0", 48), ("57344", 56)])
def test_apple_silicon_offers_what_metal_may_wire(find, monkeypatch, wired_limit, gib):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(drivers, "_sysctl", {"iogpu.wired_limit_mb": wired_limit}.get)
    gpu = find().all["gpu0"]
    assert (type(gpu), gpu.kind, gpu.total_bytes) == (UnifiedDevice, DeviceKind.METAL, gib * GIB)


def test_host_is_the_whole_machine_without_a_limit(find):
    assert find().read() == {"host": MemoryReading(63 * GIB, 47 * GIB, 63 * GIB)}


def test_a_limit_on_any_enclosing_control_group_counts(find, root):
    root(
        {
            "proc/self/cgroup": "0::/system.slice/gearshift.service",
            "sys/fs/cgroup/system.slice/gearshift.service/memory.max": "max",
            "sys/fs/cgroup/system.slice/memory.max": 16 * GIB,
            "sys/fs/cgroup/system.slice/memory.current": 10 * GIB,
            "sys/fs/cgroup/system.slice/memory.stat": f"anon 1\ninactive_file {4 * GIB}",
        }
    )
    assert find().read()["host"] == MemoryReading(15 * GIB, 9 * GIB, 15 * GIB)


def test_a_container_under_the_older_control_groups_sees_its_limit(find, root):
    root(
        {
            "proc/self/cgroup": "5:cpu:/docker/1\n4:memory:/docker/1",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 12 * GIB,
            "sys/fs/cgroup/memory/memory.usage_in_bytes": 3 * GIB,
            "sys/fs/cgroup/memory/memory.stat": f"total_active_file {GIB}",
        }
    )
    assert find().read()["host"] == MemoryReading(11 * GIB, 9 * GIB, 11 * GIB)
