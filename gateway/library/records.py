"""What the library stores: a small file for each pulled model, only ever replaced whole."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from urllib.parse import quote

import msgspec

from engines.atomic import locked, write_atomically
from engines.folders import state_dir
from engines.progress import Progress
from engines.weights.base import fingerprint
from gateway.errors import Code, GatewayError

FORMAT = 1


class PulledForm(msgspec.Struct, frozen=True):
    source: str
    """As it was asked for, and is asked for again in an update."""
    weights: str
    """What is served: the hub reference with its commit, or a path."""
    identity: str


class Record(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    name: str
    forms: list[PulledForm] = []
    """Empty until a pull has finished, and again from the start of a removal."""
    pulled_at: float = 0.0
    downloads: list[str] = []
    """The files in the hub's cache that `forms` need."""
    awaited: list[str] = []
    """The files that an unfinished pull needs."""
    owned: list[str] = []
    """What may be deleted once nothing needs it. A file is listed before it is made."""
    configurations: list[str] = []
    """The configuration files of the servers through which it was pulled."""


class _Versioned(msgspec.Struct):
    format: int


class Damaged(GatewayError):
    """A record that cannot be decoded. It may be replaced, unlike one from a later release."""


def untagged(name: str) -> str:
    """To Ollama's users and clients, `name:latest` is `name`."""
    return name.removesuffix(":latest")


def library_dir() -> Path:
    return state_dir() / "library"


def records_dir() -> Path:
    return library_dir() / "models"


def record_file(name: str) -> Path:
    """A name may hold any character, and a file system may ignore case."""
    return (
        records_dir() / f"{quote(name, safe='', errors='replace')[-80:]}.{fingerprint(name)}.json"
    )


def read_record(file: Path) -> Record | None:
    """`None` if there is none. Raises `GatewayError`."""
    try:
        data = file.read_bytes()
        if msgspec.json.decode(data, type=_Versioned).format <= FORMAT:
            return msgspec.json.decode(data, type=Record)
    except FileNotFoundError:
        return None
    except OSError as error:
        message = f"{file} cannot be read: {error.strerror}."
    except ValueError as error:
        message = f"{file} is damaged ({error}). Pull that model again, or remove it."
        raise Damaged(Code.INVALID_REQUEST, message) from None
    else:
        message = f"{file} is from a later Gearshift, and is left as it is. Upgrade this one."
    raise GatewayError(Code.INVALID_REQUEST, message)


def record_of(name: str) -> Record | None:
    """For changing it. A damaged record counts as one of a model with no files."""
    try:
        return read_record(record_file(name))
    except Damaged:
        return Record(name=name)


def all_records() -> Iterator[tuple[Path, Record | GatewayError]]:
    for file in sorted(records_dir().glob("*.json")):
        try:
            if record := read_record(file):
                yield file, record
        except GatewayError as error:
            yield file, error


def save_record(record: Record) -> None:
    """Hold `changing_records` from reading it until this. One with nothing in it is deleted."""
    if record.forms or record.awaited or record.owned:
        write_atomically(record_file(record.name), msgspec.json.format(msgspec.json.encode(record)))
    else:
        record_file(record.name).unlink(missing_ok=True)


def changing_records() -> AbstractContextManager[None]:
    return locked(library_dir() / "locks" / "records.lock", Progress())


def model_lock(name: str) -> Path:
    """Held for the whole of a pull or a removal."""
    return library_dir() / "locks" / f"{fingerprint(name)}.lock"
