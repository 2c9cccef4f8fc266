"""/api/pull and /api/delete, on the model library. The guards keep them for admins."""

import hashlib
from collections.abc import AsyncIterator, Collection

from msgspec import Struct
from starlette.responses import JSONResponse, Response, StreamingResponse

from gateway.api.errors import in_ollama_shape
from gateway.api.ollama.reply import JSON_LINES, line
from gateway.errors import GatewayError
from gateway.library.records import untagged
from gateway.runtime.runtime import Runtime
from gateway.runtime.status import PullStatus


class PullProgress(Struct, omit_defaults=True):
    status: str
    digest: str = ""
    total: int | None = None
    completed: int | None = None


async def pull(runtime: Runtime, asked: str, *, stream: bool) -> Response:
    """The pull goes on if the client leaves. Asking for it again joins it."""
    statuses = runtime.library.pull([_meant(asked, runtime.config.names)]).follow()
    if stream:
        return StreamingResponse(
            _progress(statuses), media_type=JSON_LINES, headers={"x-accel-buffering": "no"}
        )
    async for _ in statuses:
        pass
    return JSONResponse({"status": "success"})


async def delete(runtime: Runtime, asked: str) -> None:
    await runtime.library.remove(_meant(asked, runtime.config.names))


def _meant(asked: str, names: Collection[str]) -> str:
    """Stricter than for an answer, where a name with another owner before it would do."""
    found = [name for name in names if _plain(name).lower() == _plain(asked).lower()]
    return asked if asked in names else found[0] if len(found) == 1 else _plain(asked)


def _plain(name: str) -> str:
    return untagged(name).removeprefix("hf.co/").removeprefix("huggingface.co/")


async def _progress(statuses: AsyncIterator[PullStatus]) -> AsyncIterator[bytes]:
    yield line(PullProgress("pulling manifest"))
    try:
        async for status in statuses:
            if status.total_bytes:  # Clients draw one bar for each digest.
                digest = f"sha256:{hashlib.sha256(status.step.encode()).hexdigest()}"
                yield line(PullProgress(status.step, digest, status.total_bytes, status.done_bytes))
            elif status.step:
                yield line(PullProgress(status.step))
    except GatewayError as error:
        yield line(in_ollama_shape(error))
    else:
        yield line(PullProgress("success"))
