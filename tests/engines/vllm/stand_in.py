"""Stands in for releases and hardware that cannot run here: vLLM's help, start-up and sleep.

The environment gives it its help, and what to print. It serves no tokens.
"""

import os
import sys

if "--help=all" in sys.argv and "--uds" not in os.environ["HELP"]:
    sys.exit("error: argument -h/--help: ignored explicit argument 'all'")
if sys.argv[-1].startswith("--help"):
    print(os.environ["HELP"])
    sys.exit()

from aiohttp import web

state = {"is_sleeping": False, "data": [{"id": "m", "max_model_len": 2048}]}


async def answer(request):
    if request.method == "POST" and "INSOMNIA" not in os.environ:
        state["is_sleeping"] = request.path_qs == "/sleep?level=1"
    return web.json_response(state)


print(os.environ.get("PRINT", ""))
flags = dict(zip(sys.argv, sys.argv[1:], strict=False))
app = web.Application()
app.router.add_route("*", "/{path:.*}", answer)
if "--uds" in flags:
    web.run_app(app, path=flags["--uds"], shutdown_timeout=0.1)
else:
    web.run_app(app, host=flags["--host"], port=int(flags["--port"]), shutdown_timeout=0.1)
