"""A marker in prompts, schemas and answers reaches no log, however the engine fails."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import real
from tests.support.gateway import eventually, one_model
from tests.support.indiscreet_engine import WAYS, indiscreet_variant

MARKER = "Rumpelstiltskin"
TEMPLATE = (
    "{% for m in messages %}{% if 'object' in m.content %}{{ raise_exception(m.content) }}"
    "{% endif %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
)


def everything_kept(gateway, folder):
    """Each log and stored file, and what the admin routes show."""
    kept = {path: gateway.http.get(path).text for path in ("/admin/status", "/metrics")}
    with gateway.http.stream("GET", "/admin/events") as events:
        kept["/admin/events"] = next(line for line in events.iter_lines() if "data:" in line)
    gateway.stop()
    files = (file for file in folder.rglob("*") if file.is_file())
    return kept | {file.name: file.read_text(errors="replace") for file in files}


def schema(**keywords):
    value = {"type": "object", "properties": {MARKER: keywords}, "required": [MARKER]}
    return {"type": "json_schema", "json_schema": {"name": MARKER, "schema": value, "strict": True}}


def test_an_engine_that_quotes_everything_leaks_nothing(serve, tmp_path):
    models = {way: {"variants": {"v": indiscreet_variant()}} for way in WAYS}
    server, limits = {"log_level": "debug", "log_format": "json"}, {"stall_timeout": "2s"}
    gateway = serve({"server": server, "limits": limits, "models": models})

    def ask(way):
        return gateway.chat(f"{MARKER} fail:{way}", model=way, stream=True).text

    with ThreadPoolExecutor(len(WAYS)) as clients:
        replies = dict(zip(WAYS, clients.map(ask, WAYS), strict=True))

    assert all('"error"' in replies[way] for way in set(WAYS) - {"reason"}), replies
    assert MARKER in replies["status500"]  # Its own client is told everything.
    kept = everything_kept(gateway, tmp_path)
    assert [name for name, text in kept.items() if MARKER in text] == []
    assert "The engine answered 500" in kept["gateway.log"]
    assert "exited with status 1: KeyError" in kept["gateway.log"]


@pytest.mark.parametrize(
    "variant",
    [
        pytest.param(lambda: real.llamacpp_variant(args=["-t", "1", "--verbose"]), id="llamacpp"),
        pytest.param(
            lambda: real.llamacpp_variant(
                executable=str(real.native_llama_server()), args=["-t", "1", "--verbose"]
            ),
            id="tuned",
            marks=pytest.mark.full,
        ),
        pytest.param(real.vllm_variant, id="vllm", marks=pytest.mark.full),
    ],
)
def test_a_real_engines_errors_leak_nothing(serve, tmp_path, variant):
    (template := tmp_path / "template.jinja").write_text(TEMPLATE)
    settings = variant() | {"chat_template": str(template), "context": 256, "preload": True}
    gateway = serve(one_model(server={"log_level": "debug"}, v=settings))
    gateway.wait_until_ready("v")

    answer = gateway.chat(MARKER, response_format=schema(const=MARKER), max_tokens=40)
    assert MARKER in answer.json()["choices"][0]["message"]["content"]
    refused = [
        gateway.chat(f"I object to {MARKER}"),
        gateway.chat(f"{MARKER} " * 100),
        gateway.chat(MARKER, grammar=f'root ::= "{MARKER}" {MARKER}'),
        gateway.chat(MARKER, response_format=schema(type="string", pattern=f"^({MARKER}$")),
        gateway.chat(MARKER, response_format=schema(type=MARKER)),
    ]
    assert [reply.status_code for reply in refused] == [400] * len(refused)
    # An answer that is not UTF-8, a pattern that llama.cpp cannot compile, and fields of bad types.
    gateway.chat(MARKER, logit_bias={"113": 100}, max_tokens=3)
    gateway.chat(MARKER, response_format=schema(type="string", pattern=r"^\d\w$"), max_tokens=9)
    gateway.chat(MARKER, mirostat=MARKER, bad_words={MARKER: MARKER}, max_tokens=1)
    with gateway.stream(MARKER, max_tokens=200, extra_body={"ignore_eos": True}) as stream:
        next(stream)
        os.kill(gateway.variant("v")["pid"], signal.SIGKILL)
    eventually(lambda: "died" in gateway.log())

    kept = everything_kept(gateway, tmp_path)
    assert [name for name, text in kept.items() if MARKER in text] == []
    assert sum("GEARSHIFT_REDACT" in text for text in kept.values()) == 1  # The engine's log.
