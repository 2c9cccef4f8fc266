"""What has changed since a reader last asked. The console polls this, and holds no connection."""

import secrets
import time
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gateway.runtime.status import ModelStatus, Status
from gateway.telemetry.history import History


class Update(Struct, frozen=True, kw_only=True):
    time: float
    cursor: str
    """For the next request's `since`."""
    whole: bool
    """True if it starts from nothing: there was no cursor, or one from before a restart."""
    status: Status
    """Its `models` are only those that have changed."""
    names: list[str] | None
    """Of all the models, in order. `None` if they are as they were."""
    entries: list[dict[str, Any]]


class Feed:
    """It keeps nothing for a reader, and does no work while nobody reads."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._run = secrets.token_hex(4)
        self._revision = self._names_revision = 0
        self._models: dict[str, tuple[ModelStatus, int]] = {}
        """Each as it was last seen, and the revision at which it last changed."""

    def since(self, cursor: str, status: Status) -> Update:
        self._note_changes(status.models)
        revision, entry = self._position(cursor)
        changed = [model for model, changed_at in self._models.values() if changed_at > revision]
        return Update(
            time=time.time(),
            cursor=f"{self._run}-{self._revision}-{self._history.cursor}",
            whole=revision < 0,
            status=replace(status, models=changed),
            names=list(self._models) if self._names_revision > revision else None,
            entries=self._history.since(entry),
        )

    def _note_changes(self, models: list[ModelStatus]) -> None:
        self._revision += 1
        before, self._models = self._models, {}
        for model in models:
            seen = before.get(model.name)
            self._models[model.name] = (
                seen if seen and seen[0] == model else (model, self._revision)
            )
        if list(before) != list(self._models):
            self._names_revision = self._revision

    def _position(self, cursor: str) -> tuple[int, int]:
        match cursor.split("-"):
            case [self._run, revision, entry] if revision.isdecimal() and entry.isdecimal():
                return int(revision), int(entry)
        return -1, 0
