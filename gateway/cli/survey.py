"""One look at the devices and the variants, as a server would find them, for `plan` and `check`."""

import asyncio
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace

from engines.progress import Progress
from gateway.cluster import cluster_backend
from gateway.config.schema import Config
from gateway.config.specs import specs_of
from gateway.memory.devices import Devices
from gateway.memory.offers import Offer, offers_of, supposing
from gateway.memory.variant import ResolvedVariant, resolve


@dataclass(frozen=True)
class Survey:
    offers: Mapping[str, Offer]
    problems: list[str]
    variants: Sequence[ResolvedVariant]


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
        drawing = [readers.submit(resolve, spec, variant, devices) for spec, variant in pairs]
        return Survey(offers, problems, [each.result() for each in drawing])


async def _of_cluster(config: Config, ray_address: str) -> Survey:
    backend = cluster_backend(ray_address, None, Progress())
    try:
        await backend.open(config)
        offers = offers_of(backend.devices, await backend.read_all(), config.device_memory)
        # In use for now, perhaps by the very gateway that this plan is for.
        offers |= {n: replace(offers[n], room_bytes=0) for n in backend.taken & offers.keys()}
        variants = await asyncio.gather(*(backend.resolve(*pair) for pair in specs_of(config)))
        return Survey(offers, backend.problems, variants)
    finally:
        await backend.close()
