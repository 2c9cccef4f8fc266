"""Lets the real ExLlama packages run without a GPU, when this folder is on PYTHONPATH.

Config, tokenizer, cache, generator, job, sampler and filter code is the libraries' own. Replaced
are the CUDA extension (cpu_kernels) and the two things made of it, loading and the forward pass
(cpu_v2, cpu_v3, cpu_llama).
"""

import sys
from importlib import import_module

for library, patches in (("exllamav2", "cpu_v2"), ("exllamav3", "cpu_v3")):
    # Only a worker: a probe should stay as quick as it is for users.
    if sys.orig_argv[2:3] == [library]:
        import_module(patches)
