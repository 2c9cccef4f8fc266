"""A variant with its weights read and its engine probed, and where it fits in memory."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from engines.base import Engine, Loaded
from engines.errors import EngineError
from engines.fit import Budget, Device, DeviceKind, Fit, NoFit, Room
from engines.model_info import ModelInfo
from engines.registry import engine_named
from engines.sizing import format_bytes, on_offer
from engines.spec import Feature, Spec, Speculation, Task
from engines.weights.base import fingerprint
from gateway.config.schema import VariantConfig
from gateway.memory import corrections
from gateway.memory.budgets import chosen_budget, default_budgets, host_of, spanning_budgets
from gateway.memory.corrections import Correction, plausible
from gateway.memory.devices import HOST, node_of, usual_reserve_bytes
from gateway.memory.drivers import UnifiedDevice

_NOWHERE = Budget((), Room(Device(HOST, DeviceKind.CPU, 0), 0))


@dataclass(kw_only=True, eq=False)
class ResolvedVariant:
    spec: Spec
    engine: Engine
    info: ModelInfo | None
    features: frozenset[Feature]
    version: str
    build: str = ""
    """Which install of the engine would serve, for people."""
    identity: str
    """Changes with the engine's version, the weights, the settings and the hardware."""
    spec_error: str | None
    """What is wrong with its settings or weights. If set, it cannot even be sized."""
    missing_engine: str | None
    chosen_devices: tuple[str, ...]
    devices: Mapping[str, Device]
    """Not a copy: nodes may join."""
    measured: Mapping[str, Correction] = field(default_factory=dict)
    """What the last load showed of the estimate, by device."""
    obstacles: dict[str, str] = field(default_factory=dict)
    """In a cluster, why it cannot run on a node, by the node's name; empty for this machine."""
    failed_nodes: set[str] = field(default_factory=set)
    """The nodes where it recently failed to start. They are used only if no other will do."""

    @property
    def task(self) -> Task:
        return self.spec.task or (self.info.task if self.info else Task.CHAT)

    @property
    def unavailable(self) -> str | None:
        return self.spec_error or self.missing_engine

    @property
    def _has_no_estimate(self) -> bool:
        return self.spec.weights is None and self.spec.memory_bytes is None

    def fit(self, room: Mapping[str, int]) -> Fit | NoFit:
        """The best place and settings within the bytes on offer, by device. Pure and quick."""
        if self.spec_error:
            return NoFit(self.spec_error)
        if self.engine.traits.external:
            return self.engine.fit(self.spec, self.info, _NOWHERE)
        expected = self.info.loaded_bytes if self.info else 0
        confirmed = {n: each.error_bytes for n, each in self.measured.items() if each.confirmed}
        errors = {
            name: each.error_bytes
            for name, each in self.measured.items()
            if each.confirmed or plausible(each.error_bytes, expected)
        }
        fit = self._corrected(room, errors)
        if errors != confirmed and (isinstance(fit, NoFit) or fit.spilled_bytes):
            # What is not confirmed may make settings more modest, and no more than that.
            sure = self._corrected(room, confirmed)
            if isinstance(sure, Fit) and (isinstance(fit, NoFit) or not sure.spilled_bytes):
                return sure
        return fit

    def place_among(self, nodes: Collection[str]) -> None:
        """Set `missing_engine` if `obstacles` rules out a chosen node, or every one of these."""
        if self.missing_engine:
            self.obstacles[""] = self.missing_engine
        chosen = set(map(node_of, self.chosen_devices))
        counted = chosen or {"", *nodes}
        blocked = sorted(counted & self.obstacles.keys())
        nowhere = blocked and (chosen or len(blocked) == len(counted))
        self.missing_engine = self.obstacle_on(blocked[-1]) if nowhere else None

    def obstacle_on(self, node: str) -> str:
        return f"On {node or 'this machine'}: {self.obstacles[node]}"

    def correct(
        self,
        fit: Fit,
        loaded: Loaded,
        measured: Mapping[str, int],
        by_difference: Mapping[str, int] = {},
    ) -> None:
        """Learn from a load with these settings, for this run and later ones. Blocks."""
        # A load with warnings did not follow the plan, so it cannot correct the estimate.
        if self.spec.memory_bytes is not None or loaded.warnings:
            return
        if found := corrections.seen(fit, loaded, measured, by_difference, self.measured):
            self.measured = {**self.measured, **found}
            corrections.save(self.identity, self.measured)

    def _corrected(self, room: Mapping[str, int], errors: Mapping[str, int]) -> Fit | NoFit:
        if self._has_no_estimate and not self.chosen_devices:  # It takes the same on any GPU.
            gpus = [
                n for n, device in list(self.devices.items()) if device.kind is not DeviceKind.CPU
            ]
            if sizes := [errors[name] for name in gpus if name in errors]:
                errors = {**dict.fromkeys(gpus, max(sizes)), **errors}
        # Only an estimate that proved too low changes the room. One that proved too high gets no
        # larger settings, since those would be a guess.
        room = {name: size - max(0, errors.get(name, 0)) for name, size in room.items()}
        if self.failed_nodes:
            elsewhere = {n: s for n, s in room.items() if node_of(n) not in self.failed_nodes}
            if isinstance(fit := self._place(elsewhere, errors), Fit) and not fit.spilled_bytes:
                return fit
        return self._place(room, errors)

    def _place(self, room: Mapping[str, int], errors: Mapping[str, int]) -> Fit | NoFit:
        devices, spans = self.devices, self.engine.traits.spans_nodes
        problems = self._device_problems()
        if self.chosen_devices:
            if unsuited := [problems[name] for name in self.chosen_devices if name in problems]:
                return NoFit(unsuited[0], no_device=True)
            budget = chosen_budget(self.chosen_devices, devices, room, spans=spans)
            return budget if isinstance(budget, NoFit) else self._best([budget], errors)
        if self.obstacles and not self.missing_engine:  # one that runs nowhere is still sized
            devices = {n: d for n, d in devices.items() if d.node not in self.obstacles}
        if problems:
            devices = {name: device for name, device in devices.items() if name not in problems}
            if all(device.kind is DeviceKind.CPU for device in devices.values()):
                return NoFit(next(iter(problems.values())), no_device=True)
        best = self._best(default_budgets(devices, room, splits=self.engine.traits.splits), errors)
        if isinstance(best, NoFit) and spans and self._outgrows_nodes(devices, room):
            spanning = self._best(spanning_budgets(devices, room), errors)
            return spanning if isinstance(spanning, Fit) else best
        return best

    def _device_problems(self) -> dict[str, str]:
        """Why the engine cannot run on a device, such as a card that is too old for its build."""
        devices = list(self.devices.items())
        asked = ((name, self.engine.device_problem(self.spec, d)) for name, d in devices)
        return {name: problem for name, problem in asked if problem}

    def _outgrows_nodes(self, devices: Mapping[str, Device], room: Mapping[str, int]) -> bool:
        """True if no single node could hold it even when empty, so eviction cannot help."""
        empty = {n: d.total_bytes - usual_reserve_bytes(d) for n, d in devices.items() if n in room}
        return len({devices[name].node for name in empty}) > 1 and isinstance(
            self._best(default_budgets(devices, empty, splits=True), {}), NoFit
        )

    def _best(self, budgets: Iterable[Budget], errors: Mapping[str, int]) -> Fit | NoFit:
        """The first that spills nothing, or else the fastest."""
        best: Fit | NoFit = NoFit("No device that it could run on is on offer.")
        for budget in budgets:
            result = self._within(budget, errors)
            if isinstance(result, Fit) and not result.spilled_bytes:
                return result
            if isinstance(best, NoFit) or (isinstance(result, Fit) and result.pace > best.pace):
                best = result
        return best

    def _within(self, budget: Budget, errors: Mapping[str, int]) -> Fit | NoFit:
        if self.spec.memory_bytes is None:
            fit = self.engine.fit(self.spec, self.info, budget)
        else:
            fit = self._within_stated(self.spec.memory_bytes, budget)
        if isinstance(fit, NoFit):
            return fit
        footprint, applied = dict(fit.footprint), {}
        offered = {room.device.name: room.free_bytes for room in budget.compute}
        unsized = [name for name in offered if self._has_no_estimate and name not in errors]
        for device in fit.devices:
            error = errors.get(device.name, 0)
            if device.name in unsized:
                if not offered[device.name]:
                    return NoFit(f"Its size is not known yet, and {device.name} has nothing free.")
                if device.kind is not DeviceKind.CPU:  # It keeps all this, unless measured at less.
                    error = offered[device.name]
            elif error > 0 and not offered.get(device.name):
                need = format_bytes(footprint.get(device.name, 0) + error)
                return NoFit(f"It last took {need} on {device.name}, and there is less free.")
            if error:
                applied[device.name] = max(error, -footprint.get(device.name, 0))
            footprint[device.name] = footprint.get(device.name, 0) + applied.get(device.name, 0)
            if isinstance(device, UnifiedDevice):
                host = host_of(device)
                footprint[host] = footprint.get(host, 0) + footprint[device.name]
        offered_bytes = sum(offered[name] for name in unsized) if unsized else None
        return replace(fit, footprint=footprint, corrections=applied, offered_bytes=offered_bytes)

    def _within_stated(self, size: int, budget: Budget) -> Fit | NoFit:
        """`memory` is the footprint, and the estimate only chooses settings to suit it."""
        if any(room.free_bytes < size for room in budget.compute):
            return NoFit(
                f"It needs {format_bytes(size)} by its `memory` setting, and "
                f"{on_offer(*budget.compute)}."
            )
        # If the estimate says that nothing fits, trust the user, and find the smallest settings
        # by doubling the room until something does.
        for doublings in range(16):
            rooms = tuple(Room(room.device, size << doublings) for room in budget.compute)
            host = rooms[0] if rooms[0].device == budget.host.device else budget.host
            fit = self.engine.fit(self.spec, self.info, Budget(rooms, host))
            if isinstance(fit, Fit):
                stated = {device.name: size for device in fit.devices}
                return replace(fit, footprint={**fit.footprint, **stated})
        return fit


