"""Which variants can run on which nodes. An engine, or a file of weights, may be on only some."""

import asyncio
import logging
from collections.abc import Collection
from time import monotonic
from weakref import WeakKeyDictionary

from engines.errors import Fault
from gateway.cluster.agent import obstacle_to
from gateway.cluster.node import Node
from gateway.memory.blueprint import Blueprint
from gateway.runtime.background import in_thread

log = logging.getLogger(__name__)

ANSWER_SECONDS = 30.0  # headers may have to come from the hub
RECHECK_SECONDS = 30.0


class Obstacles:
    """Keeps `Blueprint.obstacles` true, for as long as a blueprint is in use."""

    def __init__(self) -> None:
        self._recheck_at: WeakKeyDictionary[Blueprint, float] = WeakKeyDictionary()
        self._logged: dict[tuple[str, str, str], str | None] = {}

    async def add(self, blueprint: Blueprint, nodes: Collection[Node]) -> None:
        self._recheck_at[blueprint] = monotonic() + RECHECK_SECONDS
        await asyncio.gather(*(self._ask(blueprint, node) for node in nodes))
        blueprint.place_among([node.name for node in nodes])

    async def welcome(self, node: Node) -> None:
        await asyncio.gather(*(self._ask(blueprint, node) for blueprint in self._recheck_at))

    def shun(self, blueprint: Blueprint, node: str) -> None:
        """It has failed there, so until the next recheck other nodes get their turn."""
        blueprint.shunned.add(node)
        self._recheck_at[blueprint] = monotonic() + RECHECK_SECONDS

    async def recheck(self, nodes: Collection[Node]) -> None:
        for blueprint, due in list(self._recheck_at.items()):
            if blueprint.unavailable or monotonic() < due:
                continue  # the catalog draws an unavailable one afresh
            self._recheck_at[blueprint] = monotonic() + RECHECK_SECONDS
            blueprint.shunned.clear()
            blocked = [node for node in nodes if node.name in blueprint.obstacles]
            await asyncio.gather(*(self._ask(blueprint, node) for node in blocked))
            if "" in blueprint.obstacles and not await in_thread(obstacle_to, blueprint.spec):
                blueprint.obstacles.pop("")

    async def _ask(self, blueprint: Blueprint, node: Node) -> None:
        spec = blueprint.spec
        try:
            cause = await asyncio.wait_for(node.ask("obstacle_to", spec), ANSWER_SECONDS)
        except (Fault, TimeoutError) as error:
            cause = str(error) or "It was too slow to read the weights' headers."
        if cause is None:
            blueprint.obstacles.pop(node.name, None)
        else:
            blueprint.obstacles[node.name] = cause
        key = (spec.model, spec.variant, node.name)
        if cause and cause != self._logged.get(key):
            log.warning("%s / %s cannot run on %s: %s", *key, cause)
        self._logged[key] = cause
