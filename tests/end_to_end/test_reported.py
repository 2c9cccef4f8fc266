"""Requests modelled on what users of similar servers have reported, on real engines.

In reported.jsonl, `first` is a request to send beforehand, and `check` is true of the right reply.
"""

import gzip
import json
import math
import re
from pathlib import Path

import pytest

from engines.progress import Progress
from engines.weights import locate
from tests.support import real
from tests.support.gateway import running_gateway

CASES = [
    json.loads(line) for line in Path(__file__).with_name("reported.jsonl").read_text().splitlines()
]
ENCODERS = {"embedding": real.MINILM, "rerank": real.RERANKER}
ENGINES = {
    "llamacpp": real.llamacpp_variant,
    "tuned": lambda **more: real.llamacpp_variant(
        executable=str(real.native_llama_server()), **more
    ),
    "vllm": real.vllm_variant,
}


def model_of(case):
    return case.get("template") or case["model"]


def settings_of(model):
    if model in ENCODERS:
        return {"weights": str(locate(ENCODERS[model]).fetch(Progress())), "context": 512}
    if model == "chat":
        return {}
    return {"chat_template": str(real.llamacpp_tree() / "models/templates" / model)}


@pytest.fixture(
    scope="module",
    params=[
        "llamacpp",
        *(pytest.param(name, marks=pytest.mark.full) for name in ("tuned", "vllm")),
    ],
)
def gateway(request, tmp_path_factory):
    variant = ENGINES[request.param]
    names = {model_of(case) for case in CASES}
    models = {name: {"variants": {"v": variant(**settings_of(name))}} for name in names}
    with running_gateway(tmp_path_factory.mktemp("reported"), {"models": models}) as gateway:
        yield gateway


def send(gateway, case, body, blanks):
    text = json.dumps({"model": model_of(case), **body}).replace("{600 words}", "word " * 600)
    for name, value in blanks.items():
        text = text.replace(f'"{{first.{name}}}"', json.dumps(value))
    content, headers = text.encode(), {"content-type": "application/json"}
    if case.get("gzip"):
        content, headers["content-encoding"] = gzip.compress(content), "gzip"
    return gateway.http.post(case["path"], content=content, headers=headers)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_a_reported_request_gets_its_right_result(gateway, case):
    first, blanks = None, {}
    if "first" in case:
        first = send(gateway, case, case["first"], {}).raise_for_status().json()
        if "{first.id}" in str(case["body"]):
            message = first["choices"][0]["message"]
            blanks = {"message": message, "id": message["tool_calls"][0]["id"]}

    reply = send(gateway, case, case["body"], blanks)

    found = reply.json() if "application/json" in reply.headers["content-type"] else {}
    facts = {"status": reply.status_code, "text": reply.text, "j": found, "first": first}
    facts["content"] = found["choices"][0]["message"]["content"] if "choices" in found else ""
    if first and "data" in found:
        vectors = (each["data"][0]["embedding"] for each in (first, found))
        facts["cosine"] = math.fsum(a * b for a, b in zip(*vectors, strict=True))
    assert eval(case["check"], {"json": json, "re": re}, facts), (case["right"], reply.text)
