"""Plans for cards that do not exist, and what vLLM and ExLlama themselves make of them.

Each engine is asked about all its cases at once, since importing it is slow.
"""

import json
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from engines.base import Files, Launch
from engines.command_line import CommandLine
from engines.exllama.buffers import ExLlamaBuffers
from engines.fit import Budget, Device, DeviceKind, Fit, Room
from engines.sizing import GIB, MIB
from engines.spec import Spec
from engines.vllm import flags, sizing
from tests.support import real
from tests.support.exllama import NO_GPU, exllama_python


@dataclass(frozen=True)
class Card:
    name: str
    gib: float
    """What the driver shows, which is less than the box says."""
    capability: tuple[int, int]


RTX_3060 = Card("NVIDIA GeForce RTX 3060", 11.63, (8, 6))
RTX_3090 = Card("NVIDIA GeForce RTX 3090", 23.56, (8, 6))
RTX_4090 = Card("NVIDIA GeForce RTX 4090", 23.52, (8, 9))
A100 = Card("NVIDIA A100-SXM4-80GB", 79.25, (8, 0))
H100 = Card("NVIDIA H100 80GB HBM3", 79.19, (9, 0))

_RESERVE_BYTES = 512 * MIB
# What is gone when vLLM looks at free memory: the driver's part, and with several cards NCCL's.
_TAKEN_BYTES = {False: GIB, True: 3 * GIB}


def vllm_launch(folder, info, card, count=1, *, free_gib=None, **settings):
    """A launch on so many empty cards, or `None` if it does not fit."""
    spec = Spec(model="m", variant="v", engine="vllm", weights=str(folder), **settings)
    free_bytes = int((free_gib or card.gib) * GIB) - _RESERVE_BYTES
    devices = (
        Device(f"gpu{n}", DeviceKind.CUDA, int(card.gib * GIB), card.name, None, card.capability)
        for n in range(count)
    )
    host = Room(Device("host", DeviceKind.CPU, 64 * GIB), 60 * GIB)
    fit = sizing.fit(spec, info, Budget(tuple(Room(d, free_bytes) for d in devices), host))
    if not isinstance(fit, Fit):
        return None
    files = Files(weights=Path(folder))
    return Launch(spec=spec, info=info, fit=fit, files=files, log_file=Path(os.devnull))


def ask_vllm(launches):
    """For each, an `error`, or the `least_bytes` of cache and `weights_bytes` on a device."""
    cases = []
    for launch in launches:
        line, device = CommandLine("", launch.spec.args), launch.fit.devices[0]
        flags.fill(line, launch)
        major, minor = device.capability
        card = {"name": device.label, "total_memory": device.total_bytes}
        # A plan for more memory than the card has is only a question about sizes.
        room = max(device.total_bytes, launch.fit.footprint[device.name] + 4 * GIB)
        fits = launch.fit.footprint[device.name] <= device.total_bytes
        taken = _TAKEN_BYTES[len(launch.fit.devices) > 1]
        cases.append(
            {
                "argv": [str(launch.files.weights), *line.words()],
                "card": card | {"major": major, "minor": minor},
                "free_bytes": device.total_bytes - taken if fits else room,
            }
        )
    return _ask(real.vllm_executable().with_name("python"), "vllm_check.py", cases)


def ask_exllama(asked: list[tuple[Path, ExLlamaBuffers]]):
    """For each, an `error`, or its `cache_bytes`, and from V2 its `scratch_bytes`."""
    cases = []
    for folder, buffers in asked:
        _add_image_settings(folder)
        cases.append(
            {
                "engine": "exllamav3" if buffers.v3 else "exllamav2",
                "folder": str(folder),
                "tokens": buffers.tokens,
                "kv_cache": buffers.rung.cache_type,
                "slots": buffers.rung.slots,
                "draft_tokens": buffers.draft_tokens,
            }
        )
    return _ask(exllama_python(), "exllama_check.py", cases)


def _add_image_settings(folder):
    """ExLlama reads these for a model that can see. No value here bears on the cache."""
    is_gemma = "gemma" in json.loads((folder / "config.json").read_text())["model_type"]
    settings = {
        "image_processor_type": "Gemma3ImageProcessor" if is_gemma else "Qwen2VLImageProcessorFast",
        "size": dict.fromkeys(["shortest_edge", "longest_edge", "height", "width"], 896),
        "rescale_factor": 1 / 255,
        **dict.fromkeys(["image_mean", "image_std"], (0.5, 0.5, 0.5)),
        **dict.fromkeys(["do_convert_rgb", "do_rescale", "do_normalize"], True),
        **dict.fromkeys(["resample", "merge_size", "temporal_patch_size"], 2),
        **dict.fromkeys(["patch_size", "max_soft_tokens", "pooling_kernel_size"], 16),
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))


def _ask(python, script, cases):
    with tempfile.TemporaryDirectory() as scratch:
        asked, answered = Path(scratch, "cases.json"), Path(scratch, "results.json")
        asked.write_text(json.dumps(cases))
        env = {"HF_HUB_OFFLINE": "1", "VLLM_CACHE_ROOT": scratch, "VLLM_NO_USAGE_STATS": "1"}
        env = {**os.environ, **env, "OMP_NUM_THREADS": "1", "VLLM_LOGGING_LEVEL": "ERROR"}
        command = [python, NO_GPU / script, asked, answered]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(answered.read_text())
