from functools import partial

import pytest

from tests.conformance.case import CONTEXT, Case
from tests.support import real
from tests.support.exllama import exllama_variant
from tests.support.tiny_llama import tiny_llama

FULL = [pytest.mark.full, pytest.mark.timeout(3600)]  # The first run makes an environment.
RANDOM = frozenset({"sense"})


def llamacpp_python(folder):
    return {
        "engine": "llamacpp-python",
        "weights": str(real.smol_gguf()),
        "chat_template": str(real.tool_template()),
        "context": CONTEXT,
        "args": ["--threads", "1"],
    }


def without_a_gpu(engine, folder):
    template = str(real.tool_template())
    return exllama_variant(engine, real.smol_folder(), context=CONTEXT, chat_template=template)


def on_a_gpu(engine, folder):
    """It uses the environment that `gearshift install` made."""
    return {"engine": engine, "weights": str(tiny_llama(folder / "tiny")), "context": CONTEXT}


def rehearsed(engine, folder):
    """The GPU case's own model and settings, so that only the kernels are left unproven."""
    variant = on_a_gpu(engine, folder)
    return variant | exllama_variant(engine, variant["weights"])


CASES = [Case("llamacpp-python", llamacpp_python, FULL)]
for name in ("exllamav2", "exllamav3"):
    CASES += [
        Case(f"{name}-cpu", partial(without_a_gpu, name), FULL, gpus=1),
        Case(f"{name}-rehearsal", partial(rehearsed, name), FULL, RANDOM, gpus=1),
        Case(f"{name}-gpu", partial(on_a_gpu, name), [pytest.mark.gpu], RANDOM, gpus=1),
    ]
