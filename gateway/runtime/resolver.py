"""Resolves variants, and tells when one no longer matches its files or its engine's install."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from weakref import WeakKeyDictionary

from engines.errors import BadWeights, EngineError
from engines.spec import Spec, Task
from engines.weights.choice import is_gguf_name
from engines.weights.stamps import Stamps, stamp, stamps_of
from gateway.config.schema import VariantConfig
from gateway.memory.variant import ResolvedVariant
from gateway.runtime.accepted_weights import AcceptedWeights
from gateway.runtime.backend import Backend
from gateway.runtime.events import EventBus
from gateway.runtime.replica import Replica
from gateway.runtime.tasks import in_thread

_RELOAD = "reload (SIGHUP, or POST /admin/reload)"
_UNACCEPTED = (
    "Its weights have changed, and their vectors cannot share an index with those that it has "
    f"served. Put the old files back; or {_RELOAD} to accept these, and rebuild the index."
)


class Recheck(Enum):
    """What may have changed for a variant that works. An unavailable one is always rechecked."""

    NOTHING = auto()
    INSTALL = auto()
    FILES = auto()
    RELOAD = auto()
    """Its files, which the operator now accepts."""


class FileChange(Enum):
    REPLACED = auto()
    OVERWRITTEN = auto()
    """Under an engine that maps the file, and so now runs on a mixture of old and new."""


@dataclass
class _Watched:
    resolved_from: Stamps
    last_seen: Stamps
    reported: Stamps


class Resolver:
    def __init__(self, backend: Backend, events: EventBus) -> None:
        self._backend = backend
        self._events = events
        self._accepted = AcceptedWeights()
        self._watched: WeakKeyDictionary[ResolvedVariant, _Watched] = WeakKeyDictionary()

    async def resolve(
        self, spec: Spec, variant: VariantConfig, replicas: Sequence[Replica], recheck: Recheck
    ) -> ResolvedVariant:
        """Returns the object that `replicas` use, unless they have to be replaced."""
        if not replicas:
            return await self._read(spec, variant, recheck)
        old = replicas[0].resolved
        if recheck is Recheck.NOTHING and not old.unavailable:
            return old
        new = await self._read(spec, variant, recheck)
        if old.unavailable:
            return old if new.unavailable == old.unavailable else new
        if recheck is Recheck.INSTALL:
            return self._change_over(replicas, new)
        if self._changed_files(old, new) or new.spec_error == _UNACCEPTED:
            return new
        return old if new.unavailable or new.info == old.info else new  # The hub may be down.

    async def is_outdated(self, resolved: ResolvedVariant) -> bool:
        """True if a start now would load something other than what was planned for."""
        stamps = self._watched[resolved].resolved_from

        def differs() -> bool:
            if stamps_of(resolved.spec) != stamps:
                return True
            with suppress(EngineError):  # The start itself will say what is wrong.
                return resolved.engine.inspect(resolved.spec) != resolved.info
            return False

        return await in_thread(differs)

    async def worth_polling(self, replicas: Iterable[Replica]) -> list[Replica]:
        """Those of which `poll` would have news. One thread looks at the files of them all."""
        watched = {replica: self._watched[replica.resolved] for replica in replicas}
        now = await in_thread(lambda: {r: stamp(each.resolved_from) for r, each in watched.items()})
        return [r for r, each in watched.items() if not now[r] == each.last_seen == each.reported]

    async def poll(self, replicas: Sequence[Replica]) -> FileChange | None:
        """Look at a variant's files. A change is returned once, when the writing has ended."""
        resolved = replicas[0].resolved
        watched = self._watched[resolved]
        if not watched.resolved_from:
            return None
        before, now = watched.last_seen, await in_thread(stamp, watched.resolved_from)
        watched.last_seen = now
        # llama.cpp maps its files, except for an embedding model.
        if resolved.task is not Task.EMBEDDING and any(replica.run for replica in replicas):
            ggufs = (path for path in now if is_gguf_name(path.name))
            if any((new := now[path]) and new.overwrites(before[path]) for path in ggufs):
                return FileChange.OVERWRITTEN
        if now != before or now == watched.reported:
            return None
        watched.reported = now
        return FileChange.REPLACED

    def announce_waiting(self, replica: Replica) -> None:
        message = f"{replica.label} goes on with the files that it loaded, though they have been "
        self._events.warn(f"{message}modified since. To use the new ones, {_RELOAD}.")

    def announce(self, old: Replica, new: Replica) -> None:
        """Say why a variant was replaced although its settings are the same."""
        before, after = old.resolved.info, new.resolved.info
        names = self._changed_files(old.resolved, new.resolved)
        if not (before and after):
            return
        same_projector = before.own_projector == after.own_projector
        if names or before.identity != after.identity or not same_projector:
            what = ", ".join(names) or "its weights or their projector"
            self._events.warn(f"{new.label} is planned afresh, after a change to {what}.")

    async def accept(self, replica: Replica, *, replacing: bool) -> None:
        """Record an embedding model's weights as those that it serves."""
        if replica.resolved.task is not Task.EMBEDDING or not replica.spec.weights:
            return
        with suppress(BadWeights):  # They have gone again, which the next start will find.
            if replacing and await in_thread(self._accepted.differ, replica.spec):
                self._events.warn(f"{replica.label} has new weights: rebuild its indexes.")
            await in_thread(lambda: self._accepted.accept(replica.spec, replacing=replacing))

    async def _read(self, spec: Spec, variant: VariantConfig, recheck: Recheck) -> ResolvedVariant:
        stamps = await in_thread(stamps_of, spec)  # First, so that no change can go unseen.
        resolved = await self._backend.resolve(spec, variant)
        self._watched[resolved] = _Watched(stamps, stamps, stamps)
        if resolved.info and resolved.task is Task.EMBEDDING and recheck is not Recheck.RELOAD:
            try:
                if await in_thread(self._accepted.differ, spec):
                    resolved.spec_error = _UNACCEPTED
            except BadWeights as error:
                resolved.spec_error = str(error)
        return resolved

    def _change_over(self, replicas: Sequence[Replica], new: ResolvedVariant) -> ResolvedVariant:
        """Take the new install of a working variant's engine, if it differs."""
        old = replicas[0].resolved
        if new.unavailable:
            return old
        outdated = any(r.run and r.run.local_build not in (None, new.build) for r in replicas)
        if new.version == old.version and not outdated:
            old.build = new.build  # nothing has to restart, and the next start uses it
            return old
        self._events.info(f"{replicas[0].label} changes over to {new.build}.")
        return new

    def _changed_files(self, old: ResolvedVariant, new: ResolvedVariant) -> list[str]:
        before, after = (self._watched[each].resolved_from for each in (old, new))
        return [str(path) for path in {**before, **after} if before.get(path) != after.get(path)]
