import pytest

from engines.folders import cache_dir
from tests.support import real
from tests.support.hub import running_hub
from tests.support.library import tiny


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Nothing converted or indexed, the engines installed, and a home with no models."""
    real.llama_server(), real.smol_gguf()
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "engines").symlink_to(cache_dir() / "engines")
    monkeypatch.setenv("GEARSHIFT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with running_hub(tmp_path, monkeypatch) as hub:
        files = {
            f"tiny-{q}.gguf": tiny(tmp_path / "up" / f"{q}.gguf", q) for q in ("Q4_K_M", "Q8_0")
        }
        hub.publish("acme/tiny-GGUF", files)
        yield hub
