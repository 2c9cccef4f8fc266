"""Holds answers to their constraints, whichever engine writes them.

Each engine's own converter from JSON Schema skips some keywords in silence, and which ones depends
on its release. So `reader` reduces a schema to `shapes`, and from those `json_grammar` writes the
GBNF that llama.cpp and vLLM are given, and `plain_schema` a schema that any converter reads in
full. `check` then validates the finished answer against the schema as the client wrote it.

The worker imports this package, so all but `check` need only the standard library and msgspec.
"""
