"""`gearshift import`."""

import sys
from contextlib import closing
from pathlib import Path
from typing import Literal

from engines.fit import DeviceKind
from gateway.api.defaults import with_checked_defaults
from gateway.config.llama_swap.convert import Conversion
from gateway.memory.devices import Devices
from gateway.telemetry.logs import printable


def import_(source: Literal["llama-swap"], file: Path, /, *more: Path) -> None:
    """Print the equivalent of another server's configuration, and say what differs.

    Run it on the machine that will serve, since it names that machine's GPUs.

    Parameters
    ----------
    source
        Whose configuration it is.
    file
        Its file, or a folder of them. It is only read.
    more
        Further files or folders of the same configuration.
    """
    with closing(Devices({})) as devices:
        gpus = [name for name, device in devices.all.items() if device.kind is not DeviceKind.CPU]
    conversion = Conversion([file, *more], gpus, with_checked_defaults)
    sys.stdout.buffer.write(conversion.text().encode())  # It is read as UTF-8 in any locale.
    if not sys.stdout.isatty():  # On a terminal they have just been shown, as comments.
        for note in conversion.notes:
            print(f"{source}: {printable(note)}", file=sys.stderr)
