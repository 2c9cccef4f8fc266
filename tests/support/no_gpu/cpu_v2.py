"""ExLlamaV2 on the CPU. STAND_IN_NO_FLASH takes flash-attn away, and STAND_IN_FULL the memory."""

import os
from importlib import import_module
from types import SimpleNamespace

import cpu_llama
from cpu_kernels import Extension, bind, pretend_gpus

Extension("exllamav2_ext")
library = import_module("exllamav2")
generator = import_module("exllamav2.generator")
library.attn.has_flash_attn_with_paged = "STAND_IN_NO_FLASH" not in os.environ
pretend_gpus()


def load_autosplit(model, cache, **_):
    if "STAND_IN_FULL" in os.environ:
        raise RuntimeError("Insufficient VRAM for model and cache")
    model.cache_map = dict.fromkeys(range(model.config.num_hidden_layers), "cpu")
    cache.update_cache_tensors()


def load_tp(model, **_):
    whole = [("cpu", 0, model.config.num_key_value_heads)]
    model.tp_context = SimpleNamespace(get_split=lambda _: whole)


def forward_chunk(model, input_ids, cache, attn_params, preprocess_only=False, **_):
    config, paged = model.config, hasattr(attn_params, "block_index")
    starts = attn_params.cache_seqlens if paged else [attn_params.past_len]
    assert max(starts) + input_ids.shape[1] <= config.max_seq_len
    assert preprocess_only or input_ids.shape[1] <= config.max_output_len
    pages = attn_params.block_index if paged else None
    keys = cache.all_tensors()[0]
    return {"logits": cpu_llama.forward(config.model_dir, keys, input_ids, starts, pages)}


library.ExLlamaV2.forward_chunk = forward_chunk
bind(library.ExLlamaV2, "load_autosplit", instead=load_autosplit)
bind(library.ExLlamaV2, "load_tp", instead=load_tp)
bind(generator.ExLlamaV2DynamicGenerator, "__init__")
bind(generator.ExLlamaV2DynamicJob, "__init__")
bind(generator.ExLlamaV2Sampler.Settings, "__init__")
