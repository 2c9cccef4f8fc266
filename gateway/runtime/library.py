"""Keeps the models that a server offers in step with the library, and pulls and removes them."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from contextvars import copy_context
from pathlib import Path
from time import monotonic

from engines.weights import is_hub_reference
from gateway.config.schema import Config
from gateway.errors import Code, GatewayError
from gateway.library import pull as pulling
from gateway.library.details import ModelOrigin
from gateway.library.in_use import Lease
from gateway.library.records import Record
from gateway.library.removal import Removal, not_removable, remove
from gateway.library.scan import Library, LibraryModel, scan
from gateway.runtime.events import EventBus
from gateway.runtime.pulls import Pull
from gateway.runtime.registry import ModelRegistry
from gateway.runtime.status import PullState, PullStatus
from gateway.runtime.tasks import Tasks, in_thread

# Polling needs nothing of the file system, so it works over NFS and in containers too.
POLL_SECONDS = 1.0
LONGEST_POLL_SECONDS = 30.0
STATS_PER_SECOND = 250
"""A large library is polled less often. This many cost a few thousandths of a core."""
REFRESH_SECONDS = 3.0
"""The longest that a request for an unknown name waits for a look at the library."""
SHOWN_SECONDS = 300.0
"""How long a pull that has ended stays in the status."""
MOST_PULLS = 8


class LiveLibrary:
    def __init__(self, registry: ModelRegistry, events: EventBus, tasks: Tasks) -> None:
        self._registry = registry
        self._events = events
        self._tasks = tasks
        self._library = Library()
        self._lease = Lease()
        self._pulls: dict[str, Pull] = {}
        self._pulled_here: set[str] = set()
        self._lock = asyncio.Lock()
        self._refreshing: asyncio.Task[object] | None = None

    @property
    def models(self) -> Mapping[str, LibraryModel]:
        return self._library.models

    @property
    def unreadable(self) -> list[str]:
        return list(self._library.unreadable.values())

    @property
    def pulls(self) -> list[PullStatus]:
        now = monotonic()
        shown = (p for p in self._pulls.values() if now - (p.ended_at or now) < SHOWN_SECONDS)
        self._pulls = {pull.status.name: pull for pull in shown}
        return [pull.status for pull in self._pulls.values()]

    async def open(self) -> None:
        """Comes before the registry opens."""
        notice = "Reading the headers of the library's new models. Later starts are quick."
        slow = asyncio.get_running_loop().call_later(REFRESH_SECONDS, self._events.info, notice)
        async with self.added_to(self._registry.config) as config:
            self._registry.config = config
        slow.cancel()
        self._tasks.spawn(self._watch())

    def close(self) -> None:
        self._lease.release()

    @asynccontextmanager
    async def added_to(self, written: Config | None) -> AsyncIterator[Config]:
        """Gives a configuration, or else the present one, with the library as it is now.

        That counts as being in force unless the block raises.
        """
        async with self._lock:
            config = written or self._written()
            library = await in_thread(scan, config, self._was_pulled_for(config))
            yield library.added_to(config)
            before, self._library = self._library, library
            for path, cause in library.unreadable.items():
                if path not in before.unreadable:
                    self._events.warn(f"The library leaves a model out. {cause}")
            for name in library.models.keys() - before.models.keys():
                for note in library.models[name].notes:
                    self._events.warn(f"{name}: {note}")
            await in_thread(self._lease.hold, set(_sources(config, library)))

    async def refresh(self) -> None:
        """Look at the library now, for a name that may have just been pulled or copied in."""
        with suppress(TimeoutError):
            async with asyncio.timeout(REFRESH_SECONDS):
                if self._refreshing:  # One that is under way may have looked too early.
                    await asyncio.wait([self._refreshing])
                if self._refreshing is None or self._refreshing.done():
                    self._refreshing = self._tasks.spawn(self._update_if_outdated())
                await asyncio.wait([self._refreshing])

    def pull(self, weights: Sequence[str], name: str | None = None) -> Pull:
        """Begin to pull these forms of one model from the hub, or join the pull of that name.

        With no `name`, a pulled model's name in place of `weights` updates it.
        """
        known = self.models.get(weights[0]) if len(weights) == 1 and not name else None
        updating = known is not None and known.origin is ModelOrigin.PULLED
        if known and not updating and not is_hub_reference(known.name):
            message = f"`{known.name}` is served already, from a folder that Gearshift only reads."
            raise GatewayError(Code.INVALID_REQUEST, f"{message} Use it as it is.", param="model")
        sources = [] if updating else [pulling.hub_reference(text) for text in weights]
        if not name and len(weights) != 1:
            message = "Several forms of one model need a `name`."
            raise GatewayError(Code.INVALID_REQUEST, message, param="name")
        name = pulling.checked_name(name or (weights[0] if updating else sources[0]))
        if name in self._written().names:
            message = f"The configuration has a model `{name}` already. Give this one another name."
            raise GatewayError(Code.INVALID_REQUEST, message, param="name")
        running = {each.name: each for each in self.pulls if each.state is PullState.RUNNING}
        if name in running:
            if running[name].weights != sources:
                message = (
                    f"Other weights are being pulled as `{name}`. Wait for that, or cancel it."
                )
                raise GatewayError(Code.INVALID_REQUEST, message, param="name")
            return self._pulls[name]
        if len(running) >= MOST_PULLS:
            message = f"{MOST_PULLS} pulls are under way. Wait for one, or cancel one."
            raise GatewayError(Code.QUEUE_FULL, message, retry_seconds=30)
        pull = self._pulls[name] = Pull(name, sources)
        self._tasks.spawn(self._run(pull))
        return pull

    async def cancel(self, name: str) -> PullStatus:
        """What it has downloaded stays, for another pull to resume or a removal to free."""
        if (pull := self._pulls.get(name)) is None:
            message = f"No model `{name[:200]}` is being pulled."
            raise GatewayError(Code.MODEL_NOT_FOUND, message, param="model")
        pull.cancel()
        with suppress(TimeoutError):  # It may be waiting for the hub.
            await asyncio.wait_for(pull.ended(), REFRESH_SECONDS)
        return pull.status

    async def remove(self, name: str) -> Removal:
        """Return once the model is no longer offered. Its running requests finish."""
        if name in self._written().names:
            message = f"`{name}` is in the configuration. Take it out of that, and reload."
            raise GatewayError(Code.INVALID_REQUEST, message, param="model")
        if (model := self.models.get(name)) and model.origin is not ModelOrigin.PULLED:
            raise not_removable(model)
        if name in self._pulls:
            await self.cancel(name)
        elif model is None and not self._written().serves_library:
            message = f"There is no model `{name[:200]}`."
            raise GatewayError(Code.MODEL_NOT_FOUND, message, param="model")
        try:
            removal = await in_thread(remove, name)
        except OSError as error:
            raise GatewayError(
                Code.INVALID_REQUEST, f"Removing `{name}` failed: {error}"
            ) from error
        self._pulls.pop(name, None)
        self._pulled_here.discard(name)
        await asyncio.shield(self._tasks.spawn(self._update()))
        return removal

    async def _run(self, pull: Pull) -> None:
        name, sources = pull.status.name, pull.status.weights
        configuration = _file_of(self._registry.config)

        def fetch() -> None:
            plan = pulling.plan_pull(name, sources or pulling.sources_of(name))
            pulling.pull(plan, pull, configuration)

        async def work() -> None:
            await in_thread(copy_context().run, fetch)
            self._pulled_here.add(name)
            await self._update()

        await pull.run(work)
        if pull.status.state is PullState.FAILED:
            self._events.warn(f"{name} could not be pulled. {pull.status.error}")

    async def _watch(self) -> None:
        seconds = 0.0
        while True:
            await asyncio.sleep(min(max(POLL_SECONDS, seconds), LONGEST_POLL_SECONDS))
            await self.refresh()
            seconds = len(self._library.stamps) / STATS_PER_SECOND

    async def _update_if_outdated(self) -> None:
        if await in_thread(self._library.is_outdated):
            await self._update()

    async def _update(self) -> None:
        async with self.added_to(None) as config:
            written = self._written().models
            before = {name: model.config for name, model in self.models.items()}
            after = {name: model for name, model in config.models.items() if name not in written}
            changed = {name: model for name, model in after.items() if model != before.get(name)}
            if changed or before.keys() - after.keys():
                await self._registry.change_models(changed, before.keys() - after.keys())
        for name in sorted(after.keys() - before.keys()):
            self._events.info(f"{name} is new in the library.")
        for name in sorted(before.keys() - after.keys()):
            self._events.info(f"{name} has gone from the library.")

    def _written(self) -> Config:
        config = self._registry.config
        return config.with_models({n: m for n, m in config.models.items() if n not in self.models})

    def _was_pulled_for(self, config: Config) -> Callable[[Record], bool]:
        names, file = frozenset(self._pulled_here), _file_of(config)
        return lambda record: record.name in names or file in record.configurations


def _file_of(config: Config) -> str | None:
    return str(Path(config.origin.name).absolute()) if config.origin.lines else None


def _sources(config: Config, library: Library) -> Iterator[str]:
    """Pulled models are left out, and so is the hub's cache, where they would be seen again."""
    own = (ModelOrigin.FOLDER, ModelOrigin.OLLAMA)
    in_folders = (model.config for model in library.models.values() if model.origin in own)
    for model in (*config.models.values(), *in_folders):
        for each in model.variants.values():
            yield from filter(None, (each.weights, each.draft, each.mmproj, *each.lora.values()))
