"""Keeps the work on a large request from pausing the streams that share its event loop.

A thread is not enough, since C code holds the GIL until it returns. So offloaded work gives way to
the loop between calls, and the few calls that are too long by themselves, such as decoding JSON
with a great many values, are made by a child process.
"""

import asyncio
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar, copy_context
from time import monotonic
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from engines.own_trouble import doing_own_work

T = TypeVar("T")

LARGE_BYTES = 2**17  # Whatever its shape, less JSON than this is dealt with in about 20 ms.
MANY_VALUES = 100_000  # At worst, these are decoded in 40 ms.

is_large = ContextVar("is_large", default=False)
"""True in the tasks that serve a large request. The hot path reads it, in place of `if_large`."""

_TURN_SECONDS = 0.005
_ROUNDS = 3  # of the loop: one to read a token, one to relay it, and one to write it
_STOPPED_LOOP_SECONDS = 1.0
_SLICE_BYTES = 2**20

_threads = ThreadPoolExecutor(8, thread_name_prefix="offload")
_turn_ends = 0.0
"""One turn for all the threads, so that their long calls cannot follow each other."""


class TooLargeForTheLoop(Exception):
    """Work that looked small has turned out large. Whoever began it offloads it from the start."""


async def offload(work: Callable[..., T], *args: object) -> T:
    """Call it in a thread that gives way to the loop. Once begun, it ends before this does."""
    context, loop = copy_context(), asyncio.get_running_loop()
    call = _threads.submit(lambda: context.run(_giving_way, loop, work, args))
    try:
        with doing_own_work():
            return await asyncio.wrap_future(call)
    except asyncio.CancelledError:
        with suppress(Exception):
            if not call.cancel():
                await asyncio.wrap_future(call)
        raise
    finally:
        del call  # It holds the error, whose traceback holds this frame and the request.


async def if_large(work: Callable[..., T], *args: object) -> T:
    return await offload(work, *args) if is_large.get() else work(*args)


def _giving_way(
    loop: asyncio.AbstractEventLoop, work: Callable[..., T], args: tuple[object, ...]
) -> T:
    """Python hands the GIL over at each system call of the loop, and relaying a token takes
    several. So without this, a token could wait for one long call after another."""

    def between_calls(frame: object, event: str, argument: object) -> None:
        if monotonic() > _turn_ends:
            served = threading.Event()
            loop.call_soon_threadsafe(_after_rounds, loop, _ROUNDS, served)
            served.wait(_STOPPED_LOOP_SECONDS)

    sys.setprofile(between_calls)
    try:
        return work(*args)
    finally:
        sys.setprofile(None)


def _after_rounds(loop: asyncio.AbstractEventLoop, rounds: int, served: threading.Event) -> None:
    global _turn_ends
    if rounds:
        loop.call_soon(_after_rounds, loop, rounds - 1, served)
    else:
        _turn_ends = monotonic() + _TURN_SECONDS
        served.set()


def count_values(source: bytes | Raw) -> int:
    """At least as many as this JSON has: its commas and opening brackets."""
    view = memoryview(source)
    slices = (bytes(view[at : at + _SLICE_BYTES]) for at in range(0, len(view), _SLICE_BYTES))
    return sum(each.count(sign) for each in slices for sign in b",[{")


def apart(work: Callable[..., T], *args: object) -> T:
    """Call it in the child process, from offloaded work. It and its arguments must pickle."""
    if not threading.current_thread().name.startswith("offload"):
        return work(*args)
    from engines.offload_child import child

    return child.call(work, *args)


def decode(source: bytes | Raw | str, kind: Any = Any, strict: bool = True) -> Any:
    """`msgspec.json.decode`, for JSON that a request can make as large as it likes."""
    if len(source) > LARGE_BYTES:
        source = source.encode() if isinstance(source, str) else source
        if count_values(source) > MANY_VALUES:
            return apart(_decode, source, kind, strict)
    return _decode(source, kind, strict)


def _decode(source: bytes | Raw | str, kind: Any, strict: bool) -> Any:
    return msgspec.json.decode(source, type=kind, strict=strict)
