"""Where can a variant go, and who must leave for it? Plans only: nothing here changes state."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from engines.fit import Fit, NoFit
from gateway.scheduling.forecast import pace_of
from gateway.scheduling.ledger import Ledger, offer
from gateway.scheduling.lifecycle import DOWN, GOING
from gateway.scheduling.runner import Runner, devices_of
from gateway.scheduling.types import Fitter, Role, State
from gateway.scheduling.wishes import Wish

# A layer or so in RAM is not worth an eviction.
SAME_PACE = 0.95
# A sleeping vLLM keeps its CUDA context and graphs: up to about a tenth of what it held.
SLEEPING_SHARE = 0.1


@dataclass(frozen=True)
class Plan:
    fit: Fit
    victims: Sequence[Runner] = ()
    sleepers: Sequence[Runner] = ()
    """The victims that need only sleep."""


def fit_beside(fit: Fitter, room: Mapping[str, int], siblings: Sequence[Fitter]) -> Fit | NoFit:
    """Fit a variant, leaving room for its model's others where that costs it no compromise."""
    best = fit(room)
    if isinstance(best, NoFit):
        return best
    for sibling in siblings:
        # A sibling takes what it is offered, so if that leaves too little, offer it less.
        for share in (1, 1 / 2, 1 / 3):
            theirs = sibling({name: int(free * share) for name, free in room.items()})
            if isinstance(theirs, NoFit) or theirs.spilled_bytes:
                break
            rest = {
                name: max(0, free - theirs.footprint.get(name, 0)) for name, free in room.items()
            }
            ours = fit(rest)
            if isinstance(ours, Fit) and _no_worse(ours, best):
                best, room = ours, rest
                break
    return best


def _no_worse(fit: Fit, than: Fit) -> bool:
    return (
        fit.slots >= than.slots
        and (fit.context or 0) >= (than.context or 0)
        and pace_of(fit) >= pace_of(than)
        and len(fit.compromises) <= len(than.compromises)
    )


class Placement:
    """The ways to grant one wish."""

    def __init__(self, runner: Runner, wish: Wish, siblings: Sequence[Runner], ledger: Ledger):
        self._runner, self._wish, self._ledger = runner, wish, ledger
        self._siblings = [r for r in siblings if r is not runner and not r.retired]
        copies = (r.devices for r in self._siblings if r.name == runner.name)
        self._barred = wish.away_from.union(*copies)

    def plan(self, residents: Iterable[Runner], evictable: Sequence[Runner]) -> Plan | NoFit:
        """The fewest evictions that give settings as useful as evicting all would.

        `evictable` is in order of preference.
        """
        runner = self._runner
        freed = [r for r in residents if r is runner or r.departure or r.state in GOING]
        room = _plus(self._ledger.room(hopeful=True), freed)
        best = self._fit(_plus(room, evictable))
        if isinstance(best, NoFit):
            return best

        victims: list[Runner] = []
        remaining = iter(evictable)
        while not self._serves(self._fit(_plus(room, victims)), best):
            victims.append(next(remaining))
        for victim in victims[-2::-1]:
            others = [other for other in victims if other is not victim]
            if self._serves(self._fit(_plus(room, others)), best):
                victims = others

        room = _plus(room, victims)
        fit = self._fit(room)
        assert isinstance(fit, Fit)
        sleepers = []
        for victim in victims:
            if (asleep := _while_asleep(victim, room)) and self._serves(self._fit(asleep), best):
                sleepers.append(victim)
                room = asleep
        return Plan(fit, victims, sleepers)

    def fit_now(self, planned: Fit) -> Fit | None:
        """Settings within the memory that is free this instant, if they are as good as planned."""
        room = _plus(self._ledger.room(), [self._runner])
        if self._runner.state is State.ASLEEP:
            fit = self._fit(room)
        else:
            others = {
                r.name: r.variant.fit
                for r in self._siblings
                if r.name != self._runner.name
                and r.variant.role is Role.AUTO
                and r.state in DOWN - {State.UNAVAILABLE}
            }
            fit = fit_beside(self._fit, room, list(others.values()))
        return fit if isinstance(fit, Fit) and self._serves(fit, planned) else None

    def _fit(self, room: Mapping[str, int]) -> Fit | NoFit:
        runner = self._runner
        if runner.state is State.ASLEEP and runner.fit:
            fits = all(held <= room.get(name, 0) for name, held in runner.held_awake.items())
            fit = runner.fit if fits else NoFit("There is no room to wake it.")
        else:
            allowed = {name: free for name, free in room.items() if name not in self._barred}
            fit = runner.variant.fit(offer(runner, allowed))
        if isinstance(fit, NoFit):
            return fit
        if devices_of(fit) & self._barred:
            return NoFit("Each device that it can use has a copy already.")
        if (fit.context or math.inf) < self._wish.context:
            return NoFit(f"There is no room for a context of {self._wish.context} tokens.")
        return fit

    def _serves(self, fit: Fit | NoFit, best: Fit) -> bool:
        """Fewer slots or a shorter context spare an eviction. Weights in RAM do not."""
        return (
            isinstance(fit, Fit)
            and pace_of(fit) >= pace_of(best) * SAME_PACE
            and fit.slots >= min(best.slots, self._wish.load)
        )


def _plus(room: Mapping[str, int], leavers: Iterable[Runner]) -> dict[str, int]:
    total = dict(room)
    for runner in leavers:
        for name, held in runner.held.items():
            if name in total:
                total[name] += held
    return total


def _while_asleep(runner: Runner, room: Mapping[str, int]) -> dict[str, int] | None:
    """What is left of the room if it sleeps instead of stopping; `None` if it cannot."""
    if not (runner.gpus and runner.can_sleep and runner.state is State.READY) or runner.retired:
        return None
    left = dict(room)
    for name, held in sleeping_footprint(runner).items():
        if name in left:
            left[name] -= held
            if left[name] < 0:
                return None
    return left


def sleeping_footprint(runner: Runner) -> dict[str, int]:
    """Its weights move to the RAM of its node, and a little stays on each GPU."""
    assert runner.fit
    held = dict(runner.held_awake)
    for device in runner.fit.devices:
        held[device.name] = int(held.get(device.name, 0) * SLEEPING_SHARE)
        host = f"{device.node}/host" if device.node else "host"
        held[host] = held.get(host, 0) + runner.fit.weights_bytes // len(runner.fit.devices)
    return held
