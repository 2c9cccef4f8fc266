"""The journal's line for a request that never reached the runtime, which records the others."""

from starlette.types import Scope

from gateway.api.headers import request_id
from gateway.errors import GatewayError
from gateway.runtime.journal import Journal, Served


def record_refusal(journal: Journal, scope: Scope, error: GatewayError, model: str = "") -> None:
    """`model` labels a metric, so it is a configured name, never the client's text."""
    client = scope.get("gearshift.client") or ""
    journal.write(Served(id=request_id(scope), model=model, outcome=error.code, client=client))
