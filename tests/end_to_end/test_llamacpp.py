"""`gearshift serve` as a new user runs it, on a real llama-server."""

import json
import os
import re
import subprocess

from tests.support import made_up
from tests.support.gateway import eventually, read_stream
from tests.support.real import smol_gguf
from tests.support.tools import common_tool

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"


def test_a_repository_is_served_under_its_name_with_no_network(serve):
    smol_gguf()  # the first start, which downloads, installs and converts
    gateway = serve(args=[REPOSITORY], env={"HF_ENDPOINT": "http://127.0.0.1:9"})
    gateway.wait_until_ready()
    sdk, fields = gateway.openai, {"model": REPOSITORY, "temperature": 0, "max_tokens": 24}

    assert [model.id for model in sdk.models.list()] == [REPOSITORY]
    answer = sdk.chat.completions.create(messages=[{"role": "user", "content": QUESTION}], **fields)
    assert "Paris" in answer.choices[0].message.content
    assert answer.system_fingerprint == "llamacpp"

    text, chunks = read_stream(gateway.stream(QUESTION, **fields))
    assert "Paris" in text
    assert chunks[-1].usage.prompt_tokens == answer.usage.prompt_tokens
    plain = gateway.http.post("/v1/completions", json={"prompt": "one, two, three,", **fields})
    assert "four" in plain.json()["choices"][0]["text"]
    assert gateway.metric("gearshift_requests_total", engine="llamacpp", outcome="ok") == 3


def test_of_several_forms_only_the_best_is_preloaded(serve, tmp_path):
    made_up.folder(tmp_path / "needs-a-gpu", made_up.TINY, "exl3")
    for name in ("a.gguf", "b.gguf"):
        (tmp_path / name).symlink_to(smol_gguf())
    gateway = serve(args=["needs-a-gpu", "a.gguf", "b.gguf"], env={"CUDA_VISIBLE_DEVICES": ""})
    gateway.wait_until_ready()

    assert gateway.variant("llamacpp")["state"] == "ready"
    assert gateway.variant("llamacpp-2")["state"] == "stopped"
    assert re.findall(r"(\S+) \(\w+\) is starting: (.*)", gateway.log()) == [
        ("llamacpp", "preloaded")
    ]


def test_the_request_that_it_prints_can_be_pasted(serve, tmp_path):
    (tmp_path / "it's smol.gguf").symlink_to(smol_gguf())
    gateway = serve(args=["it's smol.gguf"])
    command = eventually(lambda: re.search(r"curl .*\n.*", gateway.log()), 240)[0]

    env = os.environ | {"no_proxy": "127.0.0.1", "PATH": str(common_tool("curl").parent)}
    reply = json.loads(subprocess.run(command, shell=True, capture_output=True, env=env).stdout)
    assert reply["model"] == "it's smol"
    assert reply["choices"][0]["message"]["content"]
