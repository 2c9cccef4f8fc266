import pytest

from gateway.api.models import meant_name
from gateway.errors import GatewayError

KNOWN = ["llama3", "Qwen/Qwen3-8B", "phi:latest", "a/twin", "b/twin", "Case", "CASE"]


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ("LLaMA3:latest", "llama3"),
        ("openai/llama3", "llama3"),
        ("hosted_vllm/qwen/qwen3-8b", "Qwen/Qwen3-8B"),
        ("qwen3-8b", "Qwen/Qwen3-8B"),
        ("phi", "phi:latest"),
        ("openai/a/twin", "a/twin"),
    ],
)
def test_a_name_with_one_meaning_is_understood(sent, meant):
    assert meant_name(sent, KNOWN) == meant


@pytest.mark.parametrize(
    ("sent", "told"),
    [
        ("twin", "could be a/twin or b/twin"),
        ("case", "could be Case or CASE"),
        ("llama3:70b", "did you mean `llama3`"),
        ("other/Qwen3-8B", "did you mean `Qwen/Qwen3-8B`"),
        ("/", "the choices are"),
    ],
)
def test_another_owner_another_tag_or_two_meanings_are_not_guessed(sent, told):
    with pytest.raises(GatewayError, match=told):
        meant_name(sent, KNOWN)


async def test_the_reply_names_the_model_as_the_client_did(api):
    response = await api.chat(model="openai/M:latest")
    assert (api.runtime.job.model.name, response.json()["model"]) == ("m", "openai/M:latest")
    assert (await api.http.get("/models/Org/M/")).json()["id"] == "org/m"
