from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

import pytest
import pytest_asyncio

from tests.conformance.case import Subject
from tests.support.launching import launch_of, started

CASES = [
    pytest.param(case, id=case.name, marks=case.marks)
    for file in sorted(Path(__file__).parent.glob("cases_*.py"))
    for case in import_module(f"tests.conformance.{file.stem}").CASES
]


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=CASES)
async def subject(request, tmp_path_factory):
    """One running engine, shared by all the tests of a case."""
    case, folder = request.param, tmp_path_factory.mktemp("engine")
    variant = case.variant(folder)
    with nullcontext(variant) if isinstance(variant, dict) else variant as variant:
        launch = launch_of(variant, folder, case.gpus)
        async with started(launch) as instance:
            yield Subject(case, launch, instance)
