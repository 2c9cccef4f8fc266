"""Child processes that cannot outlive the gateway."""

from engines.process.environment import device_variables, inherited_variables
from engines.process.supervised import Process

__all__ = ["Process", "device_variables", "inherited_variables"]
