"""Where converted weights are kept, and whether they still match what they were made from."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from engines.atomic import is_whole, make_once, unseal, write_atomically
from engines.errors import BadWeights
from engines.folders import cache_dir
from engines.llamacpp import source
from engines.progress import Progress
from engines.weights.base import Weights, fingerprint
from engines.weights.local import LocalWeights
from engines.weights.quantisations import USUAL
from engines.weights.stamps import stamp

# The version of what `convert_child.py` adds for an encoder. Other models' keys do without it.
ENCODER_FORMAT = "encoder-1"
PROJECTOR = "mmproj"

_MADE_FROM = ".made-from.v1.json"


class _MadeFrom(msgspec.Struct):
    stamp: str
    digest: str
    """Empty for a conversion that is older than this record."""


def folder_for(*key: str) -> Path:
    """Keyed by content alone, so that every spelling of a source finds the same file."""
    return cache_dir() / "converted" / fingerprint(source.PINNED.version, *key)


def model_folder(weights: Weights, *formats: str) -> Path:
    precision = [weights.quantise] if weights.quantise and weights.quantise != USUAL else []
    return folder_for(weights.identity, *formats, *precision)


def conversions_of(weights: Weights) -> list[Path]:
    """Every folder that serving these weights could make. Reads no file."""
    if weights.is_gguf:
        return []
    projector = folder_for(weights.identity, PROJECTOR)
    return [model_folder(weights), model_folder(weights, ENCODER_FORMAT), projector]


def convert_once(
    folder: Path, weights: Weights, convert: Callable[[Path], None], progress: Progress
) -> Path:
    """The GGUF in `folder`, which `convert` fills unless it has done so already."""

    def make() -> None:
        before = _stamp(weights)
        convert(folder)
        if isinstance(weights, LocalWeights):
            _note(folder, _MadeFrom(before, _digest(weights)))

    try:
        # The file may have been deleted by hand, to make room.
        if is_whole(folder) and (not any(folder.glob("*.gguf")) or _is_stale(folder, weights)):
            unseal(folder)
            shutil.rmtree(folder)
        return next(make_once(folder, make, progress).glob("*.gguf"))
    except OSError as error:
        raise BadWeights(
            f"Could not convert {weights.source}: {error}. GEARSHIFT_CACHE_DIR can name another "
            "folder for converted weights."
        ) from error


def _is_stale(folder: Path, weights: Weights) -> bool:
    """True if the files were replaced by others of the same sizes and times of modification.

    Their stamps also change with a `chmod`, so only then are their contents compared.
    """
    if not isinstance(weights, LocalWeights):
        return False
    present = _stamp(weights)
    try:
        made = msgspec.json.decode((folder / _MADE_FROM).read_bytes(), type=_MadeFrom)
    except (OSError, msgspec.DecodeError):
        _note(folder, _MadeFrom(present, ""))
        return False
    if made.stamp != present:
        if not made.digest or made.digest != _digest(weights):
            return True
        _note(folder, _MadeFrom(present, made.digest))
    return False


def _note(folder: Path, made: _MadeFrom) -> None:
    with suppress(OSError):  # A cache may be read-only.
        write_atomically(folder / _MADE_FROM, msgspec.json.encode(made))


def _stamp(weights: Weights) -> str:
    return fingerprint(list(stamp(weights.paths).values()))


def _digest(weights: Weights) -> str:
    return fingerprint([weights.digest(name) for name in weights.files])
