"""Child processes that cannot outlive the gateway."""

from engines.process.supervised import Process, device_variables, inherited_variables

__all__ = ["Process", "device_variables", "inherited_variables"]
