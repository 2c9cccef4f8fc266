from contextlib import contextmanager
from functools import partial

import pytest

from engines.spec import Feature
from tests.conformance.case import CONTEXT, Case
from tests.support import real
from tests.support.ollama import running_ollama

FULL = [pytest.mark.full, pytest.mark.timeout(3600)]  # The first run compiles the engine.


def llamacpp(folder, **overrides):
    template = str(real.tool_template())
    return real.llamacpp_variant(context=CONTEXT, chat_template=template, **overrides)


def native_llamacpp(folder):
    return llamacpp(folder, executable=str(real.native_llama_server()))


def llamacpp_by_command(folder):
    files = ["-m", real.smol_gguf(), "--chat-template-file", real.tool_template()]
    flags = f"-t 1 -np 2 -c {2 * CONTEXT} --metrics --no-prefill-assistant --port {{port}}"
    return {
        "engine": "command",
        "command": [*map(str, [real.llama_server(), *files]), *flags.split()],
    }


def vllm(folder):
    return real.vllm_variant(context=CONTEXT, chat_template=str(real.tool_template()))


def on_a_gpu(engine, folder):
    """It uses what `gearshift install` made."""
    weights = real.smol_gguf() if engine == "llamacpp" else real.smol_folder()
    template = str(real.tool_template())
    return {
        "engine": engine,
        "weights": str(weights),
        "context": CONTEXT,
        "chat_template": template,
    }


@contextmanager
def ollama(folder, weights=None):
    with running_ollama(folder, CONTEXT, smol=weights or real.smol_gguf()) as url:
        yield {"engine": "openai", "url": url, "remote_model": "smol"}


OLLAMA_LACKS = {"count_tokens", "cached_tokens", "logit_bias", "metrics", "stop_string"}
OLLAMA_LACKS |= {"repetition_penalty", "prompt_length", "top_k", Feature.COMPLETIONS}

CASES = [
    Case("llamacpp", llamacpp),
    Case("llamacpp-native", native_llamacpp, FULL),
    Case("command-llama-server", llamacpp_by_command, FULL),
    Case("vllm", vllm, FULL),
    Case("openai-ollama", ollama, FULL, lacks=frozenset(OLLAMA_LACKS)),
    Case("llamacpp-gpu", partial(on_a_gpu, "llamacpp"), [pytest.mark.gpu], gpus=1),
    Case("vllm-gpu", partial(on_a_gpu, "vllm"), [pytest.mark.gpu], gpus=1),
]
