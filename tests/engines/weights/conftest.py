import pytest

from tests.support.hub import running_hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("GEARSHIFT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("engines.weights.transfer._RETRY_SECONDS", (0, 0))
    with running_hub(tmp_path, monkeypatch) as running:
        yield running
