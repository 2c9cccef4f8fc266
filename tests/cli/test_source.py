from pathlib import Path

import pytest

from gateway.cli.source import config_from
from gateway.config.errors import ConfigError
from tests.support import made_up


def served(*weights, name=None):
    ((name, model),) = config_from([str(each) for each in weights], None, name).models.items()
    return name, model.variants


@pytest.mark.parametrize(
    ("form", "engines"),
    [
        ("bf16", ["llamacpp", "vllm"]),
        ("awq", ["vllm"]),
        ("gptq", ["vllm", "exllamav2"]),
        ("exl2", ["exllamav2"]),
        ("exl3", ["exllamav3"]),
    ],
)
def test_the_format_picks_the_engines(tmp_path, form, engines):
    made_up.folder(tmp_path / "tiny", made_up.TINY, form)
    name, variants = served(tmp_path / "tiny")

    assert name == "tiny"
    assert [variant.engine for variant in variants.values()] == engines


def test_several_forms_are_one_model(tmp_path):
    files = [tmp_path / "Tiny.GGUF", tmp_path / "other.gguf"]
    for file in files:
        made_up.gguf(file, made_up.TINY, "Q4_K_M")
    name, variants = served(*files)

    assert name == "Tiny"
    assert list(variants) == ["llamacpp", "llamacpp-2"]
    assert served(*files, name="team/tiny")[0] == "team/tiny"


@pytest.mark.parametrize(
    ("weights", "config", "message"),
    [
        ([], None, "either weights"),
        (["a.gguf"], Path("a.yaml"), "either weights"),
        (["gearshift.yaml"], None, "use --config gearshift.yaml"),
    ],
)
def test_a_muddled_command_line_is_explained(weights, config, message):
    with pytest.raises(ConfigError, match=message):
        config_from(weights, config)
