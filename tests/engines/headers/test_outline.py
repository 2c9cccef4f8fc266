import json

import pytest

from engines.errors import BadWeights
from engines.headers.outline import lone_config, outline_of
from engines.sizing import GIB
from gateway.cli import app
from tests.support import configs, made_up


@pytest.mark.parametrize(
    ("config", "gib"),
    [
        (configs.LLAMA_8B, 14.96),
        (configs.QWEN3_30B_A3B, 56.87),
        (configs.GEMMA_3_27B, 51.1),
        (configs.GPT_OSS_20B, 12.82),
    ],
    ids=["dense", "experts", "vision", "mxfp4"],
)
def test_weights_are_estimated_from_the_configuration(tmp_path, config, gib):
    assert configs.outline(tmp_path, config).weights_bytes / GIB == pytest.approx(gib, rel=0.03)


def test_a_configuration_beside_its_weights_is_not_alone(tmp_path):
    folder = made_up.folder(tmp_path, made_up.TINY)
    assert lone_config(str(folder)) is lone_config(str(folder / "config.json")) is None
    (folder / "model.safetensors").unlink()
    assert lone_config(str(folder)) == folder / "config.json"


@pytest.mark.parametrize("text", ["", "[]", '{"name": "a package"}'])
def test_other_json_is_refused_with_the_cause(tmp_path, text):
    (file := tmp_path / "other.json").write_text(text)
    with pytest.raises(BadWeights, match="cannot be used as a model's configuration"):
        outline_of(file)


def test_plan_gives_a_context_and_a_cache_and_says_what_it_does_not_know(tmp_path, capsys):
    configs.outline(tmp_path, configs.LLAMA_70B | {"kv_mystery": 3})
    words = ["plan", str(tmp_path), "--vram", "24GiB", "--ram", "64GiB", "--json"]
    app(words, result_action="return_value", exit_on_error=False)
    plans = {each["engine"]: each for each in json.loads(capsys.readouterr().out)["variants"]}
    vllm = plans["vllm"]
    assert (vllm["fits"], vllm["context"], vllm["unknown"]) == (False, 32768, ["`kv_mystery`"])
    assert vllm["request_kv_bytes"] == pytest.approx(10 * GIB, rel=0.01)
    assert "is a bound" in vllm["reason"]
    assert all("has no weights" in each["unavailable"] for each in plans.values())


def test_the_projector_that_would_be_converted_is_counted(tmp_path, capsys):
    def weights_bytes(config):
        configs.outline(tmp_path, config)
        app(["plan", str(tmp_path), "--json"], result_action="return_value", exit_on_error=False)
        plans = json.loads(capsys.readouterr().out)["variants"]
        return next(each["weights_bytes"] for each in plans if each["engine"] == "llamacpp")

    blind = weights_bytes(configs.GEMMA_3_4B | {"vision_config": None})
    assert (weights_bytes(configs.GEMMA_3_4B) - blind) / GIB == pytest.approx(0.8, rel=0.05)
