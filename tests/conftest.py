import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support import DEV_CACHE

os.environ["GEARSHIFT_CACHE_DIR"] = str(DEV_CACHE / "cache")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _no_state_in_the_home_folder(tmp_path_factory):
    os.environ["GEARSHIFT_STATE_DIR"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def _own_state_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("GEARSHIFT_STATE_DIR", str(tmp_path_factory.mktemp("state")))
