"""Engine speeds from three published comparisons. None was reproduced, and they disagree.

Where a set is silent: prompt speeds are set A's, every engine has 16 slots, and in set C a lone
vLLM is as far behind llama.cpp as it is in set A.
"""

from dataclasses import replace

from benchmarks.simulator.hardware import Engine
from gateway.scheduling.types import Prior

EXLLAMA = Engine("ExLlamaV2", {1: 187.3, 8: 156.2}, prompt_speed=4200, start_seconds=10)
LLAMACPP = Engine("llama.cpp", {1: 142.1, 8: 198.6, 16: 214}, prompt_speed=3100, start_seconds=5)
VLLM = Engine("vLLM", {1: 128.7, 8: 312.4}, prompt_speed=2800, start_seconds=40)

SETS = {
    # RTX 4090, Llama-3 8B at 4 bits.
    "A": [EXLLAMA, LLAMACPP, VLLM],
    # RTX 5090, the same model.
    "B": [replace(EXLLAMA, speed={1: 110, 16: 900}), replace(VLLM, speed={1: 85, 16: 1400})],
    # RTX 4090, Llama-3.1 8B.
    "C": [replace(LLAMACPP, speed={1: 121, 4: 198}), replace(VLLM, speed={1: 110, 8: 528})],
}


def shipped_prior(engine: Engine) -> Prior:
    """The adapters ship set A's figures, so in the other sets the scheduler starts out wrong."""
    known = next(other for other in SETS["A"] if other.name == engine.name)
    return Prior(
        speed=known.speed, prompt_speed=known.prompt_speed, start_seconds=known.start_seconds
    )
