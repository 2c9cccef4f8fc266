"""The socket that clients connect to."""

import errno
import resource
import socket
from contextlib import suppress

from gateway.config.errors import ConfigError

BACKLOG = 2048
OPEN_FILES = 65536  # a stream takes two, and the usual soft limit is 1,024 (256 on macOS)

_NEXT_STEPS = {
    errno.EADDRINUSE: "Stop the program that has that port, or choose another with --port.",
    errno.EACCES: "Ports below 1024 need privileges; choose another with --port.",
}


def listen(host: str, port: int) -> socket.socket:
    """Bind before anything slow begins, so that a taken port is reported at once."""
    allow_many_connections()
    try:
        choices = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(choices, key=lambda choice: choice[0] != socket.AF_INET)
        return socket.create_server(address, family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", 0)
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        step = _NEXT_STEPS.get(code, "Give an address of this machine with --host.")
        raise ConfigError(f"Cannot listen on {host}:{port}: {cause}. {step}") from None


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
