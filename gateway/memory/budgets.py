"""Where a variant could run, given the memory on offer. Pure."""

from collections.abc import Iterator, Mapping, Sequence

from engines.fit import Budget, Device, DeviceKind, NoFit, Room
from gateway.memory.devices import HOST
from gateway.memory.drivers import UnifiedDevice

_UNIFIED_GPU_SHARE = 0.85  # the rest is for what the engine keeps in ordinary RAM


def host_of(device: Device) -> str:
    return f"{device.node}/{HOST}" if device.node else HOST


def chosen_budget(
    names: Sequence[str], devices: Mapping[str, Device], room: Mapping[str, int], *, spans: bool
) -> Budget | NoFit:
    """On exactly the devices that the user listed."""
    for name in names:
        if name not in devices:
            return NoFit(
                f"There is no device `{name}`; the devices are {', '.join(devices)}. "
                "One that cannot be read can be declared under `devices`.",
                no_device=True,
            )
        if name not in room:
            return NoFit(f"It runs on {name}, which is not on offer.")
    compute = [devices[name] for name in dict.fromkeys(names)]
    if len({device.kind for device in compute}) > 1:
        return NoFit(f"One engine cannot run on {' and '.join(names)}: list devices of one kind.")
    if len({d.node for d in compute}) > 1 and (not spans or compute[0].kind is DeviceKind.CPU):
        return NoFit(f"This engine cannot run on {' and '.join(names)}: list those of one node.")
    return _budget(compute, devices, room)


def default_budgets(
    devices: Mapping[str, Device], room: Mapping[str, int], *, splits: bool
) -> Iterator[Budget]:
    """In order of preference: the GPU with most room on each node, then two together, and so on.

    While there is a GPU, even a full one, no CPU is offered: that would be a silent slowdown.
    """
    known = list(devices.values())
    usable = [device for device in known if device.kind is not DeviceKind.CPU] or known
    groups = _by_node(usable, room)
    widest = max(map(len, groups), default=0) if splits else 1
    for count in range(1, widest + 1):
        for group in groups:
            if len(group) >= count:
                yield _budget(sorted(group[:count], key=known.index), devices, room)


def spanning_budgets(devices: Mapping[str, Device], room: Mapping[str, int]) -> Iterator[Budget]:
    """As many GPUs from each of several nodes: the fewest nodes first, as the network is slow."""
    known = list(devices.values())
    for kind in (DeviceKind.CUDA, DeviceKind.ROCM):
        groups = _by_node([device for device in known if device.kind is kind], room)
        for nodes in range(2, len(groups) + 1):
            for count in range(1, max(map(len, groups)) + 1):
                shares = [group[:count] for group in groups if len(group) >= count]
                shares.sort(key=lambda share: -room[share[-1].name])
                if len(shares) >= nodes:
                    chosen = [device for share in shares[:nodes] for device in share]
                    yield _budget(sorted(chosen, key=known.index), devices, room)


def _by_node(devices: Sequence[Device], room: Mapping[str, int]) -> list[list[Device]]:
    """Those on offer, grouped by node and kind, with the roomiest first."""
    groups: dict[tuple[str, DeviceKind], list[Device]] = {}
    for device in sorted((d for d in devices if d.name in room), key=lambda d: -room[d.name]):
        groups.setdefault((device.node, device.kind), []).append(device)
    return list(groups.values())


def _budget(
    compute: Sequence[Device], devices: Mapping[str, Device], room: Mapping[str, int]
) -> Budget:
    name = host_of(compute[0])
    host = Room(devices.get(name) or Device(name, DeviceKind.CPU, 0), max(0, room.get(name, 0)))
    rooms = [Room(device, max(0, room[device.name])) for device in compute]
    if isinstance(compute[0], UnifiedDevice):
        share = min(rooms[0].free_bytes, int(host.free_bytes * _UNIFIED_GPU_SHARE))
        rooms[0], host = Room(compute[0], share), Room(host.device, host.free_bytes - share)
    return Budget(tuple(rooms), host)
