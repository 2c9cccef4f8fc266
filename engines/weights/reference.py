"""A hub reference, `owner/repo[@revision][:QUANT]`: its syntax, and the files that it means."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec

from engines.atomic import write_atomically
from engines.errors import BadWeights
from engines.folders import cache_dir
from engines.weights.base import fingerprint
from engines.weights.choice import NoWeights, choose

# The hub's own rule for names. Git allows no colon in a revision, and no "..".
_NAME = r"\w[\w.-]{0,95}"
_REFERENCE = re.compile(
    r"(?!.*\.\.)(?:(?:https://)?(?:huggingface|hf)\.co/|hf://)?"  # as browsers and Ollama give it
    rf"(?P<repo>{_NAME}/{_NAME})(?:@(?P<revision>\w[^\s:@]*))?(?::(?P<quant>[^:]+))?",
    re.ASCII,
)

# The hub answers in well under a second. Beyond this, it is better to say that it is unreachable.
_ANSWER_SECONDS = 15
_LISTED_REVISIONS = 30


@dataclass(frozen=True)
class Reference:
    repo: str
    revision: str | None = None
    quant: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match = _REFERENCE.fullmatch(text)
        # "models/llama.gguf" is a mistyped path: asking the hub about it would only mislead.
        if match is None or (text.endswith((".gguf", ".safetensors")) and not match["quant"]):
            return None
        return cls(**match.groupdict())

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return self.repo + revision + (f":{self.quant}" if self.quant else "")


def is_hub_reference(text: str) -> bool:
    """By syntax alone: a relative path can look the same."""
    return Reference.parse(text) is not None


class Unreachable(BadWeights):
    """The hub gave no answer, as opposed to a refusal."""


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


def endpoint() -> str | None:
    """A mirror, if the user has named one."""
    return os.environ.get("HF_ENDPOINT", "").rstrip("/") or None


def fetch_listing(reference: Reference, projector: bool) -> RepoListing:
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    api = HfApi(endpoint=endpoint())
    with explained(reference):
        info = api.model_info(reference.repo, revision=reference.revision, timeout=_ANSWER_SECONDS)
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
    sizes = {name: file.size for name, file in files.items()}
    try:
        chosen = choose(reference.repo, sizes, reference.quant, projector)
    except NoWeights as error:  # EXL2 and EXL3 repositories keep each size on a branch
        raise BadWeights(f"{error}{_revisions(reference)}") from error
    return RepoListing(reference.repo, commit, {name: files[name] for name in chosen})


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
        if status in (408, 429) or status >= 500:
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
