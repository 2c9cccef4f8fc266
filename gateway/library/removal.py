"""Takes a model out of the library, and deletes the files that nothing else needs.

The record changes first and is deleted last. So a removal that is killed leaves no model without
its files, and a second one finishes the work.
"""

import os
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from filelock import FileLock, Timeout
from msgspec import Struct, structs

from engines.sizing import format_bytes
from engines.stored import bytes_in, delete, stored_for, taken_by_another_client, tidy_after
from gateway.errors import Code, GatewayError, suggest
from gateway.library.details import ModelOrigin
from gateway.library.in_use import files_in_use
from gateway.library.records import (
    Record,
    all_records,
    changing_records,
    model_lock,
    record_of,
    save_record,
)
from gateway.library.scan import LibraryModel

_NOT_OURS = "they were in the hub's cache before the pull. `hf cache rm` deletes them"
_SHARED = "another program has since loaded them from the hub's cache. `hf cache rm` deletes them"


class Removal(Struct, frozen=True):
    freed_bytes: int
    kept: list[str]
    """A sentence for each reason why some files stay."""


def remove(name: str) -> Removal:
    """Blocks. Raises `GatewayError`."""
    if record_of(name) is None:
        raise _not_pulled(name)
    model_lock(name).parent.mkdir(exist_ok=True)
    try:
        with FileLock(model_lock(name), blocking=False), changing_records():
            if (record := record_of(name)) is None:
                raise _not_pulled(name)
            conversions = [p for form in record.forms for p in stored_for(form.weights).conversions]
            emptied = Record(name=name, owned=sorted({*record.owned, *map(str, conversions)}))
            save_record(emptied)
            return free_unneeded(emptied, borrowed={*record.downloads} - {*record.owned})
    except Timeout:
        message = f"`{name}` is being pulled. Stop that first, or wait for it."
        raise GatewayError(Code.INVALID_REQUEST, message, param="model") from None


def not_removable(model: LibraryModel) -> GatewayError:
    how = f"Delete {model.location} yourself"
    if model.origin is ModelOrigin.OLLAMA:
        how = "Remove it with Ollama"
    message = f"`{model.name}` is in a folder that Gearshift only reads. {how}, if it is to go."
    return GatewayError(Code.INVALID_REQUEST, message, param="model")


def free_unneeded(record: Record, borrowed: Collection[str] = ()) -> Removal:
    """Delete what it owns and no longer needs, and save it. Hold `changing_records`.

    What another model needs becomes that one's. What is only in use for now stays this one's.
    `borrowed` files are never deleted, and only explained.
    """
    own_needs = _needs(record)
    existing = [Path(path) for path in record.owned if os.path.lexists(path)]
    unneeded = [path for path in existing if path.resolve() not in own_needs]
    owned = {*existing} - {*unneeded}
    others = [other for _, other in all_records()] if unneeded or borrowed else []
    heirs = {
        path: other.name
        for other in others
        if isinstance(other, Record) and other.name != record.name
        for path in _needs(other)
    }
    doubt = next((other.message for other in others if isinstance(other, GatewayError)), None)
    users = files_in_use() if unneeded else {}
    shared = set(filter(taken_by_another_client, unneeded))

    freed_bytes, kept = 0, Counter[str]()
    for path in map(Path, borrowed):
        heir = heirs.get(path.resolve())
        kept[f"`{heir}` uses them too" if heir else _NOT_OURS] += bytes_in(path)
    # Links go before what they lead to.
    for path in sorted(unneeded, key=lambda path: not path.is_symlink()):
        size_bytes, real = bytes_in(path), path.resolve()
        parts = [real, *(real.iterdir() if real.is_dir() else ())]
        if heir := heirs.get(real):
            _hand_over(path, heir)
            kept[f"`{heir}` uses them too"] += size_bytes
        elif user := next(filter(None, map(users.get, parts)), None):
            owned.add(path)
            kept[f"{user}. After that, removing `{record.name}` frees them"] += size_bytes
        elif doubt:
            owned.add(path)
            kept[f"another model may use them, but {doubt.removesuffix('.')}"] += size_bytes
        elif path in shared or not delete(path):
            kept[_SHARED] += size_bytes
        else:
            freed_bytes += size_bytes
    tidy_after({*map(Path, record.owned)} - owned)
    save_record(structs.replace(record, owned=sorted(map(str, owned))))
    sentences = [
        f"{format_bytes(size)} of files stay: {why}." for why, size in kept.items() if size
    ]
    return Removal(freed_bytes, sentences)


def _needs(record: Record) -> set[Path]:
    paths = {path for form in record.forms for path in stored_for(form.weights).paths}
    paths |= {*map(Path, record.downloads), *map(Path, record.awaited)}
    real = {path.resolve() for path in paths}
    return real | {path.parent for path in real}  # A file may be in another model's conversion.


def _hand_over(path: Path, name: str) -> None:
    if heir := record_of(name):
        save_record(structs.replace(heir, owned=sorted({*heir.owned, str(path)})))


def _not_pulled(name: str) -> GatewayError:
    names = [record.name for _, record in all_records() if isinstance(record, Record)]
    message = f"There is no pulled model `{name[:200]}`; {suggest(name, names)}"
    return GatewayError(Code.MODEL_NOT_FOUND, message, param="model")
