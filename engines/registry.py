"""The engines by name. A new engine is a module or package, and one line here."""

from functools import cache
from pkgutil import resolve_name

from engines.base import Engine

# Adapters are named, not imported, so that a gateway loads only those that it uses.
ENGINES = {
    "llamacpp": "engines.llamacpp.engine:LlamaCpp",
    "vllm": "engines.vllm.engine:Vllm",
    "exllamav2": "engines.exllama.engine:ExLlamaV2",
    "exllamav3": "engines.exllama.engine:ExLlamaV3",
    "llamacpp-python": "engines.llamacpp.in_process:LlamaCppPython",
    "command": "engines.command:Command",
    "openai": "engines.openai:OpenAi",
}


@cache
def engine_named(name: str) -> Engine:
    engine: Engine = resolve_name(ENGINES[name])()
    return engine
