import pytest

from gateway.config.schema import Config
from tests.support.scripted_app import HELLO, refused_field

HEADER = "x-gearshift-ignored"
FIELDS = {"mirostat": 2, "min_tokens": 1, "temprature": 0, "id_slot": 1, "n_predict": 3}


def served_by(api, engine, **model):
    variants = {"solo": {"engine": engine}, "other": {"engine": "openai"}}
    api.runtime.config = Config(models={"m": {"variants": variants, **model}})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("engine", "ignored"),
    [
        ("llamacpp", "id_slot, min_tokens, temprature"),
        ("vllm", "id_slot, mirostat, temprature"),
        ("exllamav3", "id_slot, min_tokens, mirostat, temprature"),
        ("openai", "id_slot"),
    ],
)
async def test_what_the_answering_engine_does_not_read_is_named(api, engine, ignored, stream):
    served_by(api, engine)
    assert (await api.chat(**FIELDS, stream=stream)).headers[HEADER] == ignored


async def test_nothing_is_named_when_everything_is_read(api):
    served_by(api, "llamacpp", engine_fields="new_sampler")
    assert HEADER not in (await api.chat(new_sampler=1, mirostat=2, unset=None)).headers


async def test_a_spelling_that_lost_to_another_is_named(api):
    assert (await api.chat(max_tokens=5, n_predict=9)).headers[HEADER] == "n_predict"


async def test_other_routes_pass_nothing_on_and_say_so(api):
    message = await api.post("messages", messages=HELLO, max_tokens=1, mirostat=2)
    assert message.headers[HEADER] == "mirostat"
    vectors = await api.post("embeddings", model="emb", input="a", **{"task\r\n": "query"})
    assert vectors.headers[HEADER] == "task"


async def test_a_constraint_on_a_route_that_would_ignore_it_is_refused(api):
    wrong = await api.post("responses", input="Hi", response_format={"type": "json_object"})
    assert refused_field(wrong) == "response_format"
    wrong = await api.post("messages", messages=HELLO, max_tokens=1, guided_choice=["a"])
    assert refused_field(wrong) == "guided_choice"
    assert (await api.post("responses", input="Hi", response_format={"type": "text"})).is_success


@pytest.mark.parametrize(
    "fields",
    [
        {"format": "json"},
        {"regex": "a"},
        {"text": {"format": {"type": "json_object"}}},
        {"output_config": {"format": {"type": "json_schema", "schema": {}}}},
    ],
)
async def test_another_servers_constraint_is_refused_where_it_might_not_be_read(api, fields):
    served_by(api, "openai")
    assert (await api.chat(**fields)).is_success
    served_by(api, "llamacpp")
    assert (await api.chat(**fields, headers={"x-gearshift-variant": "other"})).is_success
    assert [refused_field(await api.chat(**fields))] == [*fields]
    free = {
        "text": {"verbosity": "low"},
        "regex": "",
        "format": "markdown",
        "guided_decoding_backend": "outlines",
    }
    assert (await api.chat(**free)).is_success
