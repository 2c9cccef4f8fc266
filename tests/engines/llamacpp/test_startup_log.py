"""The logs here are made up, in llama.cpp's format: none of this has met a GPU."""

from engines.base import Loaded
from engines.fit import Device, DeviceKind, Fit
from engines.llamacpp.startup_log import read_startup_log
from engines.model_info import Format, Layer, ModelInfo
from engines.sizing import MIB
from engines.spec import Task

INFO = ModelInfo(
    identity="",
    format=Format.GGUF,
    precision="",
    architecture="llama",
    task=Task.CHAT,
    trained_context=1,
    weights_bytes=4300 * MIB,
    layers=(Layer(3700 * MIB),),
    embedding_bytes=300 * MIB,
)


def placed(*models, gpus=("gpu0",), spilled_mib=0):
    log = "".join(
        "llama_model_loader: loaded meta data with 30 key-value pairs\n"
        "load_tensors: offloaded 33/33 layers to GPU\n"
        + "".join(f"I load: {what:>22} buffer size = {mib:9.2f} MiB\n" for what, mib in buffers)
        for buffers in models
    )
    devices = tuple(Device(name, DeviceKind.CUDA, 1) for name in gpus)
    fit = Fit(devices=devices, footprint={}, context=1, slots=1, spilled_bytes=spilled_mib * MIB)
    return read_startup_log(log, INFO, fit)


def in_mib(sizes):
    return {name: size // MIB for name, size in sizes.items()}


def test_buffers_are_summed_by_device_with_the_draft_and_without_a_dry_run():
    dry_run = [("CUDA0 model", 0), ("CUDA0 compute", 999)]
    model = [("CPU_Mapped model", 300), ("CUDA0 model", 2500), ("CUDA1 model", 1500)]
    model += [("CUDA0 KV", 40), ("CUDA0 KV", 8), ("CUDA1 RS", 2)]
    model += [("CUDA0 compute", 100), ("CUDA0 compute", 100), ("CUDA_Host compute", 10)]
    draft = [("CUDA0 model", 200), ("CUDA0 KV", 5)]
    loaded = placed(dry_run, model, draft, gpus=("far/gpu2", "far/gpu0"))
    assert in_mib(loaded.buffers) == {"far/host": 310, "far/gpu2": 2853, "far/gpu0": 1502}
    assert (loaded.kv_bytes, loaded.spilled_bytes, loaded.warnings) == (55 * MIB, 0, ())


def test_a_spill_is_measured_and_is_a_warning_only_if_it_was_not_planned():
    model = [("CPU_Mapped model", 4300), ("CUDA0 model", 1000)]  # The mapping spans the file.
    assert placed(model).spilled_bytes == 3000 * MIB
    assert "in RAM" in placed(model).warnings[0]
    assert placed(model, spilled_mib=2990).warnings == ()


def test_a_build_that_found_no_gpu_is_caught():
    loaded = placed([("CPU_Mapped model", 4300), ("CPU KV", 50)])
    assert "found no GPU" in loaded.warnings[0]
    assert (loaded.spilled_bytes, in_mib(loaded.buffers)) == (4000 * MIB, {"host": 4350})


def test_metal_is_a_gpu():
    assert placed([("CPU_Mapped model", 300), ("Metal_Mapped model", 4300)]).spilled_bytes == 0


def test_a_silent_build_reports_nothing():
    assert placed() == Loaded()
