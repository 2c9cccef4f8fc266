"""The metrics that go up and down, read from one snapshot when they are scraped."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

from gateway.runtime.status import DeviceStatus, Status, VariantStatus
from gateway.scheduling.types import State
from gateway.telemetry.series import Labels, family, sample

LOCAL_NODE = "local"
"""Stands for the gateway's own machine, since Prometheus drops a label that is empty."""

FEW_REPLICAS = 32  # Their zeros come to 400 kB.
_UNLOADED = (State.STOPPED, State.FAILED, State.UNAVAILABLE)

_Labels: TypeAlias = dict[str, str]
_Reading: TypeAlias = tuple[str, _Labels, float | None]

_HELP = {
    "info": "Always 1; the label gives the version.",
    "ready": "1 if each preloaded model has a ready variant.",
    "problems": "Faults of the machine, such as a driver that does not answer.",
    "queue_depth": "Requests waiting in the gateway.",
    "device_memory_total_bytes": "What the device has.",
    "device_memory_capacity_bytes": "The most that Gearshift may use.",
    "device_memory_free_bytes": "What the device reports as free.",
    "device_memory_promised_bytes": "Promised to variants.",
    "device_memory_others_bytes": "Used by other programs.",
    "variant_state": "1 for the state that the replica is in, 0 for the others.",
    "variant_chosen": "1 if the model's new requests go here.",
    "variant_memory_bytes": "Promised to the replica on the device.",
    "running_requests": "Requests that the gateway has sent and that have not ended.",
    "variant_slots": "Requests that it can run at once; 0 unless serving.",
    "variant_context_tokens": "Tokens per request; 0 unless serving.",
    "variant_spilled_bytes": "Weights left in RAM for want of VRAM; 0 unless serving.",
    "variant_compromises": "Settings lowered to fit; 0 unless serving.",
    "engine_running_requests": "Running by the engine's own account, other clients included.",
    "engine_waiting_requests": "Waiting inside the engine.",
    "engine_kv_usage_ratio": "Share of the KV cache in use.",
    "key_budget_tokens": "The key's budget for one period.",
    "key_budget_used_tokens": "What it has used of that in the present period.",
}
# During a reload a variant and its successor have the same labels, which Prometheus refuses.
# Their readings are added, except for these, of which the greater counts.
_NOT_ADDED = {"variant_state", "variant_chosen", "variant_context_tokens", "engine_kv_usage_ratio"}


def shown_in_full(status: Status) -> Callable[[VariantStatus], bool]:
    """Whether a replica's zeros are worth their lines. In a library, most are never loaded."""
    few = sum(len(model.variants) for model in status.models) <= FEW_REPLICAS
    return lambda variant: few or variant.state not in _UNLOADED


def gauges(status: Status) -> Iterator[str]:
    values: dict[str, dict[tuple[Labels, Labels], float]] = {name: {} for name in _HELP}
    for name, labels, value in _read(status):
        if value is not None:
            series, key = values[name], (tuple(labels), tuple(labels.values()))
            earlier = series.get(key, 0)
            series[key] = max(earlier, value) if name in _NOT_ADDED else earlier + value
    for name, series in values.items():
        lines = (sample(name, *labels, value) for labels, value in series.items())
        yield family(name, "gauge", _HELP[name], lines)


def _read(status: Status) -> Iterator[_Reading]:
    yield "info", {"version": status.version}, 1
    yield "ready", {}, status.ready
    yield "problems", {}, len(status.problems)
    for device in status.devices:
        yield from _read_device(device)
    for key in status.keys:
        for quota in key.quotas:
            yield "key_budget_tokens", {"key": key.name}, quota.tokens
            yield "key_budget_used_tokens", {"key": key.name}, quota.used_tokens
    in_full = shown_in_full(status)
    nodes = {device.name: device.node for device in status.devices if device.node}
    for model in status.models:
        yield "queue_depth", {"model": model.name}, model.queued
        for variant in model.variants:
            yield from _read_variant(model.name, variant, nodes, in_full(variant))


def _read_device(device: DeviceStatus) -> Iterator[_Reading]:
    labels = {"device": device.name, "node": device.node or LOCAL_NODE}
    yield "device_memory_total_bytes", labels, device.total_bytes
    yield "device_memory_capacity_bytes", labels, device.capacity_bytes
    yield "device_memory_free_bytes", labels, device.free_bytes
    yield "device_memory_promised_bytes", labels, device.promised_bytes
    yield "device_memory_others_bytes", labels, device.others_bytes


def _read_variant(
    model: str, variant: VariantStatus, nodes: dict[str, str], in_full: bool
) -> Iterator[_Reading]:
    labels = {
        "model": model,
        "variant": variant.name,
        "engine": variant.engine,
        "replica": str(variant.replica),
        "node": nodes.get(variant.devices[0], LOCAL_NODE) if variant.devices else LOCAL_NODE,
    }
    for state in State if in_full else _UNLOADED:
        yield "variant_state", labels | {"state": state}, variant.state is state
    for device, held_bytes in variant.memory_bytes.items():
        where = {"device": device, "node": nodes.get(device, LOCAL_NODE)}
        yield "variant_memory_bytes", labels | where, held_bytes
    yield "running_requests", labels, variant.running
    # A stopped variant shows the settings that it would get, which must set off no alert.
    serving = variant.state in (State.READY, State.DRAINING)
    yield "variant_spilled_bytes", labels, variant.spilled_bytes if serving else 0
    if not in_full:
        return
    yield "variant_chosen", labels, variant.chosen
    yield "variant_slots", labels, variant.slots if serving else 0
    yield "variant_context_tokens", labels, variant.context if serving else 0
    yield "variant_compromises", labels, len(variant.compromises) if serving else 0
    if variant.signals:
        yield "engine_running_requests", labels, variant.signals.running
        yield "engine_waiting_requests", labels, variant.signals.waiting
        yield "engine_kv_usage_ratio", labels, variant.signals.kv_usage
