"""One person at a real Open WebUI, through the gateway, to a real llama.cpp."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support import real, tools
from tests.support.browser import browser_page
from tests.support.gateway import eventually, running_gateway, sim_events, sim_variant
from tests.support.open_webui import running_open_webui

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]

PREFILL_SECONDS = 900  # 7,000 tokens of tools, on one busy core
QUESTION = "What is the capital of France?"
# Unaided, a 135M model does not write the JSON that Open WebUI reads a title from.
TITLE = {"type": "string", "pattern": "^About [a-z]{3,12}$"}
SCHEMA = {"properties": {"title": TITLE}, "required": ["title"], "additionalProperties": False}
TASK_PARAMS = {
    "max_tokens": 64,
    "response_format": {"type": "json_schema", "json_schema": {"name": "t", "schema": SCHEMA}},
}


def configuration(key, events, **defaults):
    lean = real.llamacpp_variant(
        chat_template=str(real.tool_template()), context=8192, preload=True, speed={1: 30, 2: 30}
    )
    # Far better for two users, so it would start if titles and tags were taken for a second one.
    batch = sim_variant("batch", {"events": events}, speed={1: 0.01, 2: 1000}, start_time="1s")
    return {
        "server": {"api_keys": [{"key": key, "admin": True}], "log_format": "json"},
        "models": {
            "smol": {
                "defaults": {"temperature": 0, **defaults},
                "variants": {"lean": lean, "batch": batch},
            }
        },
    }


def chats(gateway):
    """The requests that have ended, leaving out side tasks."""
    lines = gateway.log().split("\n")[:-1]
    entries = [json.loads(line) for line in lines if line.startswith("{")]
    requests = [entry for entry in entries if entry.get("type") == "request"]
    return [each for each in requests if (each["reason"] or {}).get("why") != "side_task"]


def sign_up(page, url):
    account = {"name": "Test", "email": "test@example.org", "password": "only-for-this-test"}
    token = page.request.post(f"{url}/api/v1/auths/signup", data=account).json()["token"]
    page.add_init_script(f"localStorage.token = {json.dumps(token)}")
    page.goto(url)
    page.get_by_role("button", name="Okay, Let's Go!").click()  # the release notes


def say(page, text):
    page.locator("#chat-input").fill(text)
    page.locator("#send-message-button").click()


def test_one_user_chats_gets_a_title_and_stops_an_answer_on_one_engine(tmp_path):
    service = tools.compose_config(tools.new_secrets(tmp_path))["services"]["open-webui"]
    key, events = service["environment"]["OPENAI_API_KEY"], tmp_path / "events"
    with (
        running_gateway(tmp_path, configuration(key, events, max_tokens=24), key=key) as gateway,
        running_open_webui(tmp_path / "ui", service, gateway.url, task_params=TASK_PARAMS) as url,
        browser_page() as page,
    ):
        gateway.wait_until_ready("lean")
        sign_up(page, url)
        expect(page.get_by_role("button", name=re.compile("Selected model: smol"))).to_be_visible()
        answers = page.locator("#response-content-container")
        stop = page.get_by_role("button", name="Stop", exact=True)

        say(page, QUESTION)
        [chat] = eventually(lambda: chats(gateway), PREFILL_SECONDS)
        assert (chat["outcome"], chat["variant"], chat["tools_dropped"]) == ("ok", "lean", False)
        assert chat["prompt_tokens"] > 5000  # the tools reached the model
        expect(answers).to_contain_text("Paris")
        expect(page).to_have_title(re.compile("^About [a-z]+"))
        # The title, the chat, then follow-up questions and tags.
        eventually(lambda: gateway.metric("gearshift_requests_total", outcome="ok") == 4, 300)

        endless = configuration(key, events, ignore_eos=True)
        gateway.config_file.write_text(json.dumps(endless))
        gateway.http.post("/admin/reload").raise_for_status()
        say(page, "Tell me a long story.")
        expect(answers.nth(1)).to_contain_text(
            re.compile(r"(\w+\W+){5}"), timeout=PREFILL_SECONDS * 1000
        )
        assert len(chats(gateway)) == 1  # so those words came while the answer was running
        stop.click()
        eventually(lambda: gateway.metric("gearshift_requests_total", outcome="cancelled") == 1)
        expect(stop).to_be_hidden()

        assert gateway.metric("gearshift_switches_total") == 0
        assert gateway.variant("batch")["state"] == "stopped"
        assert not sim_events(events, "start")
