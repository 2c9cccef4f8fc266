"""The runtime as the rest of the gateway sees it: its parts, wired together."""

import asyncio
from collections.abc import Callable
from importlib.metadata import version
from time import monotonic
from typing import Self

from engines.model_info import ModelInfo
from engines.progress import Progress
from gateway.config.errors import ConfigError
from gateway.config.schema import Config
from gateway.errors import Code, GatewayError
from gateway.runtime.backend import Backend
from gateway.runtime.controls import Controls
from gateway.runtime.dispatcher import Dispatcher
from gateway.runtime.events import EventBus
from gateway.runtime.health import HealthMonitor
from gateway.runtime.keys import Keyring
from gateway.runtime.library import LiveLibrary
from gateway.runtime.memory_monitor import MemoryMonitor
from gateway.runtime.registry import ModelRegistry
from gateway.runtime.relay import Relay
from gateway.runtime.reloads import Reloader
from gateway.runtime.resolver import Resolver
from gateway.runtime.response_store import ResponseStore
from gateway.runtime.status import ModelStatus, ModelStatuses, Status, device_statuses
from gateway.runtime.supervisor import Supervisor
from gateway.runtime.tasks import Tasks, in_thread
from gateway.runtime.watcher import VariantWatcher
from gateway.scheduling.types import QueueLimits, State

TICK_SECONDS = 0.25
POLL_SECONDS = 1.0
SAVE_SECONDS = 60.0
SAVE_KEYS_SECONDS = 2.0  # what a crash can lose of their use
MODELS_PER_SLICE = 20  # Their statuses take about 2 ms.


