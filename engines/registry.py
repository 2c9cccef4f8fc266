"""The engines by name. A new engine is one module and one line here."""

from functools import cache
from pkgutil import resolve_name

from engines.base import Engine

# Adapters are named, not imported, so that a gateway loads only those that it uses.
ENGINES = {
    "llamacpp": "engines.llamacpp:LlamaCpp",
    "vllm": "engines.vllm:Vllm",
    "exllamav2": "engines.exllama:ExLlamaV2",
    "exllamav3": "engines.exllama:ExLlamaV3",
    "llamacpp-python": "engines.llamacpp_python:LlamaCppPython",
    "command": "engines.command:Command",
    "openai": "engines.openai:OpenAi",
}


@cache
def engine_named(name: str) -> Engine:
    engine: Engine = resolve_name(ENGINES[name])()
    return engine
