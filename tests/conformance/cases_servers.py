import os
import subprocess
from contextlib import contextmanager
from functools import partial

import pytest

from engines.spec import Feature
from tests.conformance.case import CONTEXT, Case
from tests.support import real
from tests.support.tools import conda_tool, free_port, serving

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
    program, port = conda_tool("ollama==0.24.0 cpu*", "ollama"), free_port()
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_CONTEXT_LENGTH": str(CONTEXT),
    }
    (folder / "Modelfile").write_text(
        MODELFILE.replace("WEIGHTS", str(weights or real.smol_gguf()))
    )
    with serving([program, "serve"], port, folder / "ollama.log", env=env) as server:
        subprocess.run([program, "create", "smol"], cwd=folder, env=env, check=True)
        try:
            yield {"engine": "openai", "url": f"http://127.0.0.1:{port}", "remote_model": "smol"}
        finally:
            server.terminate()  # Killed outright, it would leave its runner behind.
            server.wait()


MODELFILE = '''FROM WEIGHTS
PARAMETER num_thread 1
TEMPLATE """<|im_start|>system
You are a helpful assistant.{{ range .Tools }} You may call {{ .Function }}{{ end }}<|im_end|>
{{ range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}{{ if .ToolCalls }}<tool_call>{{ range .ToolCalls }}\
{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}\
{{ end }}</tool_call>{{ end }}<|im_end|>
{{ end }}<|im_start|>assistant
"""
'''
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
