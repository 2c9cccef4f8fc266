"""Takes a variant through an engine's contract, with no gateway around it."""

from contextlib import asynccontextmanager

from engines.base import Launch
from engines.fit import Budget, Device, DeviceKind, Fit, Room
from engines.progress import Progress
from engines.registry import engine_named
from gateway.config.load import parse_config
from gateway.config.schema import specs_of

GIB = 2**30
HOST = Room(Device("host", DeviceKind.CPU, 64 * GIB), 32 * GIB)


def budget(gpus=0):
    """Declared 24 GiB cards, so that an engine uses whichever real ones it finds."""
    cards = [Device(f"gpu{n}", DeviceKind.CUDA, 24 * GIB) for n in range(gpus)]
    return Budget(tuple(Room(card, 23 * GIB) for card in cards) or (HOST,), HOST)


def spec_of(variant):
    [(spec, _)] = specs_of(parse_config({"models": {"m": {"variants": {"v": variant}}}}))
    return spec


def launch_of(variant, folder, gpus=0):
    spec = spec_of(variant)
    engine = engine_named(spec.engine)
    info = engine.inspect(spec)
    engine.probe(spec)
    fit = engine.fit(spec, info, Budget((), HOST) if engine.traits.external else budget(gpus))
    assert isinstance(fit, Fit), fit.reason
    files = engine.prepare(spec, Progress())
    return Launch(spec=spec, info=info, fit=fit, files=files, log_file=folder / "engine.log")


@asynccontextmanager
async def started(launch):
    instance = await engine_named(launch.spec.engine).start(launch)
    try:
        yield instance
    finally:
        await instance.stop()
