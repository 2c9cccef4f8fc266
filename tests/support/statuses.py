"""Made-up snapshots, for what shows a status in states that are hard to bring about."""

from engines.spec import Task
from gateway.runtime.status import DeviceStatus, ModelStatus, Status, VariantStatus
from gateway.scheduling.types import Role, State

GIB = 2**30


def device(name="gpu0", **fields):
    usual = {
        "node": name.rpartition("/")[0],
        "label": "A card",
        "total_bytes": 24 * GIB,
        "capacity_bytes": 24 * GIB,
        "free_bytes": 16 * GIB,
        "promised_bytes": 6 * GIB,
        "others_bytes": 2 * GIB,
    }
    return DeviceStatus(name=name, **usual | fields)


def variant(name="solo", on="gpu0", **fields):
    usual = {
        "replica": 0,
        "engine": "llamacpp",
        "role": Role.AUTO,
        "state": State.READY,
        "detail": "",
        "chosen": False,
        "devices": [on],
        "memory_bytes": {on: 6 * GIB},
        "spilled_bytes": 0,
        "compromises": [],
        "context": 8192,
        "slots": 4,
        "features": [],
        "running": 0,
        "signals": None,
        "output_tokens": 0,
        "speed": {1: 140.0, 4: 200.0},
        "samples": 0,
        "start_seconds": 5.0,
        "pid": None,
    }
    return VariantStatus(name=name, **usual | fields)


def model(*variants, name="m", **fields):
    usual = {"aliases": [], "adapters": [], "task": Task.CHAT, "context": None, "features": []}
    return ModelStatus(name=name, variants=list(variants), **usual | {"queued": 0} | fields)


def status(*models, **fields):
    usual = {"version": "1.0", "uptime_seconds": 90.0, "ready": True, "problems": []}
    return Status(models=list(models), **usual | {"devices": [device()]} | fields)


def two_nodes():
    """One variant with a replica on each."""
    replicas = variant(running=3), variant(on="east/gpu0", replica=1, running=2)
    return status(model(*replicas), devices=[device(), device("east/gpu0")])
