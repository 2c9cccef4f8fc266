import ctypes
import os
import shutil
import subprocess
from contextlib import closing

import pytest

from engines.fit import DeviceKind
from engines.sizing import GIB, MIB
from gateway.memory.devices import Devices

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU"),
]


@pytest.fixture
def devices():
    with closing(Devices({})) as devices:
        yield devices


def test_every_gpu_agrees_with_nvidia_smi(devices):
    gpus = [device for device in devices.all.values() if device.kind is DeviceKind.CUDA]
    assert gpus
    assert devices.problems == []
    for gpu in gpus:
        query = ["--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
        line = subprocess.check_output(["nvidia-smi", "-i", gpu.selector, *query], text=True)
        name, total_mib = line.rsplit(",", 1)
        assert (gpu.label, gpu.total_bytes // MIB) == (name, pytest.approx(int(total_mib), abs=1))


def test_an_allocation_shows_in_the_readings(devices, monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", devices.all["gpu0"].selector)
    cuda, context, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    assert cuda.cuInit(0) == cuda.cuCtxCreate_v2(ctypes.byref(context), 0, 0) == 0
    try:
        before = devices.read()["gpu0"].free_bytes
        assert cuda.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(GIB)) == 0
        assert before - devices.read()["gpu0"].free_bytes == pytest.approx(GIB, rel=0.1)
        # In a container or under WSL2 the driver does not tell by process.
        assert devices.usage(os.getpid()).get("gpu0", GIB) >= GIB
    finally:
        cuda.cuCtxDestroy_v2(context)
