"""The journal's line for a request that never reached the runtime, which records the others."""

from starlette.types import Scope

from gateway.api.headers import request_id
from gateway.errors import GatewayError
from gateway.runtime.events import EventBus, Served


def record_refusal(events: EventBus, scope: Scope, error: GatewayError, model: str = "") -> None:
    """`model` labels a metric, so it is a configured name, never the client's text."""
    client = scope.get("gearshift.client") or ""
    events.publish(Served(id=request_id(scope), model=model, outcome=error.code, client=client))
