import pytest

from tests.support.scripted_app import Scripted


@pytest.fixture
def api():
    return Scripted()
