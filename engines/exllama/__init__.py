"""ExLlamaV2 and V3, each run as a worker process in an environment of its own."""
