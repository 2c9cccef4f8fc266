"""Follows Ray's list of nodes, and keeps an agent on each but the gateway's own."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any

from engines.errors import EngineError, Fault
from gateway.cluster import ray_api
from gateway.cluster.agent import Agent
from gateway.cluster.node import Node
from gateway.cluster.placement import name_for
from gateway.runtime.tasks import Tasks

log = logging.getLogger(__name__)

AGENT_SECONDS = 120.0  # a Python process starts, and reads the headers of every variant's weights
FIRST_RETRY_SECONDS = 2.0
LONGEST_RETRY_SECONDS = 60.0


class Membership:
    """A node is in `nodes` once its agent answers, and in `ready` once `set_up` has returned."""

    def __init__(self, port: int | None, set_up: Callable[[Node], Awaitable[None]]) -> None:
        self.nodes: dict[str, Node] = {}
        self.problems: dict[str, str] = {}
        """Why a node is not in use, by its id."""
        self._port = port
        self._set_up = set_up
        self._ready: set[Node] = set()
        self._supervisors: dict[str, asyncio.Task[None]] = {}
        self._tasks = Tasks()

    @property
    def ready(self) -> list[Node]:
        return [n for n in self.nodes.values() if n in self._ready and not n.lost.done()]

    @property
    def settled(self) -> bool:
        """True once each node is either ready or has a known problem."""
        return self._supervisors.keys() <= {node.member.id for node in self.ready} | set(
            self.problems
        )

    async def refresh(self, own_id: str) -> None:
        members = {m.id: m for m in await ray_api.members() if m.id != own_id}
        for node in self.ready:
            if node.member.id not in members:
                log.warning("The node %s has left the cluster.", node.name)
        for id in self._supervisors.keys() - members.keys():
            self._supervisors.pop(id).cancel()
            self.problems.pop(id, None)
        for id in members.keys() - self._supervisors.keys():
            self._supervisors[id] = self._tasks.spawn(self._supervise(members[id]))

    async def close(self) -> None:
        await self._tasks.cancel()

    async def _supervise(self, member: ray_api.Member) -> None:
        """Keep an agent running on the node, for as long as Ray lists it."""
        seconds = FIRST_RETRY_SECONDS
        while True:
            agent = await ray_api.spawn(Agent, member)
            try:
                self.problems[member.id] = await self._use(member, agent)
                seconds = FIRST_RETRY_SECONDS
            except (EngineError, TimeoutError) as error:
                cause = str(error) or "It does not answer."
                self.problems.setdefault(
                    member.id,
                    f"The node {member.preferred_name} ({member.address}) cannot be used. {cause}",
                )
                seconds = min(2 * seconds, LONGEST_RETRY_SECONDS)
            finally:
                await ray_api.kill(agent)
            await asyncio.sleep(seconds)

    async def _use(self, member: ray_api.Member, agent: Any) -> str:
        """Set the node up, and return the cause once it is lost."""
        await asyncio.wait_for(_check_version(agent), AGENT_SECONDS)
        # Named only now: Ray lists a dead node for a while, and it must not keep its name.
        name = name_for(member.preferred_name, self.nodes)
        node = self.nodes[name] = Node(name, member, agent)
        try:
            async with asyncio.timeout(AGENT_SECONDS):
                if self._port is not None:
                    await node.connect(self._port)
                await self._set_up(node)
            self._ready.add(node)
            self.problems.pop(member.id, None)
            log.info("The node %s has joined, with %s.", name, ", ".join(node.devices))
            return f"The node {name} was lost: {await asyncio.shield(node.lost)}."
        finally:
            del self.nodes[name]
            self._ready.discard(node)
            await node.close()


async def _check_version(agent: Any) -> None:
    ours = version("gearshift")
    step = (
        f"Run `pip install '.[ray]'` in the source folder of Gearshift {ours}, in the environment "
        "that runs `ray start` there."
    )
    try:
        theirs = await ray_api.call(agent.version)
    except Fault as error:
        raise Fault(f"{str(error).rstrip('.')}. {step}") from None
    if theirs != ours:
        raise Fault(f"It has Gearshift {theirs}. {step}")
