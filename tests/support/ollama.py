"""A real Ollama, and a gateway with the same models for Ollama's clients."""

import os
import subprocess
from contextlib import contextmanager

import pytest

from tests.support import made_up, real
from tests.support.gateway import running_gateway
from tests.support.hub import running_hub
from tests.support.tools import conda_tool, free_port, serving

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


def program():
    return conda_tool("ollama==0.24.0 cpu*", "ollama")


def environment(folder, url):
    """A home and a store of its own, and no cloud."""
    env = {"PATH": os.environ["PATH"], "HOME": str(folder)}
    return env | {"OLLAMA_HOST": url, "OLLAMA_NO_CLOUD": "1"}


@contextmanager
def running_ollama(folder, context, **weights):
    """Gives its URL. It has a model for each keyword."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    env = environment(folder, url) | {"OLLAMA_CONTEXT_LENGTH": str(context)}
    with serving([program(), "serve"], port, folder / "ollama.log", env=env) as server:
        try:
            for name, path in weights.items():
                (folder / "Modelfile").write_text(MODELFILE.replace("WEIGHTS", str(path)))
                subprocess.run([program(), "create", name], cwd=folder, env=env, check=True)
            yield url
        finally:
            server.terminate()  # Killed outright, it would leave its runner behind.
            server.wait()


@contextmanager
def gateway_like_ollama(folder, context, repository=None):
    """`smol` and `mini` on real llama.cpp, and a loopback hub with a Q4_K_M in `repository`.

    A pull goes into the dev cache, which has the engines. So each test file names its own.
    """
    chat = real.llamacpp_variant(chat_template=str(real.tool_template()), context=context)
    embedding = real.llamacpp_variant(weights=str(real.minilm_gguf()), context=None)
    models = {"smol": {"variants": {"chat": chat}}, "mini": {"variants": {"embedding": embedding}}}
    made_up.gguf(tiny := folder / "tiny-Q4_K_M.gguf", made_up.TINY)
    with pytest.MonkeyPatch.context() as patch, running_hub(folder, patch) as hub:
        if repository:
            hub.publish(repository, {tiny.name: tiny})
        with running_gateway(folder, {"models": models}) as gateway:
            yield gateway
