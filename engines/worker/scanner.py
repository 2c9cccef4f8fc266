"""Superseded by `engines.worker.stops`."""

from engines.worker.stops import Stops

__all__ = ["Stops"]
