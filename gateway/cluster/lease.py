"""The GPUs of one engine, reserved in Ray on each of their nodes."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager

from engines.errors import StartFailed
from engines.fit import Device
from gateway.cluster.reservations import Reservations


@asynccontextmanager
async def lease(
    by_node: Mapping[str, Reservations], devices: Sequence[Device], until: ExitStack
) -> AsyncIterator[None]:
    """Start the engine within the block. Its GPUs stay reserved until `until` closes.

    An engine that spans nodes asks Ray for GPUs itself, and takes whichever it is given. So its
    own are freed for it, and while it starts we hold every other.
    """
    user, fence = object(), object()
    shares: dict[Reservations, list[str]] = {}
    for device in devices:
        if device.node not in by_node:
            raise StartFailed(f"The node {device.node} has left the cluster.")
        shares.setdefault(by_node[device.node], []).append(device.name)
    for books, names in shares.items():
        until.callback(books.release, user)
        await books.hold(names, user)
    try:
        if len(shares) > 1:
            await asyncio.gather(*(books.fence(fence) for books in by_node.values()))
            for books, names in shares.items():
                await books.lend(names, user)
        yield
    finally:
        for books in by_node.values():
            books.release(fence)
