"""Every use of Ray's API and of its environment variables.

Whatever may block runs in a thread, since Ray's head may be unreachable.
"""

import asyncio
import logging
import os
import socket
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from engines.base import Launch
from engines.errors import EngineError, Fault
from gateway.config.errors import ConfigError
from gateway.runtime.tasks import in_thread

CONNECT_SECONDS = 5.0
JOIN_SECONDS = 60.0  # Ray itself looks for a node on this machine for that long

_VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


@dataclass(frozen=True)
class Member:
    """A live node, as Ray lists it."""

    id: str
    address: str
    preferred_name: str
    gpus: int


async def join(address: str) -> tuple[str, str]:
    """Gives the head's address, and the id of the node that is this machine."""
    try:
        return await asyncio.wait_for(in_thread(_join, address), JOIN_SECONDS)
    except Exception as error:  # Ray raises all kinds
        cause = str(error).strip().rstrip(".") or "it does not answer"
        raise ConfigError(
            f"Cannot join the Ray cluster at {address}: {cause}. Check `cluster.ray_address`, and "
            "that this machine is one of the cluster's nodes: `ray status` should answer here."
        ) from None


def _join(address: str) -> tuple[str, str]:
    if address != "auto":  # Ray would go on trying for many minutes
        host, _, port = address.rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    logging.getLogger("ray").setLevel(logging.ERROR)
    ray.init(address, configure_logging=False, log_to_driver=False)
    context = ray.get_runtime_context()
    return context.gcs_address, context.get_node_id()


async def leave() -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(in_thread(ray.shutdown), CONNECT_SECONDS)


async def members() -> list[Member]:
    return [
        Member(
            id=node["NodeID"],
            address=(address := node["NodeManagerAddress"]),
            # Without --node-name, Ray's name for a node is its address.
            preferred_name=node[
                "NodeManagerHostname" if node["NodeName"] == address else "NodeName"
            ],
            gpus=int(node["Resources"].get("GPU", 0)),
        )
        for node in await in_thread(ray.nodes)
        if node["Alive"]
    ]


async def free_gpus() -> dict[str, float]:
    """How many GPUs no job holds, by node id. Ray does not say which they are."""
    resources = await in_thread(ray._private.state.available_resources_per_node)
    return {id: free.get("GPU", 0.0) for id, free in resources.items()}


async def spawn(kind: type, member: Member, *, gpus: int = 0) -> Any:
    """An actor on that node. It ends with this process, or once nothing refers to it."""
    options = {
        "num_cpus": 0,
        "num_gpus": gpus,
        "scheduling_strategy": NodeAffinitySchedulingStrategy(member.id, soft=False),
        # Ray would SIGKILL the wardens, and so orphan the children of their engines.
        "runtime_env": {"env_vars": {"RAY_kill_child_processes_on_worker_exit": "0"}},
    }
    return await in_thread(lambda: _actor_class(kind).options(**options).remote())


@cache
def _actor_class(kind: type) -> Any:
    return ray.remote(kind)


async def call(method: Any, *args: object) -> Any:
    """Raises the method's own `EngineError`, and `Fault` for any other failure."""
    try:
        return await asyncio.wrap_future(method.remote(*args).future())
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None)
        if isinstance(cause, EngineError):
            raise cause from None
        lines = str(cause or error).strip().splitlines() or [type(error).__name__]
        raise Fault(lines[-1].strip()) from None


async def kill(actor: Any) -> None:
    with suppress(TimeoutError, ValueError, ray.exceptions.RayError):
        await asyncio.wait_for(in_thread(ray.kill, actor), CONNECT_SECONDS)


def gpu_held() -> str:
    """In an actor that asked for one GPU: its entry for CUDA_VISIBLE_DEVICES."""
    return str(ray.get_runtime_context().get_accelerator_ids()["GPU"][0])


def restore_environment() -> None:
    """In an actor, go back to what `ray start` was given.

    Ray holds an actor to its own share: no GPU, and one thread. Engines must not inherit that.
    """
    original = psutil.Process(int(os.environ["RAY_RAYLET_PID"])).environ()
    for name in (*_VISIBLE, "OMP_NUM_THREADS"):
        os.environ.pop(name, None)
        if name in original:
            os.environ[name] = original[name]


def gpus_of_ray(count: int) -> list[str]:
    """After `restore`: the GPUs that Ray gives out on this node, as it names them."""
    listed = next(filter(None, map(os.environ.get, _VISIBLE)), None)
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]


def with_cluster(launch: Launch, ray_address: str) -> Launch:
    """Let an engine that spans nodes join Ray. Others get none of Ray's credentials."""
    if len({device.node for device in launch.fit.devices}) == 1:
        return launch
    credentials = {n: v for n, v in os.environ.items() if n.startswith(("RAY_AUTH_", "RAY_TLS_"))}
    env = {"RAY_ADDRESS": ray_address, **credentials, **launch.spec.env}
    return replace(launch, spec=replace(launch.spec, env=env))
