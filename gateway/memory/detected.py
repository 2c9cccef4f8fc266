"""What each kind of device gives to `Devices`."""

from collections.abc import Callable
from dataclasses import dataclass

from engines.fit import DeviceKind


class Unreadable(Exception):
    """A driver failed. The message names the cause and the next step."""


@dataclass(frozen=True, kw_only=True)
class DetectedDevice:
    """A device as its driver reports it. The functions raise `Unreadable`."""

    kind: DeviceKind
    label: str
    total_bytes: int
    free_bytes: Callable[[], int]
    held_bytes: Callable[[set[int]], int | None] = lambda pids: None
    """What these processes hold of it, or `None` where the driver cannot tell."""
    selector: str | None = None
    """Its number in the driver's own list. Many releases of vLLM cannot take a UUID."""
    capability: tuple[int, int] | None = None
    uuid: str = ""
    pci_address: str = ""
    unified: bool = False
    """It has no memory of its own, and takes from the host's."""
