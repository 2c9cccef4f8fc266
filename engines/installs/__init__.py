"""Engines and tools, each put in an environment of its own under the cache folder."""
