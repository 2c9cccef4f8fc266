"""More machines, by way of Ray. Only this file is loaded unless the configuration has `cluster`."""

import os
from importlib.util import find_spec
from typing import TYPE_CHECKING

from engines.progress import Progress
from gateway.config.errors import ConfigError
from gateway.config.schema import Config
from gateway.runtime.backend import Backend

if TYPE_CHECKING:
    from gateway.cluster.backend import ClusterBackend

# Ray reads these as it is imported.
_RAY_SETTINGS = {
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it would take SIGTERM, on which we drain
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",  # a lost node fails calls that nobody awaits any more
    "RAY_USAGE_STATS_ENABLED": "0",
}


def backend_for(config: Config, progress: Progress) -> Backend:
    if config.cluster is None:
        return Backend(progress)
    return cluster_backend(config.cluster.ray_address, config.cluster.node_port, progress)


def cluster_backend(ray_address: str, port: int | None, progress: Progress) -> "ClusterBackend":
    """With no `port`, the nodes listen on none: they can be looked at, but not served from."""
    if find_spec("ray") is None:
        raise ConfigError(
            "`cluster` needs Ray, which is not installed. Install the extra, with "
            "`pip install '.[ray]'` in Gearshift's source folder, here and on every node."
        )
    for name, value in _RAY_SETTINGS.items():
        os.environ.setdefault(name, value)
    from gateway.cluster.backend import ClusterBackend

    return ClusterBackend(ray_address, port, progress)
