import shutil

import pytest

from engines.progress import Progress
from engines.spec import Spec
from engines.weights import locate
from gateway.runtime.accepted_weights import AcceptedWeights
from tests.support.hub import running_hub


def spec_of(weights, model="m"):
    return Spec(model=model, variant="v", engine="llamacpp", weights=str(weights))


@pytest.fixture
def weights(tmp_path):
    (path := tmp_path / "m.gguf").write_bytes(b"old")
    AcceptedWeights().accept(spec_of(path), replacing=False)
    return path


def test_only_a_reload_replaces_the_record_and_the_old_file_is_welcome_back(weights):
    accepted, spec = AcceptedWeights(), spec_of(weights)
    weights.write_bytes(b"newer")
    accepted.accept(spec, replacing=False)
    assert accepted.differ(spec) and not accepted.differ(spec_of(weights, "another name"))
    weights.write_bytes(b"old")
    assert not accepted.differ(spec)
    weights.write_bytes(b"newer")
    accepted.accept(spec, replacing=True)
    assert not AcceptedWeights().differ(spec)


def test_a_new_commit_differs_only_if_its_weights_do(tmp_path, monkeypatch):
    def differs_after_publishing(files):
        hub.publish("acme/m", files)
        shutil.rmtree(tmp_path / "cache")  # as the manual says to update a model
        return AcceptedWeights().differ(spec_of("acme/m"))

    monkeypatch.setenv("GEARSHIFT_CACHE_DIR", str(tmp_path / "cache"))
    with running_hub(tmp_path, monkeypatch) as hub:
        hub.publish("acme/m", {"m.gguf": b"old"})
        locate("acme/m").fetch(Progress())
        AcceptedWeights().accept(spec_of("acme/m"), replacing=False)
        assert not differs_after_publishing({"m.gguf": b"old", "README.md": b"Better words."})
        assert differs_after_publishing({"m.gguf": b"new"})
