"""Counts the project's files that one streamed chat runs through, and lists them.

A real gateway serves the chat from a simulated engine in another process. The chat is traced from
the socket's first byte until its log line is written. Periodic work, such as polling devices, is
held back meanwhile, since no request causes it.
"""

import asyncio
import os
import signal
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx

from benchmarks.targets import Targets
from engines.progress import Progress
from gateway.config.load import parse_config
from gateway.runtime import runtime
from gateway.server import GatewayServer
from tests.support.gateway import one_model, sim_variant
from tests.support.tools import ROOT, free_port

MOST_FILES = 45
KEY = "sk-request-files-only"
CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "stream": True}


@contextmanager
def tracing():
    """Gives the set of source files in which a function runs on this thread."""
    files = set()
    sys.setprofile(lambda frame, event, argument: files.add(frame.f_code.co_filename))
    try:
        yield files
    finally:
        sys.setprofile(None)


async def stream_chat(client, headers=None):
    reply = await client.post("/v1/chat/completions", json=CHAT, headers=headers)
    assert reply.status_code == 200 and reply.text.endswith("data: [DONE]\n\n"), reply.text
    await asyncio.sleep(0.05)  # for what the gateway does after replying


async def trace_chat():
    # Two variants, so that there is a choice to make; a key, so that there is one to check.
    variants = {name: sim_variant(name, preload=True) for name in ("solo", "batch")}
    config = one_model(server={"port": free_port(), "api_keys": [KEY]}, **variants)
    server = GatewayServer(parse_config(config, "benchmark"), None, Progress(), preload_best=False)
    ready = asyncio.get_running_loop().create_future()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(server.run(lambda _, url: ready.set_result(url)))
        url, headers = await ready, {"authorization": f"Bearer {KEY}"}
        try:
            async with httpx.AsyncClient(base_url=url, headers=headers, trust_env=False) as client:
                for name in variants:  # waits for each to start, and opens the connections
                    await stream_chat(client, {"x-gearshift-variant": name})
                with tracing() as files:
                    await stream_chat(client)
        finally:
            signal.raise_signal(signal.SIGTERM)  # the gateway drains and stops its engines
    return files


def main():
    runtime.TICK_SECONDS = runtime.POLL_SECONDS = 3600
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GEARSHIFT_STATE_DIR"] = folder
        traced = map(Path, asyncio.run(trace_chat()))
    packages = (ROOT / "engines", ROOT / "gateway")
    files = sorted(file for file in traced if any(map(file.is_relative_to, packages)))
    print(*(file.relative_to(ROOT) for file in files), sep="\n")
    targets = Targets()
    targets.at_most("files that one streamed chat runs through", len(files), MOST_FILES, "d")
    targets.exit()


main()
