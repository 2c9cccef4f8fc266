"""Which variants can serve this request? Nothing here is about which is fastest."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import TypeAlias

from msgspec import Struct

from engines.fit import Fit, NoFit
from engines.spec import Feature
from gateway.errors import Code, GatewayError
from gateway.scheduling.lifecycle import UP
from gateway.scheduling.runner import Runner
from gateway.scheduling.types import ReplicaId, Role, State

Prospect: TypeAlias = Callable[[Runner], Fit | NoFit]

# How soon to suggest trying again when another program holds the memory.
MEMORY_RETRY_SECONDS = 30.0


class Need(Struct, frozen=True):
    """The part of a request that decides who can serve it. Equal needs wait in one line."""

    features: frozenset[Feature]
    adapter: str | None
    pin: str | None
    min_context: int
    preferred_context: float = 0.0
    avoid: frozenset[ReplicaId] = frozenset()


def candidates(
    model: str, runners: Sequence[Runner], need: Need, prospect: Prospect, now: float
) -> list[Runner] | GatewayError:
    """The equally suitable variants to choose among, running or not; or why there are none."""
    capable = capable_of(model, runners, need)
    if isinstance(capable, GatewayError):
        return capable

    def reluctance(runner: Runner) -> tuple[bool, ...]:
        # An estimated length is no reason to send a prompt to a fallback, so it comes last.
        return (
            runner.id in need.avoid,
            runner.health.suspect,
            runner.variant.role is Role.FALLBACK,
            runner.context < need.preferred_context,
        )

    for _, group in groupby(sorted(capable, key=reluctance), key=reluctance):
        tier = [runner for runner in group if runner.state is not State.FAILED]
        if any(can_run(runner, need, prospect) for runner in sorted(tier, key=_not_up)):
            return tier
    crashed = [r for r in capable if r.state is State.FAILED and not r.health.cannot_start]
    return crashed or _obstacle(capable, need, prospect, now)


def can_run(runner: Runner, need: Need, prospect: Prospect) -> bool:
    if runner.state in UP and runner.context >= need.min_context:
        return True
    fit = prospect(runner)
    return isinstance(fit, Fit) and (fit.context or math.inf) >= need.min_context


def _not_up(runner: Runner) -> bool:
    """Sorts first those for which `can_run` needs no fitting."""
    return runner.state not in UP


def capable_of(model: str, runners: Sequence[Runner], need: Need) -> list[Runner] | GatewayError:
    """By what variants are, whatever state they are in."""
    found = [r for r in runners if not r.retired or r.state is State.READY]
    if not found:
        return GatewayError(Code.MODEL_NOT_FOUND, f"The model `{model}` is no longer configured.")
    names = ", ".join(dict.fromkeys(runner.name for runner in found))
    if need.pin is None:
        found = [runner for runner in found if runner.variant.role is not Role.PINNED]
        problem = f"Every variant of `{model}` has the role pinned."
    else:
        found = [runner for runner in found if runner.name == need.pin]
        problem = f"`{model}` has no variant `{need.pin[:100]}`."
    if not found:
        message = f"{problem} Set x-gearshift-variant to one of: {names}."
        return GatewayError(Code.INVALID_REQUEST, message)

    subject = f"The variant `{need.pin}` of `{model}`" if need.pin else f"`{model}`"
    able = [runner for runner in found if _has(runner, need)]
    usable = [runner for runner in able if not runner.unavailable]
    # An unavailable variant may not know its features, so a pin to it is told what is wrong.
    unavailable = [runner for runner in able or found if runner.unavailable]
    if not usable and len(unavailable) == len(able or found):
        causes = " ".join(dict.fromkeys(f"{r.name}: {r.unavailable}" for r in unavailable))
        return GatewayError(Code.ENGINE_UNAVAILABLE, f"{subject} cannot run. {causes}")
    if not usable:
        lacking = {f for f in need.features if any(f not in r.variant.features for r in found)}
        wanted = [*sorted(lacking), *([f"the adapter `{need.adapter}`"] if need.adapter else [])]
        return GatewayError(
            Code.INVALID_REQUEST,
            f"{subject} cannot serve a request that needs {' and '.join(wanted)}. "
            "Leave that out, or use a variant that supports it.",
        )

    if long_enough := [runner for runner in usable if runner.reach >= need.min_context]:
        return long_enough
    return GatewayError(
        Code.CONTEXT_LENGTH_EXCEEDED,
        f"{subject} has a maximum context length of {max(r.reach for r in usable):.0f} tokens, "
        f"and this request needs at least {need.min_context}. "
        "Shorten the prompt, or raise the variant's `context`.",
        param="messages",
    )


def _has(runner: Runner, need: Need) -> bool:
    variant = runner.variant
    has_adapter = need.adapter is None or need.adapter in variant.adapters
    return has_adapter and need.features <= variant.features


def _obstacle(capable: list[Runner], need: Need, prospect: Prospect, now: float) -> GatewayError:
    """Why none of these can be brought up."""
    if failed := [runner for runner in capable if runner.state is State.FAILED]:
        causes = dict.fromkeys(f"`{r.label}` failed to start: {r.health.cause}" for r in failed)
        retry_seconds = max(1.0, min(runner.health.retry_at for runner in failed) - now)
        return GatewayError(Code.ENGINE_UNAVAILABLE, " ".join(causes), retry_seconds=retry_seconds)
    too_short = f"There is no room for a context of {need.min_context} tokens."
    causes = dict.fromkeys(
        f"{r.name}: {fit.reason if isinstance(fit := prospect(r), NoFit) else too_short}"
        for r in capable
    )
    passing = any(isinstance(runner.ideal, Fit) for runner in capable)
    return GatewayError(
        Code.INSUFFICIENT_MEMORY,
        f"No variant of `{capable[0].model}` fits in memory. {' '.join(causes)} "
        + ("Free the memory that other programs hold." if passing else "See `gearshift plan`."),
        retry_seconds=MEMORY_RETRY_SECONDS if passing else None,
    )
