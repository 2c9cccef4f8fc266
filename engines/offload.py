"""Keeps the work on a large request from pausing the streams that share its event loop.

A thread is not enough, since C code holds the GIL until it returns. So offloaded work gives way to
the loop between calls, and the few calls that are too long by themselves, such as decoding JSON
with a great many values, are made by a child process.
"""

import asyncio
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import cache
from time import monotonic
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from engines.own_trouble import doing_own_work

T = TypeVar("T")

LARGE_BYTES = 2**17  # Whatever its shape, less JSON than this is dealt with in about 20 ms.
MANY_VALUES = 100_000  # At worst, these are decoded in 40 ms.

large_bytes = ContextVar("large_bytes", default=0)
"""In the tasks that serve a large request, its size. The hot path tests it before `if_large`."""

_LONG_CALL_BYTES = 2**20  # Below this no call is long, and giving way would only slow the work.
_HUGE_BYTES = 2**22  # Work on more than this may take seconds, and many times its size in memory.
_TURN_SECONDS = 0.005
_ROUNDS = 3  # of the loop: one to read a token, one to relay it, and one to write it
_STOPPED_LOOP_SECONDS = 1.0
_SLICE_BYTES = 2**20

_threads = ThreadPoolExecutor(8, thread_name_prefix="offload")
_thread_for_huge = ThreadPoolExecutor(1, thread_name_prefix="offload-huge")
_decoder: Callable[..., msgspec.json.Decoder[Any]] = cache(msgspec.json.Decoder)
_turn_ends = 0.0
"""One turn for all the threads, so that their long calls cannot follow each other."""


class TooLargeForTheLoop(Exception):
    """Work that looked small has turned out large. Whoever began it offloads it from the start."""


async def offload(work: Callable[..., T], *args: object) -> T:
    """Call it in a thread that gives way to the loop. Once begun, it ends before this does."""
    return await _call_in(_threads, work, args)


async def if_large(work: Callable[..., T], *args: object) -> T:
    """Offload it if the request is large. Huge requests take turns, and hold up only each other."""
    if not (size_bytes := large_bytes.get()):
        return work(*args)
    return await _call_in(_thread_for_huge if size_bytes > _HUGE_BYTES else _threads, work, args)


async def compute(work: Callable[..., T], subject: object, *args: object) -> T:
    """For compiling, which can take seconds: in a plain thread, or `apart` for a large subject."""
    if large_bytes.get() and len(await if_large(msgspec.json.encode, subject)) > LARGE_BYTES:
        return await if_large(apart, work, subject, *args)
    with doing_own_work():
        return await asyncio.to_thread(work, subject, *args)


def expect(size_bytes: int) -> None:
    """A small request may refer to much more. Call this before working on that."""
    if size_bytes > LARGE_BYTES and not large_bytes.get():
        large_bytes.set(size_bytes)
        raise TooLargeForTheLoop


async def _call_in(threads: Executor, work: Callable[..., T], args: tuple[object, ...]) -> T:
    context, loop = copy_context(), asyncio.get_running_loop()
    call = threads.submit(lambda: context.run(_giving_way, loop, work, args))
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

    if large_bytes.get() > _LONG_CALL_BYTES:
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


@contextmanager
def without_giving_way() -> Iterator[None]:
    """For work that holds a lock which the loop takes too. Each would wait for the other."""
    if not _is_offloaded():  # Any hook here is a profiler's.
        yield
        return
    hook = sys.getprofile()
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(hook)


def _is_offloaded() -> bool:
    return threading.current_thread().name.startswith("offload")


def count_values(source: bytes | Raw) -> int:
    """At least as many as this JSON has: its commas and opening brackets."""
    view = memoryview(source)
    slices = (bytes(view[at : at + _SLICE_BYTES]) for at in range(0, len(view), _SLICE_BYTES))
    return sum(each.count(sign) for each in slices for sign in b",[{")


def apart(work: Callable[..., T], *args: object) -> T:
    """Call it in the child process, from offloaded work. It and its arguments must pickle."""
    if not _is_offloaded():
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
    return _decoder(kind, strict=strict).decode(source)
