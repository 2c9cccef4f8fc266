"""Replaces a variant whose files or engine have changed, and retries those that are unavailable."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress

from engines.installs.environment import revision
from gateway.runtime.backend import Backend
from gateway.runtime.registry import ModelRegistry
from gateway.runtime.replica import Replica
from gateway.runtime.resolver import FileChange, Recheck, Resolver
from gateway.runtime.tasks import Tasks, in_thread

# An engine may be installed, or the hub come back, while the gateway runs.
FIRST_RECHECK_SECONDS = 10.0
LONGEST_RECHECK_SECONDS = 300.0
WATCH_SECONDS = 2.0


class VariantWatcher:
    def __init__(self, registry: ModelRegistry, resolver: Resolver, backend: Backend) -> None:
        self._registry, self._resolver, self._backend = registry, resolver, backend

    def open(self, tasks: Tasks) -> None:
        tasks.every(WATCH_SECONDS, self._watch_files)
        tasks.spawn(self._recheck_unavailable())
        tasks.spawn(self._watch_installs(revision()))

    async def confirm(self, replica: Replica) -> bool:
        """False if its files are not those that it was planned for. It then has a successor."""
        if not await self._resolver.is_outdated(replica.resolved):
            await self._resolver.accept(replica, replacing=False)
            return True
        await self._take_files(replica)
        return replica.id in self._registry.current_ids()

    async def _watch_installs(self, known: object) -> None:
        """Change over to an engine that has been tuned or upgraded, as in a reload."""
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            if (latest := await in_thread(revision)) == known:
                continue
            known = latest
            async with self._registry.changing():
                await self._recheck(list(self._registry.entries), Recheck.INSTALL)

    async def _watch_files(self) -> None:
        """A running engine keeps the files that it loaded, unless they are being overwritten."""
        firsts = [replica for replica in self._registry.replicas() if replica.index == 0]
        for first in await self._resolver.worth_polling(firsts):
            replicas = self._registry.replicas_of(first.spec)
            change = await self._resolver.poll(replicas) if first in replicas else None
            if change is FileChange.REPLACED and any(replica.run for replica in replicas):
                self._resolver.announce_waiting(first)
            elif change:
                await self._take_files(first)
                if change is FileChange.OVERWRITTEN:
                    self._registry.stop_retired(replicas)

    async def _take_files(self, replica: Replica) -> None:
        registry, spec = self._registry, replica.spec
        async with registry.changing():
            if replica.id in registry.current_ids():
                entry = await registry.inspect(
                    registry.config, spec.model, Recheck.FILES, spec.variant
                )
                await registry.commit([entry])

    async def _recheck_unavailable(self) -> None:
        seconds = FIRST_RECHECK_SECONDS
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._backend.grown.wait(), seconds)
            self._backend.grown.clear()
            seconds = min(2 * seconds, LONGEST_RECHECK_SECONDS)
            async with self._registry.changing():
                entries = self._registry.entries.values()
                lacking = [each.name for each in entries if len(each.usable) < len(each.replicas)]
                await self._recheck(lacking, Recheck.NOTHING)

    async def _recheck(self, models: Iterable[str], recheck: Recheck) -> None:
        for model in models:
            entry = await self._registry.inspect(self._registry.config, model, recheck)
            if entry.replicas != self._registry.entries[model].replicas:
                await self._registry.commit([entry])
