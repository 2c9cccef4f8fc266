"""Gearshift itself on simulated cards: one of 24 GiB, unless others are given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from benchmarks.simulator.hardware import Engine
from benchmarks.simulator.published import shipped_prior
from benchmarks.simulator.world import World
from gateway.scheduling.types import Prior, Start

# In the published comparison each engine took 18 to 22 GB.
WHOLE_CARD_GIB = 20


def together(
    engines: Sequence[Engine], seed: int = 0, prior: Callable[[Engine], Prior] = shipped_prior
) -> World:
    """All are preloaded, and it returns once they are up."""
    world = World({"gpu0": 24}, seed=seed)
    world.add_specs(
        [world.spec(e, prior=prior(e), preload=True, idle_seconds=None) for e in engines]
    )
    world.run(sum(engine.start_seconds for engine in engines) + 1)
    return world


def one_fits(engines: Sequence[Engine], seed: int = 0) -> World:
    """All are preloaded, but none has room beside another, so the scheduler picks one."""
    return together([replace(engine, gib=WHOLE_CARD_GIB) for engine in engines], seed)


def one_fits_after_a_lone_user(engines: Sequence[Engine], seed: int = 0) -> World:
    """The best for one user is up, and the others have no room beside it."""
    world, lone = World({"gpu0": 24}, seed=seed), max(engines, key=lambda e: e.total_speed(1))
    for engine in engines:
        settings = {"prior": shipped_prior(engine), "preload": engine is lone, "idle_seconds": None}
        world.add(replace(engine, gib=WHOLE_CARD_GIB), **settings)
    world.run(lone.start_seconds + 1)
    return world


def replicas(engine: Engine, cards: Mapping[str, float], *, least: int, most: int) -> World:
    """It returns once the `least` that always run are up."""
    world = World(cards)
    world.add_specs([world.spec(engine, index=n, resident=n < least) for n in range(most)])
    world.run(engine.start_seconds + 1)
    return world


def three_models(start_seconds: float) -> World:
    """Named for their GiB. The two largest do not fit together."""
    world = World({"gpu0": 24})
    for gib in (14, 13, 9):
        engine = Engine(str(gib), {1: 200, 16: 1600}, gib=gib, start_seconds=start_seconds)
        world.add(engine, model=engine.name)
    return world


def start_times(world: World) -> list[float]:
    return [at for at, effect in world.log if isinstance(effect, Start)]


def no_prior(engine: Engine) -> Prior:
    return Prior()


def starts(world: World) -> list[str]:
    """The engines that were started, in order."""
    return [world.engines[e.replica].name for _, e in world.log if isinstance(e, Start)]
