"""The environment variables by which Ray and an engine would otherwise surprise each other."""

import os
from dataclasses import replace

import psutil

from engines.base import Launch

_VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def restore() -> None:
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
