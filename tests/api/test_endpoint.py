from gateway.runtime.events import Served
from tests.support.scripted_app import HELLO, refused_field

SYSTEM = [{"role": "system", "content": "Be brief."}]
LATER = [{"role": "assistant", "content": "Hi"}, {"role": "user", "content": "More"}]


async def conversation(api, messages, name=""):
    await api.chat(messages=messages, headers={"x-gearshift-conversation": name})
    return api.runtime.job.conversation


async def test_a_conversation_is_known_by_its_opening(api):
    first = await conversation(api, SYSTEM + HELLO)
    assert await conversation(api, SYSTEM + HELLO + LATER) == first
    assert await conversation(api, SYSTEM + LATER[1:]) != first


async def test_a_named_conversation_is_known_by_its_name_alone(api):
    first = await conversation(api, HELLO, "a")
    assert await conversation(api, LATER, "a") == first
    assert await conversation(api, HELLO, "b") != first


async def test_conversations_with_one_long_system_prompt_share_its_prefixes(api):
    async def prefixes(system, question):
        await api.chat(messages=[{"role": "system", "content": system}, *question])
        return api.runtime.job.prefixes

    manual = "A line of the manual. " * 500
    first, second = await prefixes(manual, HELLO), await prefixes(manual, LATER[1:])
    assert [key for key, _ in first] == [key for key, _ in second]
    assert 1900 < first[-1][1] < 2200, "8 kB of text, in tokens"
    assert not set(first) & set(await prefixes("B" + manual, HELLO))
    assert await prefixes("Be brief.", HELLO) == ()


async def test_a_pin_may_be_spelled_as_the_reply_header_spells_it(api):
    await api.chat(headers={"x-gearshift-variant": "r%C3%A1pido"})
    assert api.runtime.job.pin == "rápido"


async def test_an_unknown_priority_is_refused(api):
    response = await api.chat(headers={"x-gearshift-priority": "urgent"})
    assert refused_field(response) == "x-gearshift-priority"


async def test_a_model_of_another_task_points_to_its_route(api):
    response = await api.chat(model="emb")
    assert refused_field(response) == "model"
    assert "/v1/embeddings" in response.text


async def test_the_job_has_the_keys_name_and_the_requests_size(api):
    api.runtime.configure(api_keys=[{"key": "secret", "name": "ana"}])
    response = await api.chat(headers={"authorization": "Bearer secret"})
    assert api.runtime.job.client == "ana"
    assert api.runtime.job.size_bytes == len(response.request.content)


async def test_refusals_are_published_without_the_clients_text(api):
    await api.chat(model="anything", headers={"x-request-id": "a"})
    await api.chat(temperature=9, headers={"x-request-id": "b"})
    assert api.runtime.entries == [
        Served(id="a", model="", outcome="model_not_found"),
        Served(id="b", model="m", outcome="invalid_request"),
    ]
