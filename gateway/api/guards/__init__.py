"""What a request must pass before any route sees it."""

from gateway.api.guards.gate import Gate as guard
from gateway.api.guards.network import check_bind

__all__ = ["check_bind", "guard"]
