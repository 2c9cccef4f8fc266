import os
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from engines.cards import cuda_version
from tests.support import DEV_CACHE
from tests.support.gateway import running_gateway
from tests.support.wire_server import wire_server

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Only `make test-gpu` sees a real GPU, and the engines that the user has installed."""
    os.environ["GEARSHIFT_TUNE"] = "off"  # No test starts a compiler unless it means to.
    if config.option.markexpr != "gpu":
        os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
        os.environ["GEARSHIFT_CACHE_DIR"] = str(DEV_CACHE / "cache")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and cuda_version() is None:
        pytest.skip("there is no NVIDIA GPU")


@pytest.fixture(autouse=True, scope="session")
def _no_state_in_the_home_folder(tmp_path_factory):
    os.environ["GEARSHIFT_STATE_DIR"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def _own_state_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("GEARSHIFT_STATE_DIR", str(tmp_path_factory.mktemp("state")))


@pytest.fixture
def serve(tmp_path):
    """Starts a real gateway process, as `running_gateway` does, and stops it after the test.

    A test that starts a second gateway finds the state that the first one left.
    """
    with ExitStack() as stack:

        def start(config=None, **options):
            gateway = stack.enter_context(running_gateway(tmp_path, config, **options))
            stack.callback(lambda: print(gateway.log()[-8000:]))  # shown if the test fails
            return gateway

        yield start


@pytest.fixture
async def wire():
    async with wire_server() as server:
        yield server
