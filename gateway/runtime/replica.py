"""A replica and its running engine. The scheduler, not this, holds the replica's state."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from engines.activity import Activity
from engines.base import Instance
from engines.fit import Fit
from engines.folders import state_dir
from engines.messages import EngineMetrics
from engines.saved_prompts import SavedPrompts
from engines.spec import Feature, Spec, Task
from gateway.config.schema import VariantConfig
from gateway.memory.variant import ResolvedVariant
from gateway.runtime.events import Change, Changed
from gateway.runtime.stalls import StallDetector
from gateway.scheduling.types import Prior, Reason, ReplicaId, ReplicaSpec, Role

DEFAULT_IDLE_SECONDS = 15 * 60.0


@dataclass(eq=False)
class EngineRun:
    """One run of a replica's engine, from when it is ready until it stops."""

    instance: Instance
    fit: Fit
    stalls: StallDetector
    measured: Mapping[str, int] = field(default_factory=dict)
    """The bytes that it holds, on the devices where that can be measured."""
    metrics: EngineMetrics | None = None
    lost: asyncio.Event = field(default_factory=asyncio.Event)
    """It has died or stalled."""
    cause: str = ""
    running_at_loss: int = 0
    """How many requests it had when it was lost."""
    ending: bool = False
    """It is being stopped, so its exit is no fault."""
    faults_in_a_row: int = 0

    @property
    def spilled_bytes(self) -> int:
        reported = self.instance.loaded.spilled_bytes
        return self.fit.spilled_bytes if reported is None else reported

    @property
    def local_build(self) -> str | None:
        """The install that it started from, if on this machine: no node's installs are watched."""
        return None if any(d.node for d in self.fit.devices) else self.instance.loaded.build

    @property
    def compromises(self) -> tuple[str, ...]:
        return self.fit.compromises + self.instance.loaded.warnings


@dataclass(eq=False, kw_only=True)
class Replica:
    """One copy of a variant, under one configuration."""

    id: ReplicaId
    index: int
    config: VariantConfig
    role: Role
    resolved: ResolvedVariant
    run: EngineRun | None = None
    activity: Activity | None = None
    """Of the supervisor's command that is under way."""
    output_tokens: int = 0
    saved_prompts: SavedPrompts | None = None
    has_started: bool = False
    forerunners: Sequence["Replica"] = ()
    """Those that a reload has put it in place of, until its own settings are known to work."""

    @property
    def spec(self) -> Spec:
        return self.resolved.spec

    @property
    def label(self) -> str:
        return f"{self.spec.model} / {self.spec.variant}"

    @property
    def build(self) -> str:
        return (self.run and self.run.instance.loaded.build) or self.resolved.build

    @property
    def vision_problem(self) -> str | None:
        return self.resolved.info.vision_problem if self.resolved.info else None

    @property
    def log_file(self) -> Path:
        copy = f".{self.index}" if self.index else ""
        # A name may hold any character, and a file name only 255 bytes.
        model, variant = (quote(n, safe="")[-100:] for n in (self.spec.model, self.spec.variant))
        return state_dir() / "logs" / f"{model}.{variant}{copy}.log"

    def for_scheduler(self, profile: Mapping[str, Any] | None) -> ReplicaSpec:
        config, traits = self.config, self.resolved.engine.traits
        preload = config.preload and self.index == 0
        if (idle := config.idle_timeout) is None:
            idle = "never" if preload else DEFAULT_IDLE_SECONDS
        return ReplicaSpec(
            id=self.id,
            model=self.spec.model,
            name=self.spec.variant,
            index=self.index,
            fit=self.resolved.fit,
            role=self.role,
            features=self.resolved.features,
            feature_problems={Feature.VISION: self.vision_problem} if self.vision_problem else {},
            adapters=frozenset(config.lora),
            encoder=self.resolved.task is not Task.CHAT,
            prior=Prior(
                speed=config.speed or traits.speed,
                prompt_speed=None if config.speed else traits.prompt_speed,
                stated=bool(config.speed),
                start_seconds=traits.start_seconds
                if config.start_time is None
                else config.start_time,
            ),
            profile=profile,
            preload=preload,
            resident=self.index < config.replicas.min,
            idle_seconds=None if idle == "never" else idle,
            unavailable=self.resolved.unavailable,
        )

    def changed(self, what: Change, reason: Reason, seconds: float | None = None) -> Changed:
        return Changed(
            model=self.spec.model,
            variant=self.spec.variant,
            engine=self.spec.engine,
            what=what,
            reason=reason,
            seconds=seconds,
        )
