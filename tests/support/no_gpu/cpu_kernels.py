"""The few functions of the CUDA extensions that generators and samplers call, and a fake GPU.

STAND_IN_GPUS is the number of GPUs. STAND_IN_CALLS names a file that gets each bound call.
"""

import functools
import inspect
import json
import os
import sys
from importlib.machinery import ModuleSpec

import torch

FREE_BYTES = 24 * 2**30


class Extension:
    """Any other name can be looked up, as the libraries do on import, but not called."""

    def __init__(self, name):
        self.__spec__ = ModuleSpec(name, loader=self, origin=f"{name}.so")
        sys.modules[name] = self

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*_args, **_kwargs):
            raise NotImplementedError(f"{name} needs a GPU")

        return missing

    def count_match(self, a, b, most):
        length = min(most, a.shape[-1], b.shape[-1])
        return int((a[0, :length] == b[0, :length]).cumprod(0).sum())

    count_match_tensor = count_match

    class BC_SAM:
        """V3's suffix automaton, by brute force."""

        def accept_tensor(self, tokens):
            """Where the longest ending of the tokens first occurred, if that was earlier."""
            text, span = "".join(map(chr, tokens[0].tolist())), (-1, -1)
            for length in range(1, len(text)):
                if (start := text.find(text[-length:], 0, -1)) < 0:
                    break
                span = start, start + length
            return span

    def cache_rotate(self, cache, order, _buffer):
        """V2 gives one cycle of pages. V3 gives moves, as (to, from), with -1 for a spare page."""
        if order[0] >= 0:
            cache[order] = cache[order.roll(-1)]
            return
        pages = {page: cache[page].clone() for page in order.tolist()}
        for target, source in order.view(-1, 2).tolist():
            pages[target] = pages[source]
            if target >= 0:
                cache[target] = pages[target]

    def fast_fadd_cpu(self, logits, bias):
        logits += bias

    def apply_rep_penalty(self, past, repetition, _range, _decay, frequency, presence, logits):
        _penalise(logits, logits, past, repetition, frequency, presence)

    def apply_rep_pens(self, logits, out, past, repetition, *_ranges):
        _penalise(logits, out, past, repetition, 0, 0)

    def apply_pres_freq_pens(self, logits, out, past, presence, frequency, *_ranges):
        _penalise(logits, out, past, 1, frequency, presence)

    def sample_basic(self, logits, temperature, top_k, top_p, _top_a, min_p, *rest):
        _tfs, _typical, point, tokens = rest[:4]
        if temperature < 0.01:
            temperature, top_k = 1, 1
        odds, order = (logits[0, 0] / temperature).softmax(-1).topk(top_k or logits.shape[-1])
        odds /= odds.sum()
        odds *= (odds.cumsum(0) - odds < (top_p or 1)) & (odds >= min_p * odds[0])
        tokens[0, 0] = order[torch.searchsorted(odds.cumsum(0), point * odds.sum() * 0.9999)]

    def gumbel_noise_f32(self, logits, out, seed):
        uniform = torch.rand(logits.shape, generator=torch.Generator().manual_seed(seed))
        out.copy_(logits - (-uniform.log()).log())

    gumbel_noise_f16 = gumbel_noise_f32

    def gumbel_noise_log(self, odds, out, seed):
        self.gumbel_noise_f32(odds.log(), out, seed)

    def apply_logit_bitmask(self, logits, out, mask):
        places = torch.arange(logits.shape[-1])
        allowed = mask[0, places // 32] >> (places % 32) & 1
        out.copy_(logits.masked_fill(allowed == 0, -torch.inf))

    def generator_stage_decode(self, arena, width, blocks, positions, _rope, batch, *rows):
        table = arena[: len(blocks) * width].view(-1, width).zero_()
        for row, pages in enumerate(blocks):
            table[row, : pages.numel()] = pages.flatten()[:width]
            arena[table.numel() + row] = positions[row]
        for row, (tokens, page, offset) in enumerate(zip(*rows, strict=True)):
            batch[row, 0] = page[0, offset] = tokens[0, positions[row]]


def _penalise(logits, out, past, repetition, frequency, presence):
    counts = torch.bincount(past.flatten(), minlength=logits.shape[-1])
    repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
    out.copy_(torch.where(counts > 0, repeated - counts * frequency - presence, logits))


def pretend_gpus():
    """Call after importing a library, which would otherwise question the GPUs."""
    count = int(os.environ.get("STAND_IN_GPUS", "1"))
    torch.cuda.is_available = lambda: count > 0
    torch.cuda.device_count = lambda: count
    torch.cuda.get_device_capability = lambda _: (8, 9)
    torch.cuda.mem_get_info = lambda _: (FREE_BYTES, FREE_BYTES)
    torch.cuda.memory_allocated = lambda _: 0
    torch.cuda.synchronize = lambda _=None: None
    for name in ("empty", "zeros"):
        setattr(torch, name, _unpinned(getattr(torch, name)))
    torch.set_num_threads(1)


def _unpinned(make):
    return lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs)


def bind(owner, name, *, like=None, instead=None, passes_on=()):
    """Check and record each call of a method against its real signature (or that of `like`).

    These libraries take `**kwargs` and ignore them, so a misspelt argument would go unnoticed.
    """
    real = getattr(owner, name)
    signature = inspect.signature(like or real)

    @functools.wraps(real)
    def checked(self, *args, **kwargs):
        arguments = signature.bind(self, *args, **kwargs).arguments
        extra = arguments.pop("kwargs", {})
        if unknown := extra.keys() - set(passes_on):
            raise TypeError(f"{owner.__name__}.{name} ignores {unknown}")
        if path := os.environ.get("STAND_IN_CALLS"):
            call = {"call": f"{owner.__name__}.{name}", **arguments, **extra}
            with open(path, "a") as calls:  # noqa: PTH123
                print(json.dumps(call, default=_kind), file=calls)
        return (instead or real)(self, *args, **kwargs)

    setattr(owner, name, checked)


def _kind(value):
    return getattr(value, "__name__", type(value).__name__)


bind(Extension, "cache_rotate")
