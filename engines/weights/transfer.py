"""Reads a file on the hub, in part or whole.

huggingface_hub's own download starts again from nothing after an interruption, and leaves the
partial file behind when it is killed. At 40 GB a file, both matter.
"""

import hashlib
import io
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engines import activity
from engines.errors import BadWeights
from engines.weights.listing import HubFile, Patience, RateLimited, Unreachable, explained
from engines.weights.reference import Reference, endpoint

# The hub refuses a single request of over 50 GB.
_REQUEST_BYTES = 8 << 30
# Pauses before each further try, counted since bytes last arrived.
_RETRY_SECONDS = (0.2, 1.0, 3.0)
_STALL_SECONDS = 30


@dataclass(frozen=True)
class RemoteFile:
    reference: Reference
    commit: str
    name: str
    file: HubFile

    def read(self, start: int, end: int) -> Iterator[bytes]:
        """The bytes from `start` up to `end`, over as many connections as it takes."""
        pauses, patience = iter(_RETRY_SECONDS), Patience()
        work = activity.current()
        while start < end:
            work.check()
            try:
                for chunk in self._request(start, min(end, start + _REQUEST_BYTES)):
                    start += len(chunk)
                    pauses, patience = iter(_RETRY_SECONDS), Patience()
                    work.check()
                    yield chunk
            except RateLimited as limit:
                patience.wait(limit)
            except Unreachable:
                if (pause := next(pauses, None)) is None:
                    raise
                time.sleep(pause)

    def download(self, target: Path, advance: Callable[[int], None]) -> None:
        """Carry on from an earlier try, and give `target` its name only once it is verified."""
        partial = partial_of(target)
        with partial.open("a+b") as file:
            file.seek(0)
            digest = hashlib.sha256()
            while chunk := file.read(1 << 20):
                activity.current().check()
                digest.update(chunk)
                advance(len(chunk))
            for chunk in self.read(file.tell(), self.file.size):
                digest.update(chunk)
                advance(file.write(chunk))
            file.flush()
            os.fsync(file.fileno())
            sound = file.tell() == self.file.size and self.file.sha256 in (None, digest.hexdigest())
        if not sound:
            partial.unlink()
            raise BadWeights(
                f"{self.name} of {self.reference.repo} arrived damaged, and was deleted. Try again."
            )
        partial.replace(target)

    def _request(self, start: int, end: int) -> Iterator[bytes]:
        from huggingface_hub import constants, get_session, hf_hub_url, hf_raise_for_status
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        url = hf_hub_url(self.reference.repo, self.name, revision=self.commit, endpoint=endpoint())
        headers = {"range": f"bytes={start}-{end - 1}", "accept-encoding": "identity"}
        with (
            explained(self.reference),
            get_session().stream(
                "GET",
                url,
                headers=build_hf_headers(headers=headers),
                timeout=max(_STALL_SECONDS, constants.HF_HUB_DOWNLOAD_TIMEOUT),
                follow_redirects=True,
            ) as reply,
        ):
            if reply.is_error:
                reply.read()
                hf_raise_for_status(reply)
            position = start if reply.status_code == 206 else 0  # a mirror may ignore the range
            for chunk in reply.iter_bytes():
                if wanted := chunk[max(0, start - position) : end - position]:
                    yield wanted
                position += len(chunk)
                if position >= end and reply.status_code != 206:
                    break
            if position < end:
                raise ConnectionError(f"{self.name} ended early")


def partial_of(target: Path) -> Path:
    """The suffix is huggingface_hub's, so that its tools know the file for what it is."""
    return target.with_name(f"{target.name}.incomplete")


class RangeReader(io.RawIOBase):
    """A remote file that can seek. Each read is a request, so it wants a large buffer."""

    def __init__(self, remote: RemoteFile) -> None:
        self._remote = remote
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._remote.file.size}
        self._position = max(0, origin[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._take(self._remote.file.size)

    def _take(self, count: int) -> bytes:
        end = min(self._position + count, self._remote.file.size)
        data = b"".join(self._remote.read(self._position, end))
        self._position += len(data)
        return data
