"""Asks the ExLlama libraries what their caches and scratch take, with no weights and no GPU.

Run by their Python: `exllama_check.py CASES.json RESULTS.json`.
"""

import json
import sys
import traceback
from importlib import import_module
from pathlib import Path

from cpu_kernels import Extension, pretend_gpus

Extension("exllamav2_ext")
Extension("exllamav3_ext")
v2, v3 = import_module("exllamav2"), import_module("exllamav3")
import_module("exllamav3.util.misc")._has_primary_context = lambda _: False
pretend_gpus()

BITS = {"q8": (8, 8), "q6": (8, 4), "q4": (4, 4)}


def exllamav2(folder, tokens, kv_cache, **_):
    config = v2.ExLlamaV2Config()
    config.model_dir = folder
    config.prepare(no_tensors=True)
    config.max_output_len = 16
    model = v2.ExLlamaV2(config)
    kind = "ExLlamaV2Cache" + ("" if kv_cache == "fp16" else f"_{kv_cache.upper()}")
    cache = getattr(v2, kind)(model, max_seq_len=tokens, lazy=True)
    model.cache_map = dict.fromkeys(range(config.num_hidden_layers), "meta")
    cache.update_cache_tensors()
    buffers = [tensor for pair in getattr(cache, "temp_tensors", {}).values() for tensor in pair]
    return {
        "cache_bytes": sum(tensor.nbytes for tensor in cache.all_tensors()),
        "scratch_bytes": max(module.scratch_space_fixed() for module in model.modules)
        + sum(tensor.nbytes for tensor in buffers),
    }


def exllamav3(folder, tokens, kv_cache, slots, draft_tokens):
    model = v3.Model.from_config(v3.Config.from_directory(folder))
    precision = {}
    if bits := BITS.get(kv_cache):
        precision = {"layer_type": v3.CacheLayer_quant, "k_bits": bits[0], "v_bits": bits[1]}
    cache = v3.Cache(model, tokens, max_batch_size=slots, max_history=draft_tokens, **precision)
    layers = [*cache.layers.values(), *cache.recurrent_layers.values()]
    return {"cache_bytes": int(sum(layer.storage_size() for layer in layers))}


results = []
for case in json.loads(Path(sys.argv[1]).read_text()):
    try:
        results.append({"exllamav2": exllamav2, "exllamav3": exllamav3}[case.pop("engine")](**case))
    except Exception:
        results.append({"error": traceback.format_exc()})
Path(sys.argv[2]).write_text(json.dumps(results))
