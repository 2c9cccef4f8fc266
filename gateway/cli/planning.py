"""How each variant would run, worked out as the server would, for `plan` and `check`."""

from collections.abc import Iterator
from dataclasses import dataclass

from engines.fit import Fit, NoFit
from engines.sizing import format_bytes
from gateway.cli.survey import Survey
from gateway.config.schema import Config
from gateway.memory.variant import ResolvedVariant
from gateway.runtime.registry import roles
from gateway.scheduling.placement import fit_beside
from gateway.scheduling.types import Role


@dataclass(frozen=True)
class Planned:
    resolved: ResolvedVariant
    now: Fit | NoFit
    alone: Fit | NoFit
    """On devices that nothing else is using."""

    @property
    def remarks(self) -> Iterator[str]:
        """Whole sentences: the verdict first, then all that a user should know before starting."""
        now, info = self.now, self.resolved.info
        yield now.reason
        if isinstance(now, Fit) and (rest := [c for c in now.compromises if c not in now.reason]):
            yield f"To fit: {', '.join(rest)}."
        if isinstance(self.alone, Fit) and _is_worse(now, self.alone):
            yield f"Some memory is in use now. Without that: {self.alone.reason}"
        if not self.resolved.missing_engine:
            yield from map(self.resolved.obstacle_on, self.resolved.obstacles)
        if info and (self.resolved.spec.context or 0) > info.trained_context:
            yield (
                f"`context` is above the {info.trained_context:,} tokens that it was trained on, "
                "which an engine may refuse or lower."
            )
        if info and info.converted and isinstance(now, Fit):
            yield (
                f"Its safetensors are converted once to {info.precision}, which takes "
                f"{format_bytes(info.weights_bytes)} of disk."
            )


def plan_variants(config: Config, survey: Survey) -> list[Planned]:
    offers, variants = survey.offers, survey.variants
    room = {name: offer.room_bytes for name, offer in offers.items()}
    capacity = {name: offer.capacity_bytes for name, offer in offers.items()}

    planned = []
    for name, model in config.models.items():
        family = [resolved for resolved in variants if resolved.spec.model == name]
        switched_among = [
            resolved
            for resolved, role in zip(family, roles(model, family), strict=True)
            if role is Role.AUTO and not resolved.spec_error
        ]
        for resolved in family:
            siblings = [other.fit for other in switched_among if other is not resolved]
            now = fit_beside(resolved.fit, room, siblings)
            planned.append(Planned(resolved, now, fit_beside(resolved.fit, capacity, siblings)))
    return planned


def _is_worse(now: Fit | NoFit, alone: Fit) -> bool:
    return isinstance(now, NoFit) or now.pace < 0.9 * alone.pace
