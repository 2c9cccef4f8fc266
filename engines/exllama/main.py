"""The ExLlama worker process: load, then listen until the engine ends or a signal ends it."""

import asyncio
import logging
import sys
from pathlib import Path
from pkgutil import resolve_name

from aiohttp import web

from engines.base import Instance
from engines.errors import EngineError
from engines.exllama.options import INSTANCE_KEY, WorkerOptions, read_options
from engines.rpc.server import RpcServer
from engines.worker.instance import DriverInstance

_DRIVERS = {
    "exllamav2": "engines.exllama.driver_v2:ExLlamaV2Driver",
    "exllamav3": "engines.exllama.driver_v3:ExLlamaV3Driver",
}


async def serve(instance: Instance, socket: Path) -> str:
    """Return when the instance ends, with the cause."""
    server = RpcServer({INSTANCE_KEY: instance})
    await server.runner.setup()
    try:
        await web.UnixSite(server.runner, str(socket)).start()
        return await instance.wait()
    finally:
        await server.close()


async def _load_and_serve(options: WorkerOptions) -> str:
    driver = resolve_name(_DRIVERS[options.engine])
    template = options.chat_template.read_text("utf-8") if options.chat_template else None
    return await serve(
        await DriverInstance.start(lambda _: driver(options), template), options.socket
    )


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
    try:
        sys.exit(f"Error: {asyncio.run(_load_and_serve(read_options(sys.argv[1:])))}")
    except EngineError as error:
        sys.exit(f"Error: {error}")
