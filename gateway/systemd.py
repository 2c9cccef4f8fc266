"""Tells systemd how the service is doing (sd_notify(3)). Does nothing when run otherwise."""

import logging
import os
import socket
import time

logger = logging.getLogger(__name__)


def notify(state: str) -> None:
    """`state` is READY=1, RELOADING=1, STOPPING=1 or WATCHDOG=1. A reload ends with READY=1."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):  # Linux's abstract namespace
        address = "\0" + address[1:]
    if state == "RELOADING=1":  # Type=notify-reload matches a reload to its signal by this stamp
        state += f"\nMONOTONIC_USEC={time.monotonic_ns() // 1000}"
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.sendto(state.encode(), socket.MSG_DONTWAIT, address)
    except OSError as error:
        logger.warning("Could not tell systemd %r: %s", state, error)


def watchdog_seconds() -> float | None:
    """How often to send WATCHDOG=1: half of WatchdogSec, as sd_watchdog_enabled(3) advises."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    watched = os.environ.get("WATCHDOG_PID", str(os.getpid()))
    if not microseconds.isdecimal() or watched != str(os.getpid()):
        return None
    return int(microseconds) / 2e6 or None
