"""A real Open WebUI whose only connection is an Ollama one, driven by its own API."""

import json

import httpx
import pytest

from tests.support import tools
from tests.support.ollama import gateway_like_ollama
from tests.support.open_webui import running_open_webui

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]

ACCOUNT = {"name": "Test", "email": "test@example.org", "password": "only-for-this-test"}
AS_OLLAMA = {
    "ENABLE_OPENAI_API": "false",
    "ENABLE_OLLAMA_API": "true",
    "OLLAMA_BASE_URL": "http://gateway:8000",
}


def test_it_lists_chats_shows_what_is_loaded_and_unloads(tmp_path):
    service = tools.compose_config(tools.new_secrets(tmp_path))["services"]["open-webui"]
    service["environment"] |= AS_OLLAMA
    with (
        gateway_like_ollama(tmp_path, 512) as gateway,
        running_open_webui(tmp_path / "ui", service, gateway.url, task_params={}) as url,
        httpx.Client(base_url=url, timeout=280, trust_env=False) as ui,
    ):
        token = ui.post("/api/v1/auths/signup", json=ACCOUNT).json()["token"]
        ui.headers["authorization"] = f"Bearer {token}"

        def smol():
            models = ui.get("/api/models", params={"refresh": True}).json()["data"]
            return next(model["ollama"] for model in models if model["id"] == "smol:latest")

        assert ui.get("/ollama/api/version").json() == {"version": "0.24.0"}
        assert smol()["details"]["parameter_size"] == "134.52M"

        question = {"role": "user", "content": "What is the capital of France?"}
        params = {"temperature": 0, "max_tokens": 12, "num_ctx": 2048, "keep_alive": "-1"}
        chat = {"model": "smol:latest", "messages": [question], "params": params, "stream": True}
        lines = ui.post("/api/chat/completions", json=chat).raise_for_status().text.splitlines()
        chunks = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        assert "Paris" in "".join(c["choices"][0]["delta"].get("content", "") for c in chunks)
        assert chunks[-1]["usage"]["response_token/s"] > 0
        assert smol()["expires_at"] > 2**32

        ui.post("/api/models/unload", json={"model": "smol:latest"}).raise_for_status()
        assert gateway.variant("chat")["state"] == "stopped"
