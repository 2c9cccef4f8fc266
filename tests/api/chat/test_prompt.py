"""No URL here is ever opened: the runtime is scripted."""

import msgspec
import pytest

from engines.spec import Feature
from gateway.api.chat.parts import Message
from gateway.api.chat.prompt import ChatPrompt
from tests.support.scripted_app import refused_field


def chat(part):
    return "chat/completions", {"messages": [{"role": "user", "content": [part]}]}


def messages(block):
    return "messages", {"messages": [{"role": "user", "content": [block]}], "max_tokens": 1}


def anthropic_image(url):
    return {"type": "image", "source": {"type": "url", "url": url}}


def responses(**item):
    return "responses", {"input": [item]}


PLACES = {
    "image": lambda url: chat({"type": "image_url", "image_url": {"url": url}}),
    "bare image": lambda url: chat({"type": "image_url", "image_url": url}),
    "video": lambda url: chat({"type": "video_url", "video_url": {"url": url}}),
    "audio": lambda url: chat({"type": "audio_url", "audio_url": {"url": url}}),
    "anthropic": lambda url: messages(anthropic_image(url)),
    "responses chat": lambda url: chat({"type": "input_image", "image_url": url}),
    "anthropic chat": lambda url: chat(anthropic_image(url)),
    "responses": lambda url: responses(
        role="user", content=[{"type": "input_image", "image_url": url}]
    ),
}
RESULTS = {
    "anthropic": lambda url: messages(
        {"type": "tool_result", "tool_use_id": "a", "content": [anthropic_image(url)]}
    ),
    "responses": lambda url: responses(
        type="function_call_output", call_id="a", output=[{"type": "input_image", "image_url": url}]
    ),
}
WEB = "http://127.0.0.1/cat.png"


@pytest.fixture(params=PLACES)
def send(request, api):
    async def send(url):
        path, fields = PLACES[request.param](url)
        return await api.post(path, **fields)

    return send


async def test_a_data_url_goes_to_a_variant_with_vision(api, send):
    await send("data:image/png;base64,AAAA")
    assert Feature.VISION in api.runtime.job.needs
    assert "data:image/png;base64,AAAA" in str(api.runtime.body["messages"])


async def test_a_web_url_needs_the_setting(api, send):
    refused = await send(WEB)
    assert refused_field(refused).endswith("url")
    assert "server.fetch_images" in refused.text
    api.runtime.configure(fetch_images=True)
    assert (await send(WEB)).status_code == 200


async def test_other_schemes_are_refused_whatever_the_setting(api, send):
    api.runtime.configure(fetch_images=True)
    for url in (
        "file:///tmp/cat.png",
        "FILE:cat.png",
        " file:cat.png",
        "ftp://localhost",
        "/a",
        "",
    ):
        assert refused_field(await send(url)).endswith("url")
    assert not api.runtime.asked


@pytest.mark.parametrize("dialect", RESULTS)
async def test_an_image_in_a_result_never_ends_the_conversation(api, dialect):
    async def send(url):
        path, fields = RESULTS[dialect](url)
        assert (await api.post(path, **fields)).status_code == 200
        return api.runtime.job, str(api.runtime.body["messages"])

    job, sent = await send("data:image/png;base64,AAAA")
    assert (job.needs, job.wants) == (set(), {Feature.VISION}) and "base64,AAAA" in sent
    for url in (WEB, "file:///tmp/cat.png"):
        job, sent = await send(url)
        assert job.outline.replaced == {"image"} and url not in sent


@pytest.mark.parametrize(
    "part",
    [
        {"image_url": WEB},
        {"type": "input_image", "image_url": WEB},
        {"type": "input_audio", "input_audio": {"data": WEB, "format": "wav"}},
        {"type": "file", "file": {"file_data": WEB}},
    ],
)
async def test_a_url_in_a_part_of_another_form_is_refused(api, part):
    path, fields = chat(part)
    assert refused_field(await api.post(path, **fields)).startswith("messages[0].content[0]")


@pytest.mark.parametrize(
    "part",
    [
        {"type": "text", "text": "Hi", "uuid": "1", "image_url": WEB},
        {"type": "image_url", "image_url": {"url": "data:,"}, "video_url": WEB},
        {"type": "input_audio", "input_audio": {"data": "AA", "format": "wav", "url": WEB}},
    ],
)
async def test_a_url_beside_a_good_part_never_reaches_the_engine(api, part):
    path, fields = chat(part)
    await api.post(path, **fields)
    assert WEB not in str(api.runtime.body)


@pytest.mark.parametrize("opening", [[], ["system"]], ids=["alone", "after the system prompt"])
def test_a_models_examples_come_before_the_chat(opening):
    prompt = ChatPrompt.of([Message(role, role) for role in [*opening, "user"]])

    longer = prompt.with_examples([Message("user", "2+2"), Message("assistant", "4")])

    texts = [message["content"] for message in msgspec.json.decode(longer.json)]
    assert texts == [*opening, "2+2", "4", "user"] and longer.tokens > prompt.tokens
