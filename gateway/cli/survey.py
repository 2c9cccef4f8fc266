"""One look at the devices and the variants, as a server would find them, for `plan` and `check`."""

import asyncio
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace

from engines.progress import Progress
from gateway.cluster import cluster_machines
from gateway.config.schema import Config
from gateway.config.specs import specs_of
from gateway.memory.blueprint import Blueprint, draw
from gateway.memory.devices import Devices
from gateway.memory.offers import Offer, offers_of, supposing


@dataclass(frozen=True)
class Survey:
    offers: Mapping[str, Offer]
    problems: list[str]
    blueprints: Sequence[Blueprint]


def survey_of(
    config: Config | None, vram_bytes: Sequence[int] | None = None, ram_bytes: int | None = None
) -> Survey:
    """Given sizes, it is of one supposed machine, whatever cluster there is."""
    if config and config.cluster and vram_bytes is None and ram_bytes is None:
        return asyncio.run(_of_cluster(config, config.cluster.ray_address))
    declared = config.device_memory if config else {}
    with closing(Devices(declared)) as found:
        offers = supposing(offers_of(found.all, found.read(), declared), vram_bytes, ram_bytes)
        problems = found.problems if vram_bytes is None else []
    devices = {name: offer.device for name, offer in offers.items()}
    with ThreadPoolExecutor() as readers:
        pairs = specs_of(config) if config else ()
        drawing = [readers.submit(draw, spec, variant, devices) for spec, variant in pairs]
        return Survey(offers, problems, [each.result() for each in drawing])


async def _of_cluster(config: Config, ray_address: str) -> Survey:
    machines = cluster_machines(ray_address, None, Progress())
    try:
        await machines.open(config)
        offers = offers_of(machines.devices, await machines.read_all(), config.device_memory)
        # In use for now, perhaps by the very gateway that this plan is for.
        offers |= {n: replace(offers[n], room_bytes=0) for n in machines.taken & offers.keys()}
        blueprints = await asyncio.gather(*(machines.draw(*pair) for pair in specs_of(config)))
        return Survey(offers, machines.problems, blueprints)
    finally:
        await machines.close()
