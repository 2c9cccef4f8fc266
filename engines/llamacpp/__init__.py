"""llama.cpp's own server, llama-server."""

from engines.llamacpp.engine import LlamaCpp

__all__ = ["LlamaCpp"]
