import anthropic
import openai
import pytest

from gateway.api.operations import OPERATIONS
from tests.support.scripted_app import TASKS


async def test_both_sdks_list_models_and_aliases(api):
    names = ["m", "gpt-4o", "org/m", "emb", "rank"]
    assert [model.id async for model in api.openai.models.list()] == names
    assert [model.id async for model in api.anthropic.models.list()] == names
    alias = await api.openai.models.retrieve("gpt-4o")
    assert (alias.root, alias.context_length, alias.state) == ("m", 4096, "preparing")


async def test_a_name_may_hold_a_slash_escaped_or_not(api):
    assert (await api.openai.models.retrieve("org/m")).id == "org/m"
    assert (await api.http.get("/v1/models/org/m")).json()["id"] == "org/m"


async def test_an_unknown_model_is_a_404_in_the_askers_dialect(api):
    with pytest.raises(openai.NotFoundError, match="did you mean `gpt-4o`"):
        await api.openai.models.retrieve("gpt4o")
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        await api.anthropic.models.retrieve("gpt4o")


async def test_a_gateway_that_is_not_ready_is_still_healthy(api):
    assert (await api.http.get("/ready")).status_code == 200
    api.runtime.ready = False
    assert (await api.http.get("/ready")).status_code == 503
    assert (await api.http.head("/health")).status_code == 200


async def test_the_docs_have_real_schemas_and_examples_that_work(api):
    assert "/openapi.json" in (await api.http.get("/docs")).text
    document = (await api.http.get("/openapi.json")).json()
    temperature = document["components"]["schemas"]["ChatRequest"]["properties"]["temperature"]
    assert temperature == {"type": "number", "minimum": 0, "maximum": 2, "default": 1}
    for operation in OPERATIONS:
        body = document["paths"][operation.path]["post"]["requestBody"]
        example = body["content"]["application/json"]["example"]
        assert TASKS[example["model"]] is operation.task
        assert (await api.http.post(operation.path, json=example)).status_code == 200


async def test_the_open_docs_name_no_model_of_a_server_with_keys(api):
    api.runtime.configure(api_keys=["secret"])
    assert '"model":"m"' not in (await api.http.get("/openapi.json")).raise_for_status().text
