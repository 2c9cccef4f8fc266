import gc

import anthropic.types
import openai
import pytest

from gateway.api.endpoint import RawRequest
from gateway.api.errors import STATUS
from gateway.errors import Code, GatewayError
from tests.support.scripted_app import HELLO, ROUTE, STOP

ROUTES = ["chat/completions", "completions", "embeddings", "rerank", "responses", "messages"]


@pytest.mark.parametrize("code", Code)
@pytest.mark.parametrize("stream", [False, True])
async def test_an_error_before_the_answer_has_its_status_in_both_dialects(api, code, stream):
    api.runtime.script = [GatewayError(code, "No.")]
    ours = await api.chat(stream=stream)
    theirs = await api.post("messages", messages=HELLO, max_tokens=1, stream=stream)
    assert ours.status_code == theirs.status_code == STATUS[code]
    assert ours.json()["error"]["code"] == code
    openai.types.ErrorObject.model_validate(ours.json()["error"])
    anthropic.types.ErrorResponse.model_validate(theirs.json())


@pytest.mark.parametrize(
    ("code", "seconds", "retry_after", "should_retry"),
    [
        (Code.QUEUE_FULL, 2.1, "3", None),
        (Code.QUEUE_FULL, None, "1", None),
        (Code.QUEUE_TIMEOUT, 900, "60", None),
        (Code.RATE_LIMIT_EXCEEDED, 30, "30", None),
        (Code.RATE_LIMIT_EXCEEDED, 900, "900", "false"),
        (Code.INSUFFICIENT_QUOTA, 900, "900", "false"),
        (Code.INSUFFICIENT_QUOTA, None, None, "false"),
        (Code.INSUFFICIENT_MEMORY, None, None, "false"),
        (Code.INVALID_REQUEST, None, None, None),
    ],
)
async def test_clients_are_told_when_to_try_again(api, code, seconds, retry_after, should_retry):
    api.runtime.script = [GatewayError(code, "No.", retry_seconds=seconds)]
    headers = (await api.chat()).headers
    assert headers.get("retry-after") == retry_after
    assert headers.get("x-should-retry") == should_retry


async def test_the_sdk_retries_what_may_pass_and_nothing_else(api):
    client = api.openai.with_options(max_retries=2)
    full = GatewayError(Code.QUEUE_FULL, "Full.", retry_seconds=0.1)
    api.runtime.script = lambda job: [full] if len(api.runtime.asked) == 1 else [ROUTE, STOP]
    await client.chat.completions.create(model="m", messages=HELLO)
    assert len(api.runtime.asked) == 2

    api.runtime.script = [GatewayError(Code.INSUFFICIENT_MEMORY, "It can never fit.")]
    with pytest.raises(openai.InternalServerError):
        await client.chat.completions.create(model="m", messages=HELLO)
    assert len(api.runtime.asked) == 3


async def test_an_overflow_has_the_words_that_anthropics_clients_look_for(api):
    api.runtime.script = [GatewayError(Code.CONTEXT_LENGTH_EXCEEDED, "9 tokens, not 8.")]
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long: 9 tokens"):
        await api.anthropic.messages.create(model="m", messages=HELLO, max_tokens=1)


async def test_a_message_with_bytes_that_are_not_text_can_still_be_sent(api):
    api.runtime.script = [GatewayError(Code.ENGINE_UNAVAILABLE, "/models/\udcff.gguf is gone")]
    assert (await api.chat()).json()["error"]["message"] == "/models/?.gguf is gone"


@pytest.mark.parametrize("route", ROUTES)
async def test_json_that_no_engine_could_read_is_a_400(api, route):
    for value in (rb'"\ud800"', b'"\xff"', b"NaN", b"1e999", b"9" * 5000, b"[" * 9999, b""):
        response = await api.http.post(f"/v1/{route}", content=b'{"model":"m","x":%b}' % value)
        assert response.status_code == 400, value[:20]


async def test_the_frameworks_errors_have_the_same_shape(api):
    missing = await api.http.post("/engine/tags")
    assert missing.json()["error"]["code"] == "not_found"
    assert "/v1" in missing.json()["error"]["message"]
    wrong = await api.http.get("/v1/messages")
    assert (wrong.status_code, wrong.headers["allow"]) == (405, "POST")
    assert wrong.json()["type"] == "error"
    assert (await api.http.get("/admin/log")).json()["error"]["param"] == "model"


async def test_a_bug_is_a_500_that_gives_nothing_away(api, caplog):
    api.runtime.script = [KeyError("secret")]
    response = await api.chat()
    assert (response.status_code, response.json()["error"]["code"]) == (500, "internal_error")
    assert "secret" not in response.text
    assert response.headers["x-request-id"] in caplog.text
    assert "KeyError" in caplog.text


def calls_alive():
    return sum(type(each) is RawRequest for each in gc.get_objects())


@pytest.mark.parametrize("fields", [{"temperature": 9}, {}, {"stream": True}, {"n": 2}])
async def test_a_refused_body_is_freed_without_the_collector(api, fields):
    api.runtime.script = lambda job: [GatewayError(Code.QUEUE_FULL, "No.")]
    gc.collect()
    gc.disable()
    try:
        before = calls_alive()
        assert (await api.chat(**fields)).status_code in (400, 429)
        assert calls_alive() == before
    finally:
        gc.enable()
