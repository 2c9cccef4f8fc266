import pytest

from tests.support.wire_server import wire_server


@pytest.fixture
async def wire():
    async with wire_server() as server:
        yield server
