import struct
from dataclasses import replace
from pathlib import Path

import pytest

from engines.headers.files import gguf_headers
from engines.weights import locate
from gateway.cli.source import config_from
from gateway.config.errors import ConfigError
from tests.support import made_up, real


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


def names_of(*weights):
    models = config_from([str(each) for each in weights], None).models
    return {name: list(model.variants) for name, model in models.items()}


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        (replace(made_up.TINY, layers=3), "2 and 3 layers"),
        (replace(made_up.TINY, vocabulary=128), "64 and 128 tokens"),
        (replace(made_up.TINY, metadata={"pooling_type": 1}), "the other for embedding"),
    ],
)
def test_weights_of_another_shape_or_task_are_another_model(tmp_path, other, difference):
    first = made_up.gguf(tmp_path / "a" / "tiny.gguf", made_up.TINY)
    second = made_up.gguf(tmp_path / "b" / "tiny.gguf", other)
    again = made_up.folder(tmp_path / "tiny-awq", made_up.TINY, "awq")

    assert names_of(first, second, again) == {"tiny": ["llamacpp", "vllm"], "tiny-2": ["llamacpp"]}
    with pytest.raises(ConfigError, match=f"different models: .*{difference}"):
        served(first, second, name="both")


def test_a_fine_tune_is_another_model_unless_the_user_names_them_as_one(tmp_path):
    base = made_up.gguf(tmp_path / "base.gguf", made_up.TINY)
    tuned = made_up.gguf(tmp_path / "tuned.gguf", made_up.TINY)
    [header] = gguf_headers(locate(str(tuned)))
    with tuned.open("r+b") as file:
        file.seek(next(t.offset for t in header.tensors if t.name == "output_norm.weight"))
        file.write(struct.pack("<f", 0.01))

    assert list(names_of(base, tuned)) == ["base", "tuned"]
    assert list(served(base, tuned, name="both")[1]) == ["llamacpp", "llamacpp-2"]


def test_real_weights_and_their_conversion_are_one_model():
    models = names_of(real.SMOL, real.MINILM, real.smol_gguf(), real.RERANKER, real.minilm_gguf())
    both = ["llamacpp", "vllm", "llamacpp-2"]
    assert models == {real.SMOL: both, real.MINILM: both, real.RERANKER: both[:2]}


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
