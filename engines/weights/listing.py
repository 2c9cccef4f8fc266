"""The files that a hub reference means: asking the hub, remembering, and explaining its errors."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import TypeVar

import msgspec

from engines.atomic import write_atomically
from engines.errors import BadWeights
from engines.folders import cache_dir
from engines.weights.base import fingerprint
from engines.weights.choice import NoWeights, choose, is_gguf_name
from engines.weights.reference import Reference, endpoint

log = logging.getLogger(__name__)

T = TypeVar("T")

# The hub answers in well under a second. Beyond this, it is better to say that it is unreachable.
ANSWER_SECONDS = 15
_LISTED_REVISIONS = 30
# The hub counts requests in windows of five minutes, so this outlasts two.
_RATE_LIMIT_SECONDS = 630
_UNSTATED_WAIT_SECONDS = 30


class Unreachable(BadWeights):
    """The hub gave no answer, as opposed to a refusal."""


class RateLimited(Unreachable):
    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = seconds


class Patience:
    """Waits out the hub's rate limit for as long as it asks, within a bound on the total."""

    def __init__(self) -> None:
        self._left_seconds: float = _RATE_LIMIT_SECONDS

    def wait(self, limit: RateLimited) -> None:
        self._left_seconds -= limit.seconds
        if self._left_seconds < 0:
            raise limit
        log.warning("%s Waiting for that.", limit)
        time.sleep(limit.seconds)

    def call(self, request: Callable[[], T]) -> T:
        while True:
            try:
                return request()
            except RateLimited as limit:
                self.wait(limit)


class HubFile(msgspec.Struct, frozen=True):
    size: int
    git_id: str
    sha256: str | None
    """Known for large files only."""


class RepoListing(msgspec.Struct, frozen=True):
    repo: str
    commit: str
    files: dict[str, HubFile]
    """Only those that the reference needs."""
    ggufs: dict[str, HubFile] | None = None
    """All the repository's GGUF files. An older record does not have them."""


def list_files(reference: Reference) -> tuple[str, dict[str, HubFile]]:
    """The commit that the reference's revision means, and all its files."""
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    api = HfApi(endpoint=endpoint())
    with explained(reference):
        info = api.model_info(reference.repo, revision=reference.revision, timeout=ANSWER_SECONDS)
        commit = info.sha or ""
        files = {
            entry.path: HubFile(entry.size, entry.blob_id, entry.lfs.sha256 if entry.lfs else None)
            for entry in api.list_repo_tree(reference.repo, revision=commit, recursive=True)
            if isinstance(entry, RepoFile)
        }
    # These become paths on this machine.
    digests = [commit, *(file.sha256 for file in files.values() if file.sha256)]
    if not all(map(str.isalnum, digests)) or any({"", ".."} & {*n.split("/")} for n in files):
        raise BadWeights(f"The hub's list of the files of {reference.repo} is malformed.")
    return commit, files


def fetch_listing(reference: Reference, projector: bool) -> RepoListing:
    commit, files = list_files(reference)
    sizes = {name: file.size for name, file in files.items()}
    try:
        chosen = choose(reference.repo, sizes, reference.quant, projector)
    except NoWeights as error:  # EXL2 and EXL3 repositories keep each size on a branch
        raise BadWeights(f"{error}{_revisions(reference)}") from error
    ggufs = {name: file for name, file in files.items() if is_gguf_name(name)}
    return RepoListing(reference.repo, commit, {name: files[name] for name in chosen}, ggufs)


def cached_listing(reference: Reference, projector: bool) -> RepoListing | None:
    try:
        return msgspec.json.decode(_record(reference, projector).read_bytes(), type=RepoListing)
    except (OSError, msgspec.DecodeError):
        return None


def cache_listing(reference: Reference, projector: bool, listing: RepoListing) -> None:
    with suppress(OSError):  # with a read-only cache, the hub is simply asked again
        write_atomically(_record(reference, projector), msgspec.json.encode(listing))


def _record(reference: Reference, projector: bool) -> Path:
    key = fingerprint(reference.revision or "main", (reference.quant or "").upper(), projector)
    return cache_dir() / "hub" / reference.repo / f"{key}.v1.json"


@contextmanager
def explained(reference: Reference) -> Iterator[None]:
    """Turn whatever a request to the hub raises into its cause and the next step."""
    from huggingface_hub import constants, errors

    repo, hub = reference.repo, endpoint() or constants.ENDPOINT
    try:
        yield
    except errors.GatedRepoError as error:
        raise BadWeights(
            f"{repo} is gated. Accept its terms at {hub}/{repo}, then set HF_TOKEN to a token of "
            "that account, or run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise BadWeights(
            f"{repo} has no revision {reference.revision or 'main'}.{_revisions(reference)}"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise BadWeights(
            f"{repo} is neither a path on this machine nor a repository at {hub}. Check the "
            "spelling; if it is private, set HF_TOKEN to a token that can read it."
        ) from error
    except errors.OfflineModeIsEnabled as error:
        raise BadWeights(
            f"{reference} is not downloaded yet, and HF_HUB_OFFLINE is set. Unset it once."
        ) from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status == 429:
            seconds = _seconds_to_wait(error.response.headers)
            raise RateLimited(
                f"{hub} has had too many requests from here (HTTP 429; an HF_TOKEN raises the "
                f"limit), and takes more in {seconds:.0f} s.",
                seconds,
            ) from error
        if status == 408 or status >= 500:
            raise Unreachable(f"{hub} gave HTTP {status} for {repo}. Try again soon.") from error
        raise BadWeights(
            f"{hub} refused {repo} with HTTP {status}. Check the spelling; if it is private or "
            "gated, set HF_TOKEN to a token that can read it."
        ) from error
    except errors.HFValidationError as error:
        raise BadWeights(f"{repo} is neither a path nor a repository's name: {error}") from error
    except BadWeights:
        raise
    except Exception as error:  # which HTTP library's errors these are varies by release
        raise Unreachable(
            f"{reference} is not downloaded yet, and {hub} cannot be reached "
            f"({str(error) or type(error).__name__}). Check the network, or name weights on disk."
        ) from error


def _seconds_to_wait(headers: Mapping[str, str]) -> float:
    """By `Retry-After`, in seconds or as a date; or else by the hub's own `RateLimit`."""
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    retry_after = headers.get("retry-after", "").strip()
    if retry_after.isdecimal():
        return max(1, float(retry_after))
    with suppress(ValueError):
        return max(1, parsedate_to_datetime(retry_after).timestamp() - time.time())
    limit = parse_ratelimit_headers(headers)
    return limit.reset_in_seconds + 1 if limit else _UNSTATED_WAIT_SECONDS


def _revisions(reference: Reference) -> str:
    """A sentence with the other revisions, if the hub will tell."""
    from huggingface_hub import HfApi

    with suppress(Exception):
        refs = HfApi(endpoint=endpoint()).list_repo_refs(reference.repo)
        names = {ref.name for ref in (*refs.branches, *refs.tags)} - {reference.revision or "main"}
        if names:
            listed = ", ".join(sorted(names)[:_LISTED_REVISIONS])
            return f" Choose a revision, as {reference.repo}@REVISION: {listed}."
    return ""
