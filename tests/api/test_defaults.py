import pytest

from gateway.api.defaults import with_checked_defaults
from gateway.config.errors import ConfigError
from gateway.config.load import load_config

MANAGED = "{engine: llamacpp, weights: ./m.gguf}"
OWN_BUILD = "{engine: llamacpp, weights: ./m.gguf, executable: ./llama-server}"
OWN_SERVER = "{engine: openai, url: 'http://127.0.0.1:9'}"


@pytest.fixture
def checked(tmp_path):
    def check(defaults, variant=MANAGED, more=""):
        file = tmp_path / "g.yaml"
        lines = [f"variants: {{v: {variant}}}", more, "defaults:", f"  {defaults}"]
        file.write_text("\n    ".join(["models:\n  m:", *lines]))
        return with_checked_defaults(load_config(file)).models["m"].defaults

    return check


@pytest.mark.parametrize("variant", [MANAGED, OWN_BUILD, OWN_SERVER])
def test_a_misspelt_key_is_told_by_line_with_what_was_meant(checked, variant):
    told = "g.yaml:6: models.m.defaults.temprature: unknown field; did you mean `temperature`"
    with pytest.raises(ConfigError, match=told):
        checked("temprature: 0.7", variant)


@pytest.mark.parametrize(
    ("defaults", "told"),
    [
        ("mirostat_tao: 5", "did you mean `mirostat_tau`"),
        ("num_ctx: 8192", "num_ctx: unknown field; it would do nothing"),
        ("temperature: 7", "temperature: Expected `float` <= 2"),
        ("Top-P: 0,9", "Top-P: Expected `float`"),
        ("n_predict: many", "n_predict: Expected `int"),
        ("mirostat: two", "mirostat: Expected `int`"),
        ("stop_token_ids: [a]", "stop_token_ids: Expected `int`"),
        ("reasoning_effort: hi", "reasoning_effort: Invalid"),
        ("dimensions: all", "dimensions: Expected `int"),
        ("truncate: maybe", "truncate: Invalid"),
        ("stream_options: {include_usag: true}", "did you mean `include_usage`"),
        ("chat_template_kwargs: {enable_thinkng: false}", "did you mean `enable_thinking`"),
        ("chat_template_kwargs: {enable_thinking: off}", "should be true or false"),
        ("chat_template: x", "cannot have a default"),
        ("messages: []", "cannot have a default"),
        ("{max_tokens: 5, n_predict: 9}", "n_predict: `max_tokens` is given too"),
    ],
)
def test_a_default_that_would_do_nothing_or_fail_every_request_is_a_mistake(
    checked, defaults, told
):
    with pytest.raises(ConfigError, match=told):
        checked(defaults)


@pytest.mark.parametrize("variant", [MANAGED, OWN_SERVER], ids=["managed", "own server"])
@pytest.mark.parametrize(
    ("defaults", "place", "meant"),
    [
        (
            "response_format: {type: json_schema, json_schema: {schema: {}, strct: true}}",
            "json_schema.strct",
            "strict",
        ),
        (
            "response_format: {type: json_object, schema: {properties: {a: {tpye: string}}}}",
            "response_format.schema",
            "type",
        ),
        ("json_schema: {type: object, requierd: [a]}", "json_schema", "required"),
        (
            "tools: [{type: function, function: {name: f, paramters: {}}}]",
            "tools.0.function.paramters",
            "parameters",
        ),
        ("options: {top_k: 5, temprature: 1}", "options.temprature", "temperature"),
        (
            "extra_body: {chat_template_kwargs: {enable_thinkng: no}}",
            "enable_thinkng",
            "enable_thinking",
        ),
        ("reasoning: {efort: high}", "reasoning.efort", "effort"),
        ("repetition_detection: {min_cont: 3}", "repetition_detection.min_cont", "min_count"),
    ],
)
def test_a_misspelt_key_is_found_at_any_depth(checked, variant, defaults, place, meant):
    with pytest.raises(ConfigError, match=rf"g\.yaml:6: .*{place}: .*did you mean `{meant}`"):
        checked(defaults, variant)


def test_the_names_of_a_schemas_properties_are_the_users_own(checked):
    assert checked("json_schema: {properties: {tpye: {type: string, x-order: 1}}}")


def test_a_presets_defaults_are_checked_too(checked):
    with pytest.raises(ConfigError, match=r"g\.yaml:4: models.m.presets.hot.defaults.temprature"):
        checked("top_k: 1", more="presets: {hot: {defaults: {temprature: 1.5}}}")


def test_the_fields_of_engines_and_of_every_task_stay_as_they_are(checked):
    text = "{mirostat: 2, min_tokens: 4, top_k: 20, top_n: 3, min_p: null}"
    wanted = {"mirostat": 2, "min_tokens": 4, "top_k": 20, "top_n": 3, "min_p": None}
    assert checked(text) == wanted
    assert checked("chat_template_kwargs: {thinking: true, persona: cat}")


def test_other_spellings_get_their_own_names(checked):
    assert checked("{Top-P: 0.9, num_predict: -1, extra_body: {top_k: 5}}") == {
        "top_p": 0.9,
        "max_tokens": -1,
        "top_k": 5,
    }
    assert checked("think: false")["chat_template_kwargs"] == {"enable_thinking": False}


def test_a_users_own_server_may_read_anything(checked):
    text = "{top_a: 0.1, temperature_last: true, repetition_penalty_range: 9}"
    assert len(checked(text, OWN_SERVER)) == 3


def test_a_users_own_build_may_read_a_field_unlike_any_known(checked, caplog):
    assert checked("tfs_z: 0.9", OWN_BUILD) == {"tfs_z": 0.9}
    assert "`tfs_z` is no known field" in caplog.text
    with pytest.raises(ConfigError, match="did you mean `top_p`"):
        checked("tpo_p: 0.9", OWN_BUILD)


def test_a_field_that_a_newer_engine_reads_can_be_vouched_for(checked):
    assert checked("top_h: 1", more="engine_fields: [top_h]") == {"top_h": 1}


def test_a_constraint_may_be_a_default(checked):
    assert checked("{grammar: 'root ::= [a-z]+'}") == {"grammar": "root ::= [a-z]+"}
