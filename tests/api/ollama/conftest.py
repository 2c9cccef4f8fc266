import pytest

from tests.support.scripted_app import HELLO


@pytest.fixture
def post(api):
    async def post(route, headers=None, **fields):
        return await api.http.post(f"/api/{route}", json={"model": "m", **fields}, headers=headers)

    return post


@pytest.fixture
def chat(post):
    return lambda **fields: post("chat", **{"messages": HELLO, "stream": False, **fields})


@pytest.fixture
def generate(post):
    return lambda **fields: post("generate", **{"prompt": "Hello", "stream": False, **fields})
