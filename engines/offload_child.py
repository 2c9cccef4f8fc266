"""The process that makes the calls which would hold the gateway's GIL too long, and our end of it.

Calls and results are pickled straight to a pipe. Each read and write of that releases the GIL, so
even a result with a million objects holds up nothing. It starts when first needed, and ends when
its pipe closes: after a while unused, or with the gateway.
"""

import atexit
import copyreg
import gc
import logging
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import IO, Any, TypeVar, cast

from msgspec import Meta

log = logging.getLogger(__name__)

T = TypeVar("T")

IDLE_SECONDS = 30.0  # It takes most of a second to start, and keeps the memory that it has used.


def _pickled_constraints(meta: Meta) -> tuple[Callable[..., Meta], tuple[()]]:
    """They are part of the types to decode, and msgspec does not pickle them."""
    return partial(Meta, **dict(meta.__rich_repr__())), ()


copyreg.pickle(Meta, _pickled_constraints)


class Child:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._in_use = threading.RLock()
        self._idle = threading.Timer(IDLE_SECONDS, self.stop)

    def call(self, work: Callable[..., T], *args: object) -> T:
        """Blocks. If the child cannot be had, a pause is better than a failed request."""
        try:
            result, error = self._exchange((work, args))
        except (OSError, EOFError, pickle.UnpicklingError) as problem:
            log.warning("A large request may pause others, as a child process failed: %s", problem)
            return work(*args)
        try:
            if error:
                raise error
            return cast(T, result)
        finally:
            del error  # Its traceback holds this frame, and so the request.

    def stop(self) -> None:
        with self._in_use:
            process, self._process = self._process, None
            if process:
                with suppress(OSError), process:
                    process.kill()

    def _exchange(self, call: object) -> Any:
        with self._in_use:
            self._idle.cancel()
            try:
                if self._process is None or self._process.poll() is not None:
                    self.stop()
                    self._process = _start()
                assert self._process.stdin and self._process.stdout
                _send(call, self._process.stdin)
                answer = pickle.load(self._process.stdout)
            except BaseException:
                self.stop()  # The pipe may hold half a message.
                raise
            self._idle = threading.Timer(IDLE_SECONDS, self.stop)
            self._idle.daemon = True
            self._idle.start()
            return answer


def _start() -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # A traceback could quote a request.
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        start_new_session=True,  # Ctrl-C is for the gateway, which drains first.
    )


def _send(message: object, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def _answer(work: Callable[..., object], args: tuple[object, ...]) -> tuple[object, object]:
    try:
        return work(*args), None
    except Exception as error:
        return None, error.with_traceback(None)


child = Child()
atexit.register(child.stop)

if __name__ == "__main__":
    gc.disable()  # JSON has no cycles, and looking for them would take half the time.
    while True:  # until the pipe closes, and reading it raises
        _send(_answer(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
