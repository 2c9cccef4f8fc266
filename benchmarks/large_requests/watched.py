"""`gearshift`, with a heartbeat on its event loop that no other program's load can disturb.

It counts the CPU time that the whole gateway uses, in any thread, while a beat waits to pass
through the loop as a token would. SIGUSR1 logs the most since the last such signal.
"""

import asyncio
import signal
import sys
from time import process_time

from gateway.cli import main
from gateway.server import GatewayServer

BEAT_SECONDS = 0.002


async def beat():
    longest = 0.0

    def report():
        nonlocal longest
        print(f"held for {longest:.4f} s", file=sys.stderr, flush=True)
        longest = 0.0

    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, report)
    while True:
        before = process_time()
        await asyncio.sleep(BEAT_SECONDS)
        await asyncio.sleep(0)
        longest = max(longest, process_time() - before)


async def run_watched(server, on_ready, run=GatewayServer.run):
    beating = asyncio.create_task(beat())
    await run(server, on_ready)
    beating.cancel()


if __name__ == "__main__":
    GatewayServer.run = run_watched
    main()
