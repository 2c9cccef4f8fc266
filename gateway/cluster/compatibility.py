"""Which variants can run on which nodes. An engine, or a file of weights, may be on only some."""

import asyncio
import logging
from collections.abc import Collection
from time import monotonic
from weakref import WeakKeyDictionary

from engines.errors import Fault
from gateway.cluster.agent import obstacle_to
from gateway.cluster.node import Node
from gateway.memory.variant import ResolvedVariant
from gateway.runtime.tasks import in_thread

log = logging.getLogger(__name__)

ANSWER_SECONDS = 30.0  # headers may have to come from the hub
RECHECK_SECONDS = 30.0


class CompatibilityChecker:
    """Keeps `ResolvedVariant.obstacles` up to date, for as long as the variant is in use."""

    def __init__(self) -> None:
        self._recheck_at: WeakKeyDictionary[ResolvedVariant, float] = WeakKeyDictionary()
        self._logged: dict[tuple[str, str, str], str | None] = {}

    async def add(self, resolved: ResolvedVariant, nodes: Collection[Node]) -> None:
        self._recheck_at[resolved] = monotonic() + RECHECK_SECONDS
        await asyncio.gather(*(self._check(resolved, node) for node in nodes))
        resolved.place_among([node.name for node in nodes])

    async def check_node(self, node: Node) -> None:
        await asyncio.gather(*(self._check(resolved, node) for resolved in self._recheck_at))

    def record_failure(self, resolved: ResolvedVariant, node: str) -> None:
        """Prefer other nodes for this variant until the next recheck."""
        resolved.failed_nodes.add(node)
        self._recheck_at[resolved] = monotonic() + RECHECK_SECONDS

    async def recheck(self, nodes: Collection[Node]) -> None:
        for resolved, due in list(self._recheck_at.items()):
            if resolved.unavailable or monotonic() < due:
                continue  # the registry resolves an unavailable one again
            self._recheck_at[resolved] = monotonic() + RECHECK_SECONDS
            resolved.failed_nodes.clear()
            blocked = [node for node in nodes if node.name in resolved.obstacles]
            await asyncio.gather(*(self._check(resolved, node) for node in blocked))
            if "" in resolved.obstacles and not await in_thread(obstacle_to, resolved.spec):
                resolved.obstacles.pop("")

    async def _check(self, resolved: ResolvedVariant, node: Node) -> None:
        spec = resolved.spec
        try:
            cause = await asyncio.wait_for(node.call("obstacle_to", spec), ANSWER_SECONDS)
        except (Fault, TimeoutError) as error:
            cause = str(error) or "It was too slow to read the weights' headers."
        if cause is None:
            resolved.obstacles.pop(node.name, None)
        else:
            resolved.obstacles[node.name] = cause
        key = (spec.model, spec.variant, node.name)
        if cause and cause != self._logged.get(key):
            log.warning("%s / %s cannot run on %s: %s", *key, cause)
        self._logged[key] = cause
