"""ExLlamaV3 on the CPU. STAND_IN_FULL takes the memory away."""

import os
from importlib import import_module

import cpu_llama
import torch
from cpu_kernels import Extension, bind, pretend_gpus

os.environ["EXL3_FUSED_SAMPLER"] = "0"  # The unfused steps are mostly torch, and so can run here.
Extension("exllamav3_ext")
library = import_module("exllamav3")
import_module("exllamav3.util.misc")._has_primary_context = lambda _: False
pretend_gpus()


def load(model, use_per_device=None, reserve_per_device=None, **_):
    assert use_per_device is None or reserve_per_device is None
    if "STAND_IN_FULL" in os.environ:
        raise RuntimeError("Insufficient VRAM in split for model and cache")
    model.output_device = torch.device("cpu")
    for reference in model.cache_weakrefs.values():
        for layer in reference().layers.values():
            layer.alloc(model.output_device)
        reference().initialized = True


def forward(model, input_ids, params):
    keys = params["cache"].get_all_tensors()[0]
    starts, pages = params["cache_seqlens"], params["block_table"]
    params["export_states"] = [torch.zeros(*input_ids.shape, 1)]
    return cpu_llama.forward(model.config.directory, keys, input_ids, starts, pages)


def with_a_head(directory, read=library.Config.from_directory):
    """No Llama has an MTP head. One that claims to gets a head that repeats the last token."""
    config = read(directory)

    class Head(config.model_classes["text"]):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.caps["mtp_draft"] = True

        def forward(self, input_ids, params):
            return input_ids.clone()

        def prefill(self, input_ids, params):
            pass

        def sample_from_state(self, state, params):
            return state

    if config.read_cfg(int, "mtp_num_hidden_layers", 0):
        config.model_classes["mtp"] = Head
    return config


library.Config.from_directory = with_a_head
library.Model.forward = library.Model.prefill = forward
library.Model.prefetch_tokens = lambda *_: None
bind(library.Model, "load", like=library.Model.load_gen, instead=load)
bind(library.Cache, "__init__", passes_on=("k_bits", "v_bits"))
bind(library.Generator, "__init__")
bind(library.Job, "__init__")
bind(library.ComboSampler, "__init__")