class Runtime:
    """An async context manager: no engine runs before it is entered, or after it is left."""

    def __init__(
        self,
        config: Config,
        *,
        reread: Callable[[], Config] | None = None,
        progress: Progress | None = None,
        backend: Backend | None = None,
        preload_best: bool = False,
    ) -> None:
        """With `preload_best`, one variant is preloaded: the best of the first usable model."""
        self.events = events = EventBus()
        self.on_reload: list[Callable[[Config], None]] = []
        self._reread = reread
        self._preload_best = preload_best
        self._started = monotonic()
        self._version = version("gearshift")
        self._tasks = Tasks()
        self._backend = backend = backend or Backend(progress or Progress())
        self._dispatcher = dispatcher = Dispatcher(_queue_limits(config), events)
        resolver = Resolver(backend, events)
        self._registry = registry = ModelRegistry(
            config, dispatcher, backend, resolver, events, self._tasks
        )
        self._reloader = Reloader(registry, resolver, dispatcher, events)
        self._watcher = VariantWatcher(registry, resolver, backend)

        def current() -> Config:
            return registry.config

        self._memory = MemoryMonitor(backend, dispatcher, events)
        self._health = health = HealthMonitor(dispatcher, events, self._tasks, current)
        self._supervisor = Supervisor(
            dispatcher,
            backend,
            self._memory,
            health,
            events,
            registry,
            self._reloader,
            self._watcher,
        )
        self._reloading = asyncio.Lock()
        self.responses = ResponseStore(lambda: registry.config.limits)
        self.library = LiveLibrary(registry, events, self._tasks)
        self._model_statuses = ModelStatuses(dispatcher.scheduler, registry, self.library)
        self.keys = Keyring(events)
        self.on_reload.append(self.keys.warn_of_unknown_models)

        relay = Relay(dispatcher, health, events, current)
        controls = Controls(registry, dispatcher, backend, self._tasks)
        self.model = registry.model
        self.refresh_models = self.library.refresh
        self.save_profiles = registry.save_profiles
        self.stream = relay.stream
        self.complete = relay.complete
        self.embed = relay.embed
        self.rerank = relay.rerank
        self.count_tokens = relay.count_tokens
        self.tokenize = relay.tokenize
        self.detokenize = relay.detokenize
        self.plan_load = controls.plan_load
        self.load = controls.load
        self.unload = controls.unload
        self.engine_log = controls.engine_log

    async def __aenter__(self) -> Self:
        await self._use_devices(self.config)
        await self.library.open()
        self._registry.open(self.library.models.keys(), preload_best=self._preload_best)
        self._watcher.open(self._tasks)
        self._tasks.spawn(self._supervisor.take_commands())
        self._tasks.every(TICK_SECONDS, self._tick)
        self._tasks.every(POLL_SECONDS, self._memory.read)
        self._tasks.every(POLL_SECONDS, self._health.poll_metrics)
        self._tasks.every(POLL_SECONDS, self.responses.trim)
        self._tasks.every(SAVE_SECONDS, self._registry.save_profiles)
        self._tasks.every(SAVE_KEYS_SECONDS, self.keys.save)
        self.keys.warn_of_unknown_models(self.config)
        return self

    async def __aexit__(self, *_: object) -> None:
        self.abort()
        await self._tasks.cancel()
        await self.keys.save(last=True)
        await self._supervisor.close()
        await self._registry.save_profiles()
        await self._backend.close()
        self.library.close()

    @property
    def config(self) -> Config:
        return self._registry.config

    @property
    def ready(self) -> bool:
        """Every model's weights have been read, and each preloaded model has a ready variant."""
        state = self._dispatcher.scheduler.state
        for name in self.config.models:
            entry = self._registry.entries.get(name)
            if entry is None:
                return False
            preloaded = any(r.config.preload or r.config.replicas.min for r in entry.replicas)
            if preloaded and not any(
                state(replica.id) is State.READY for replica in self._dispatcher.replicas_of(name)
            ):
                return False
        return True

    def status(self) -> Status:
        return self._status_with(list(self._model_statuses))

    async def status_in_slices(self) -> Status:
        """For a route. It lets streams run meanwhile, so its models are of different moments."""
        models = []
        for model in self._model_statuses:
            models.append(model)
            if len(models) % MODELS_PER_SLICE == 0:
                await asyncio.sleep(0)
        return self._status_with(models)

    def _status_with(self, models: list[ModelStatus]) -> Status:
        scheduler = self._dispatcher.scheduler
        return Status(
            version=self._version,
            uptime_seconds=monotonic() - self._started,
            ready=self.ready,
            problems=self._backend.problems + self.keys.problems + self._reloader.rollbacks,
            keys=self.keys.statuses(self.config),
            devices=device_statuses(self._backend.devices, self._memory.readings, scheduler),
            models=models,
            pulls=self.library.pulls,
            unreadable=self.library.unreadable,
        )

    def model_info(self, model: str) -> ModelInfo | None:
        """What the headers say, of the first of its variants whose weights have been read."""
        entry = self._registry.entries.get(model)
        replicas = (entry.usable or entry.replicas) if entry else ()
        return next((r.resolved.info for r in replicas if r.resolved.info), None)

    def keep_alive(self, model: str, seconds: float) -> None:
        """Change the idle timeout of its loaded replicas, until they are next unloaded."""
        for replica in self._dispatcher.replicas_of(model):
            self._dispatcher.scheduler.keep_alive(replica.id, seconds)

    def expires_in(self, model: str) -> float:
        """The seconds until the last of its replicas is unloaded, if no request comes."""
        scheduler, now = self._dispatcher.scheduler, monotonic()
        running = (replica for replica in self._dispatcher.replicas_of(model) if replica.run)
        return max((scheduler.expires_at(r.id, now) - now for r in running), default=0.0)

    async def reload(self) -> None:
        """Put the file's contents and any changed weights in force, or raise with what is not."""
        # Shielded: a client that hangs up must not leave a configuration half applied.
        if problem := await asyncio.shield(self._tasks.spawn(self._reload())):
            raise GatewayError(Code.INVALID_REQUEST, problem)
        if rollbacks := await self._reloader.await_trials():
            message = f"{' '.join(rollbacks)} The rest of the configuration is in force."
            raise GatewayError(Code.INVALID_REQUEST, message)

    def abort(self) -> None:
        """End every request, queued or running, with an error that its client can see."""
        error = GatewayError(Code.ENGINE_UNAVAILABLE, "The server is stopping.", retry_seconds=5)
        self._dispatcher.refuse_all(error)
        for replica in self._dispatcher.replicas.values():
            if replica.run:
                replica.run.stalls.abort(error)

    async def _reload(self) -> str | None:
        async with self._reloading:
            try:
                written = await in_thread(self._reread) if self._reread else None
                async with self.library.added_to(written) as new:
                    await self._reloader.reload(new, lambda: self._use_devices(new))
            except (ConfigError, GatewayError) as error:
                self.events.warn(problem := f"The configuration in force is unchanged. {error}")
                return problem
            self._dispatcher.scheduler.limits = _queue_limits(new)
            for callback in self.on_reload:
                callback(new)
            self.events.info("Reloaded the configuration.")
            return None

    async def _use_devices(self, config: Config) -> None:
        await self._backend.open(config)
        await self._memory.read()

    def _tick(self) -> None:
        self._dispatcher.apply(self._dispatcher.scheduler.tick(monotonic()))
        self._health.check_stalls()


def _queue_limits(config: Config) -> QueueLimits:
    return QueueLimits(
        max_queued=config.limits.max_queued,
        max_queued_bytes=config.limits.max_queued_bytes,
        max_wait_seconds=config.limits.max_wait,
    )
