import json
from dataclasses import replace
from pathlib import Path
from threading import Event

import jsonschema_rs
import pytest
import yaml

from engines.weights.listing import Unreachable
from gateway.config import engine_choice
from gateway.config.errors import ConfigError
from gateway.config.load import load_config
from gateway.config.schema import Config
from tests.support import made_up

SHORT = """\
models:
  bare: ./a.gguf
  forms: [./a.gguf, ./awq]
  flat:
    weights: ./bf16
    Context: 4096
    system: Be brief.
    presets:
      hot: {defaults: {temperature: 1.5, stop: ["5"]}}
  named:
    variants:
      lean: ./a.gguf
      any: {weights: ./bf16, preload: true}
      spare: {url: "http://127.0.0.1:9"}
  own:
    command: my-server --port {port}
"""


@pytest.fixture
def load(tmp_path):
    made_up.gguf(tmp_path / "a.gguf", made_up.TINY)
    made_up.gguf(tmp_path / "deeper.gguf", replace(made_up.TINY, layers=3))
    for form in ("awq", "bf16", "exl3"):
        made_up.folder(tmp_path / form, made_up.TINY, form)

    def load(text):
        (tmp_path / "g.yaml").write_text(text)
        return load_config(tmp_path / "g.yaml").models

    return load


def engines_of(model):
    return {name: variant.engine for name, variant in model.variants.items()}


def test_each_short_form_gets_the_engines_that_read_its_weights(load):
    assert {name: engines_of(model) for name, model in load(SHORT).items()} == {
        "bare": {"llamacpp": "llamacpp"},
        "forms": {"llamacpp": "llamacpp", "vllm": "vllm"},
        "flat": {"llamacpp": "llamacpp", "vllm": "vllm"},
        "named": {
            "lean": "llamacpp",
            "any-llamacpp": "llamacpp",
            "any-vllm": "vllm",
            "spare": "openai",
        },
        "own": {"command": "command"},
    }


def test_a_short_form_is_the_long_one(load):
    long = "models: {m: {variants: {exllamav3: {engine: exllamav3, weights: ./exl3, slots: 2}}}}"
    assert load("models: {m: {weights: ./exl3, slots: 2}}") == load(long)


def test_settings_go_to_every_engine_but_only_one_is_preloaded(load):
    models = load(SHORT)
    assert [variant.context for variant in models["flat"].variants.values()] == [4096, 4096]
    assert [n for n, variant in models["named"].variants.items() if variant.preload] == [
        "any-llamacpp"
    ]
    assert models["flat"].presets["hot"].defaults == {"temperature": 1.5, "stop": ["5"]}


def test_a_setting_that_only_one_engine_takes_chooses_it(load):
    assert list(load("models: {m: {weights: ./bf16, kv_cache: fp8}}")["m"].variants) == ["vllm"]


def test_weights_that_cannot_be_read_do_not_stop_the_other_models(load, monkeypatch):
    assert list(load("models: {m: ./unmounted/folder}")["m"].variants) == ["llamacpp"]

    def locate(source):
        raise Unreachable("The hub is down.")

    monkeypatch.setattr(engine_choice, "locate", locate)
    models = load("models: {unknown: owner/repo, gguf: 'owner/repo:Q4_K_M'}")
    assert list(models["unknown"].variants) == ["llamacpp", "vllm", "exllamav2", "exllamav3"]
    assert list(models["gguf"].variants) == ["llamacpp"]


def test_a_hub_that_never_answers_is_not_waited_for(load, monkeypatch):
    loaded, on_disk = Event(), engine_choice.locate

    def locate(source):
        if source.startswith("owner/"):
            assert loaded.wait(30)
            raise Unreachable("The hub is down.")
        return on_disk(source)

    monkeypatch.setattr(engine_choice, "locate", locate)
    monkeypatch.setattr(engine_choice, "HUB_SECONDS", 0)
    models = load("models: {one: owner/repo, two: ['owner/a:Q8_0', ./awq]}")
    loaded.set()

    assert len(models["one"].variants) == 4
    assert list(models["two"].variants) == ["llamacpp", "vllm"]


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ("""s {port} --name 'a b' "c'd" e\\ f""", ["--name", "a b", "c'd", "e f"]),
        ("|\n      s {port} \\\n      # -x\n      -a b#c # why\n      -d", ["-a", "b#c", "-d"]),
        (">\n      s {port} \\\n      -a", ["-a"]),
        ("s {port} ~/m.gguf '~/m' '' '&&'", [f"{Path.home()}/m.gguf", "~/m", "", "&&"]),
        ("""s {port} --kwargs '{"a":false}'""", ["--kwargs", '{"a":false}']),
        ("[s, {port}, a b]", ["a b"]),
    ],
    ids=["quotes", "comments", "folded", "literals", "json", "list"],
)
def test_a_command_is_split_as_a_shell_would(load, written, words):
    model = load(f"models:\n  m:\n    command: {written}\n")["m"]
    assert model.variants["command"].command == ("s", "{port}", *words)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("Context", "contxt", ":6: models.flat.contxt: unknown key; did you mean `context`"),
        ("system", "sytem", ":7: models.flat.sytem: unknown key; did you mean `system`"),
        ("variants", "varients", ":11: models.named.varients: unknown .* `variants`"),
        ("4096", "0", ":6: models.flat.context: this should be greater than 0"),
        ("Context: 4096", "temperature: 1", ":6: models.flat.temperature: .* under `defaults`"),
        ("{defaults: {", "{top_k: 1, defaults: {", ":9: .*hot.top_k: .* under `defaults`"),
        ("Context: 4096", "args: -t 4", ":6: models.flat.args: llamacpp and vllm read .*`engine`"),
        ("Context: 4096", "api_key: k", ":6: models.flat.api_key: .* does not take this key"),
        ("    variants:", "    slots: 2\n    variants:", ":11: models.named.slots: .* `variants`"),
        ("bare: ./a.gguf", "bare:", ":2: models.bare: this needs `weights`, a `command` or"),
        ("./awq]", "./deeper.gguf]", ":3: models.forms.1: .*different models: .*2 and 3 layers"),
        ("hot:", "bare:", ":4: models.flat: the name `bare` already belongs"),
        ("{port}", "{port} | tee log", ":16: models.own.command: `\\|` needs a shell"),
        ("{port}", "{port} 2>&1", ":16: models.own.command: `2>&1` needs a shell"),
        ("{port}", "{port} 'a", ":16: models.own.command: a ' is not closed"),
        ("my-server", "A=1 my-server", ":16: models.own.command: set A under `env`"),
        ("{port}", "${PORT}", ":16: models.own.command: .*write {port}"),
        ("{port}", "8080", ":15: models.own: `command` .* must hold either {port}"),
    ],
)
def test_a_mistake_is_told_where_it_was_written(load, monkeypatch, right, wrong, message):
    monkeypatch.delenv("PORT", raising=False)
    with pytest.raises(ConfigError, match=rf"g\.yaml{message}"):
        load(SHORT.replace(right, wrong))


def test_the_json_schema_takes_every_form_and_no_unknown_key():
    schema = jsonschema_rs.validator_for(json.loads(json.dumps(Config.model_json_schema())))
    root = Path(__file__).parents[2]
    for text in (SHORT, *(file.read_text() for file in (root / "examples").glob("*.yaml"))):
        schema.validate(yaml.safe_load(text.replace("Context", "context")))
    assert not schema.is_valid({"models": {"m": {"weights": "a.gguf", "contxt": 1}}})
    assert not schema.is_valid({"models": {"m": {"slots": 1, "variants": {"v": "a.gguf"}}}})
