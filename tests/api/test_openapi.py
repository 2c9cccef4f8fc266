"""Schemathesis sends each route what its schema allows and what it forbids."""

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from gateway.api.operations import OPERATIONS
from tests.support.scripted_app import TASKS, Scripted

CHECKS = [
    not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_schema_conformance,
]
HOST = {"host": "127.0.0.1"}
MODELS = {task: name for name, task in TASKS.items()}
EXAMPLES = 100

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def schema():
    gateway = Scripted().app

    async def app(scope, receive, send):
        """Schemathesis takes any application that is no coroutine function for WSGI."""
        await gateway(scope, receive, send)

    return schemathesis.openapi.from_asgi("/openapi.json", app, headers=HOST)


def statuses(cases, model=None):
    """Send the cases, check each reply against the document, and give the statuses seen."""
    seen = set()

    @settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))
    @given(cases)
    def send(case):
        if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
            case.body["model"] = model  # Or every request would end at the 404.
        seen.add(case.call_and_validate(checks=CHECKS, headers=HOST).status_code)

    send()
    return seen


@pytest.mark.parametrize(
    ("mode", "status"), [(GenerationMode.POSITIVE, 200), (GenerationMode.NEGATIVE, 400)]
)
@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda operation: operation.path)
def test_no_request_gets_a_500_or_an_undocumented_reply(schema, operation, mode, status):
    cases = schema[operation.path]["POST"].as_strategy(generation_mode=mode)
    assert status in statuses(cases, MODELS[operation.task])


def test_the_model_routes_reply_as_documented(schema):
    assert statuses(schema["/v1/models"]["GET"].as_strategy()) == {200}
    assert 404 in statuses(schema["/v1/models/{id}"]["GET"].as_strategy())
