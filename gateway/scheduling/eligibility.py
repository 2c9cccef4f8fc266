"""Which replicas can serve a request. Nothing here is about which is fastest."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import TypeAlias

from msgspec import Struct

from engines.fit import Fit, NoFit
from engines.spec import Feature
from gateway.errors import Code, GatewayError
from gateway.scheduling.lifecycle import UP
from gateway.scheduling.replica import ReplicaState
from gateway.scheduling.types import ReplicaId, Role, State

BestFit: TypeAlias = Callable[[ReplicaState], Fit | NoFit]

# How soon to suggest trying again when another program holds the memory.
MEMORY_RETRY_SECONDS = 30.0


class Need(Struct, frozen=True):
    """The part of a request that decides who can serve it. Equal needs share a subqueue."""

    features: frozenset[Feature]
    adapter: str | None
    pin: str | None
    min_context: int
    preferred_context: float = 0.0
    avoid: frozenset[ReplicaId] = frozenset()
    wants: frozenset[Feature] = frozenset()


def candidates(
    model: str, replicas: Sequence[ReplicaState], need: Need, best_fit: BestFit, now: float
) -> list[ReplicaState] | GatewayError:
    """The equally suitable replicas to choose among, running or not; or why there are none."""
    capable = capable_of(model, replicas, need)
    if isinstance(capable, GatewayError):
        return capable

    def penalties(replica: ReplicaState) -> tuple[bool, ...]:
        # Neither a want nor an estimated length is a reason to send a prompt to a fallback.
        return (
            replica.id in need.avoid,
            replica.backoff.suspect,
            replica.spec.role is Role.FALLBACK,
            *(want not in replica.spec.features for want in sorted(need.wants)),
            replica.context < need.preferred_context,
        )

    for _, group in groupby(sorted(capable, key=penalties), key=penalties):
        tier = [replica for replica in group if replica.state is not State.FAILED]
        # Those that are up are checked first, since they need no fitting.
        if any(_can_run(r, need, best_fit) for r in sorted(tier, key=lambda r: r.state not in UP)):
            return tier
    crashed = [r for r in capable if r.state is State.FAILED and not r.backoff.cannot_start]
    return crashed or _start_error(capable, need, best_fit, now)


def _can_run(replica: ReplicaState, need: Need, best_fit: BestFit) -> bool:
    if replica.state in UP and replica.context >= need.min_context:
        return True
    fit = best_fit(replica)
    return isinstance(fit, Fit) and (fit.context or math.inf) >= need.min_context


def capable_of(
    model: str, replicas: Sequence[ReplicaState], need: Need
) -> list[ReplicaState] | GatewayError:
    """Filters by role, features and context, whether or not the replicas are running."""
    found = [r for r in replicas if not r.retired or r.state is State.READY]
    if not found:
        return GatewayError(Code.MODEL_NOT_FOUND, f"The model `{model}` is no longer configured.")
    names = ", ".join(dict.fromkeys(replica.name for replica in found))
    if need.pin is None:
        found = [replica for replica in found if replica.spec.role is not Role.PINNED]
        problem = f"Every variant of `{model}` has the role pinned."
    else:
        found = [replica for replica in found if replica.name == need.pin]
        problem = f"`{model}` has no variant `{need.pin[:100]}`."
    if not found:
        message = f"{problem} Set x-gearshift-variant to one of: {names}."
        return GatewayError(Code.INVALID_REQUEST, message)

    subject = f"The variant `{need.pin}` of `{model}`" if need.pin else f"`{model}`"
    able = [replica for replica in found if _has(replica, need)]
    usable = [replica for replica in able if not replica.unavailable]
    # An unavailable variant may not know its features, so a pin to it is told what is wrong.
    if all(replica.unavailable for replica in found):
        causes = " ".join(dict.fromkeys(f"{r.name}: {r.unavailable}" for r in able or found))
        return GatewayError(Code.ENGINE_UNAVAILABLE, f"{subject} cannot run. {causes}")
    if not usable:
        return _lacking_error(subject, found, need)

    if long_enough := [replica for replica in usable if replica.max_context >= need.min_context]:
        return long_enough
    longest = max(replica.max_context for replica in usable)
    return GatewayError(
        Code.CONTEXT_LENGTH_EXCEEDED,
        f"{subject} has a maximum context length of {longest:.0f} tokens, "
        f"and this request needs at least {need.min_context}. "
        "Shorten the prompt.",
        param="messages",
    )


def _has(replica: ReplicaState, need: Need) -> bool:
    spec = replica.spec
    has_adapter = need.adapter is None or need.adapter in spec.adapters
    return has_adapter and need.features <= spec.features


def _lacking_error(subject: str, replicas: list[ReplicaState], need: Need) -> GatewayError:
    """The error that says what the available replicas lack and, where that is known, why."""
    available = [replica for replica in replicas if not replica.unavailable]
    lacking = sorted(f for f in need.features if any(f not in r.spec.features for r in available))
    wanted = [*lacking, *([f"the adapter `{need.adapter}`"] if need.adapter else [])]
    causes = [
        f"{replica.name}: {problem}"
        for replica in available
        for feature, problem in replica.spec.feature_problems.items()
        if feature in lacking
    ]
    causes += [
        f"{r.name} could, but is unavailable: {r.unavailable}" for r in replicas if _has(r, need)
    ]
    advice = " ".join(dict.fromkeys(causes)) or "Leave that out, or use a variant that supports it."
    message = f"{subject} cannot serve a request that needs {' and '.join(wanted)}. {advice}"
    return GatewayError(Code.INVALID_REQUEST, message)


def _start_error(
    capable: list[ReplicaState], need: Need, best_fit: BestFit, now: float
) -> GatewayError:
    """The error that says why none of these can start."""
    if failed := [replica for replica in capable if replica.state is State.FAILED]:
        causes = dict.fromkeys(f"`{r.label}` failed to start: {r.backoff.cause}" for r in failed)
        retry_seconds = max(1.0, min(replica.backoff.retry_at for replica in failed) - now)
        return GatewayError(Code.ENGINE_UNAVAILABLE, " ".join(causes), retry_seconds=retry_seconds)
    too_short = f"There is no room for a context of {need.min_context} tokens."
    causes = dict.fromkeys(
        f"{r.name}: {fit.reason if isinstance(fit := best_fit(r), NoFit) else too_short}"
        for r in capable
    )
    temporary = any(isinstance(replica.ideal, Fit) for replica in capable)
    return GatewayError(
        Code.INSUFFICIENT_MEMORY,
        f"No variant of `{capable[0].model}` fits in memory. {' '.join(causes)} "
        + ("Free the memory that other programs hold." if temporary else "See `gearshift plan`."),
        retry_seconds=MEMORY_RETRY_SECONDS if temporary else None,
    )
