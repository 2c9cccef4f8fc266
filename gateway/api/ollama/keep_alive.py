"""Loading, unloading, and how long a model stays loaded after a request.

Anyone may load a model, and waits in its queue to do so, as for an answer. The rest affects other
users, so it is for admins.
"""

import math
import re
from collections.abc import Awaitable, Callable
from typing import Literal, TypeAlias

from msgspec import Struct

from engines.messages import Generation
from gateway.api.endpoint import RawRequest
from gateway.api.headers import of_route
from gateway.api.ollama.request import OllamaRequest, ignore
from gateway.api.reply import Responder
from gateway.api.validation import invalid
from gateway.errors import Code, GatewayError
from gateway.runtime.runtime import Runtime

Outcome: TypeAlias = Literal["load", "unload"]

# Go's `time.ParseDuration`, which Ollama uses. A bare number is seconds.
_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_NUMBER, _UNIT = r"\d+(?:\.\d*)?|\.\d+", "ns|us|µs|ms|s|m|h"
_TERM = re.compile(rf"({_NUMBER})({_UNIT}|)")
_DURATION = re.compile(rf"[-+]?(?:(?:(?:{_NUMBER})(?:{_UNIT})){{1,7}}|{_NUMBER})")
_LONGEST_TEXT = 64


def keeping_alive(
    runtime: Runtime,
    raw: RawRequest,
    request: OllamaRequest,
    responder: Responder,
    answer: Callable[[], Awaitable[None]],
) -> Awaitable[None]:
    """Answer, and then apply `keep_alive` to the replicas that are loaded by that time."""
    model, seconds = raw.model.name, _seconds(request.keep_alive)
    if seconds is None:
        return answer()
    if not raw.admin:
        ignore(responder, ["keep_alive"])
        return answer()

    async def answer_and_keep() -> None:
        try:
            await answer()
        finally:
            runtime.keep_alive(model, seconds)

    return answer_and_keep()


def load_or_unload(
    runtime: Runtime,
    raw: RawRequest,
    request: OllamaRequest,
    responder: Responder,
    reply: Callable[[Outcome], Struct],
) -> Awaitable[None]:
    """Answer a request that has no input."""
    job = raw.job(1)

    async def load() -> None:
        """Counting tokens is the least that a request can ask of an engine."""
        route, _ = await runtime.count_tokens(job, Generation("completion", {"prompt": " "}))
        await responder.json(reply("load"), of_route(route))

    async def unload() -> None:
        await runtime.unload(job.model.name, None)
        await responder.json(reply("unload"), [])

    if _seconds(request.keep_alive) != 0:
        return keeping_alive(runtime, raw, request, responder, load)
    if not raw.admin:
        raise GatewayError(
            Code.FORBIDDEN,
            "Only an admin may unload a model: a key with `admin: true` or, on a server without "
            "keys, a program on its own machine. An idle model gives way by itself.",
            param="keep_alive",
        )
    return unload()


def _seconds(sent: float | str | None) -> float | None:
    """A negative time is for ever."""
    if sent is None or sent == "":
        return None
    if isinstance(sent, str):
        if len(sent) > _LONGEST_TEXT or not _DURATION.fullmatch(sent):
            raise invalid("keep_alive", 'Expected seconds, or a time such as "10m" or "1h30m".')
        size = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in _TERM.findall(sent))
        sent = -size if sent.startswith("-") else size
    return math.inf if sent < 0 else sent