def resolve(spec: Spec, variant: VariantConfig, devices: Mapping[str, Device]) -> ResolvedVariant:
    """Read a variant's headers and probe its engine. Blocks. Errors go in the result."""
    engine = engine_named(spec.engine)
    info, version, build, spec_error, missing_engine = None, "", "", None, None
    features: frozenset[Feature] = frozenset()
    try:
        engine.validate(spec)
        info = engine.inspect(spec)
        features = engine.features(spec, info)
    except EngineError as error:
        spec_error = str(error)
    try:
        version = engine.probe(spec)
        build = engine.describe(spec) or version
    except EngineError as error:
        missing_engine = str(error)

    # Renaming a variant or changing its key changes nothing that was measured.
    settings = replace(spec, model="", variant="", api_key=None)
    hardware = [(d.name, d.label, d.total_bytes) for d in list(devices.values()) if not d.node]
    identity = fingerprint(
        version,
        info.identity if info else spec.remote_model or spec.model,
        settings,
        sorted(spec.env.items()),
        variant.device,
        hardware,
        *([] if spec.speculation is Speculation.AUTO else [spec.speculation.value]),
    )
    return ResolvedVariant(
        spec=spec,
        engine=engine,
        info=info,
        features=frozenset(f for f in Feature if variant.supports.get(f, f in features)),
        version=version,
        build=build,
        identity=identity,
        spec_error=spec_error,
        missing_engine=missing_engine,
        chosen_devices=variant.device,
        devices=devices,
        measured=corrections.load(identity),
    )
