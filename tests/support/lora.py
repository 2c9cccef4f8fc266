"""A tiny LoRA adapter for SmolLM2-135M, of noise loud enough to change any answer."""

import json
import random
import struct

from tests.support import real

RANK, WIDTH = 8, 576


def noisy_adapter(folder, seed=0):
    folder.mkdir(exist_ok=True)
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": str(real.smol_folder()),
        "target_modules": ["o_proj"],
        "r": RANK,
        "lora_alpha": RANK,
    }
    (folder / "adapter_config.json").write_text(json.dumps(config))
    size, noise = 4 * RANK * WIDTH, random.Random(seed)
    tensors = {
        f"base_model.model.model.layers.0.self_attn.o_proj.lora_{half}.weight": {
            "dtype": "F32",
            "shape": shape,
            "data_offsets": [index * size, (index + 1) * size],
        }
        for index, (half, shape) in enumerate({"A": [RANK, WIDTH], "B": [WIDTH, RANK]}.items())
    }
    header = json.dumps(tensors).encode()
    values = b"".join(struct.pack("<f", noise.gauss(0, 3)) for _ in range(2 * RANK * WIDTH))
    content = struct.pack("<Q", len(header)) + header + values
    (folder / "adapter_model.safetensors").write_bytes(content)
    return folder
