"""vLLM, in an environment of its own."""

from engines.vllm.engine import Vllm

__all__ = ["Vllm"]
