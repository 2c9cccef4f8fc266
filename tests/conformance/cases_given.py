"""A variant with random weights, given as JSON in GEARSHIFT_TEST_VARIANT. The GPU kit uses it."""

import json
import os

import pytest

from tests.conformance.case import CONTEXT, Case

CASES = []
if given := os.environ.get("GEARSHIFT_TEST_VARIANT"):
    variant = json.loads(given) | {"context": CONTEXT}
    CASES = [Case("random-model", lambda _: variant, [pytest.mark.gpu], frozenset({"sense"}), 1)]
