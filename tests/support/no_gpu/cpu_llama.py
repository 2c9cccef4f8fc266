"""A Llama's forward pass on the CPU, driven by a library's own page tables.

The library's cache holds token ids in place of keys, and each history is read back from there. So
a wrong page, position or copy changes the answer, as it would on a GPU.

A history that has the token STAND_IN_POISON makes the pass fail. STAND_IN_PASSES names a file that
gets the rows and width of each pass.
"""

import json
import os
from collections import deque
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.nn import functional

PAGE_TOKENS = 256


def forward(folder, keys, tokens, starts, pages):
    """`keys` is one layer's tensor, by position; `pages` is `None` for an unpaged cache."""
    ids = keys.flatten(0, 1).flatten(1).view(torch.int32)[:, 0]
    logits = []
    if path := os.environ.get("STAND_IN_PASSES"):
        with Path(path).open("a") as passes:
            print(*tokens.shape, file=passes)
    for row, new in enumerate(tokens):
        places = torch.arange(int(starts[row]) + len(new))
        if pages is not None:
            places = pages[row, places // PAGE_TOKENS] * PAGE_TOKENS + places % PAGE_TOKENS
        ids[places[-len(new) :]] = new.int()
        history = ids[places].tolist()
        if int(os.environ.get("STAND_IN_POISON", "-1")) in history:
            raise RuntimeError("a poisoned token")
        logits.append(llama(folder).logits(history, min(len(new), 8)))
    return torch.stack(logits)


class Llama:
    def __init__(self, folder):
        self.config = json.loads((Path(folder) / "config.json").read_text())
        stored = load_file(Path(folder) / "model.safetensors")
        self.weights = {
            name.removeprefix("model.").removesuffix(".weight"): tensor.float()
            for name, tensor in stored.items()
        }
        self.recent = deque([([], None)], maxlen=12)

    def logits(self, history, count):
        """For the last `count` tokens, reusing the keys and values of a recent history."""
        shared, past = max(
            ((_shared(known, history[:-count]), kv) for known, kv in self.recent),
            key=lambda pair: pair[0],
        )
        weights, layers = self.weights, []
        state = weights["embed_tokens"][history[shared:]]
        visible = torch.arange(len(history)) <= torch.arange(shared, len(history))[:, None]
        for layer in range(self.config["num_hidden_layers"]):

            def project(name, x, layer=layer):
                return functional.linear(x, weights[f"layers.{layer}.{name}_proj"])

            x = self.normed(state, f"layers.{layer}.input_layernorm")
            query, key, value = (self.heads(project(f"self_attn.{n}", x)) for n in "qkv")
            pair = torch.stack([self.rotated(key, shared), value])
            layers.append(torch.cat([past[layer][:, :, :shared], pair], 2) if shared else pair)
            seen = functional.scaled_dot_product_attention(
                self.rotated(query, shared), *layers[-1], visible, enable_gqa=True
            )
            state = state + project("self_attn.o", seen.transpose(0, 1).flatten(1))
            x = self.normed(state, f"layers.{layer}.post_attention_layernorm")
            gated = functional.silu(project("mlp.gate", x)) * project("mlp.up", x)
            state = state + project("mlp.down", gated)
        self.recent.append((history, layers))
        head = weights.get("lm_head", weights["embed_tokens"])
        logits = functional.linear(self.normed(state[-count:], "norm"), head)
        return functional.pad(logits, (0, -len(head) % 32), value=-65504).half()

    def normed(self, x, name):
        return functional.rms_norm(x, x.shape[-1:], self.weights[name], self.config["rms_norm_eps"])

    def heads(self, x):
        size = self.config["hidden_size"] // self.config["num_attention_heads"]
        return x.unflatten(1, (-1, size)).transpose(0, 1)

    def rotated(self, x, start):
        half = x.shape[-1] // 2
        rates = self.config["rope_theta"] ** (-torch.arange(half) / half)
        angles = torch.arange(start, start + x.shape[1])[:, None] * rates
        cos, sin, a, b = angles.cos(), angles.sin(), x[..., :half], x[..., half:]
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def _shared(a, b):
    return next(
        (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )


llama = cache(Llama)
