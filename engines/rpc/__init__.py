"""An `Instance` over a socket, between Gearshift's own processes: ExLlama workers and nodes.

`POST /KEY/generate` is answered with one JSON event a line, and any other method with one `Result`.
The server runs in ExLlama's environment too, so it imports only aiohttp and msgspec.
"""
