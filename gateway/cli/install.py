"""`gearshift install`."""

from typing import Annotated

from cyclopts import Parameter
from rich.console import Console

from engines.errors import Unavailable
from engines.registry import ENGINES, engine_named
from gateway.cli.progress import Bars
from gateway.errors import suggest

Switch = Annotated[bool, Parameter(negative=())]


def install(engine: str, /, *, native: Switch = False, upgrade: Switch = False) -> None:
    """Install an engine in an environment of its own.

    Parameters
    ----------
    engine
        llamacpp, vllm, exllamav2 or exllamav3.
    native
        Compile for this machine: llama.cpp, to run faster; ExLlama, where no wheel suits.
    upgrade
        Get the newest release. The present one is kept until the new one has run.
    """
    name = engine.lower()
    if name not in ENGINES:
        raise Unavailable(
            f"There is no engine {engine!r}: {suggest(engine, ENGINES)} A server of your own, "
            "such as Ollama, is a variant with `engine: openai`."
        )
    print(engine_named(name).install(Bars(Console(stderr=True)), native=native, upgrade=upgrade))
