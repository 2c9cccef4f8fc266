"""Files that change under a gateway, on real llama.cpp."""

import os
import shutil

import pytest

from tests.support import real
from tests.support.gateway import eventually, one_model


def put(path, content):
    """Replace a file as a download does, without touching the one that an engine has open."""
    (draft := path.with_name("draft")).write_bytes(content)
    draft.replace(path)


def retrained(gguf):
    """The same size and header, with the sign of one late weight flipped."""
    content = bytearray(gguf.read_bytes())
    content[-1] ^= 0x80
    return bytes(content)


def command(gateway, verb):
    return gateway.http.post(f"/admin/{verb}", json={"model": "m"})


@pytest.mark.full
def test_a_new_template_takes_effect_at_a_reload_or_start_and_is_announced(serve, tmp_path):
    def prompt_tokens():
        return gateway.chat(max_tokens=1).raise_for_status().json()["usage"]["prompt_tokens"]

    def template_of(words):
        put(template, b"{{ messages[0].content }}" + b" word" * words)

    template = tmp_path / "chat.jinja"
    template_of(1)
    gateway = serve(one_model(only=real.llamacpp_variant(chat_template=str(template))))
    short, pid = prompt_tokens(), gateway.variant("only")["pid"]
    command(gateway, "reload").raise_for_status()
    assert gateway.variant("only")["pid"] == pid

    template_of(2)
    eventually(lambda: "goes on with the files that it loaded" in gateway.log())
    assert prompt_tokens() == short
    command(gateway, "reload").raise_for_status()
    gateway.wait_until_ready("only")
    assert prompt_tokens() == short + 1

    command(gateway, "unload").raise_for_status()
    template_of(3)
    command(gateway, "load").raise_for_status()
    assert prompt_tokens() == short + 2
    assert gateway.log().count(f"planned afresh, after a change to {template}") == 2
    assert "failed" not in gateway.log()


def test_an_embedding_model_with_new_weights_waits_for_a_reload(serve, tmp_path):
    def embed():
        return gateway.http.post("/v1/embeddings", json={"model": "m", "input": "cat"})

    weights = shutil.copy(real.minilm_gguf(), tmp_path / "emb.gguf")
    config = one_model(only=real.llamacpp_variant(weights=str(weights), context=256))
    gateway = serve(config)
    old = embed().json()["data"]

    command(gateway, "unload").raise_for_status()
    weights.touch()
    assert embed().json()["data"] == old

    before = weights.stat()
    weights.write_bytes(retrained(weights))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert embed().json()["data"] == old
    command(gateway, "unload").raise_for_status()
    assert "reload (SIGHUP" in embed().json()["error"]["message"]

    gateway.stop()
    gateway = serve(config)
    assert embed().status_code == 503
    command(gateway, "reload").raise_for_status()
    assert embed().json()["data"] != old
    assert "rebuild its indexes" in gateway.log()

    put(weights, real.minilm_gguf().read_bytes())
    command(gateway, "reload").raise_for_status()
    assert embed().json()["data"] == old


@pytest.mark.full
def test_an_engine_whose_weights_are_overwritten_stops_until_they_are_whole(serve, tmp_path):
    weights = shutil.copy(real.smol_gguf(), tmp_path / "chat.gguf")
    gateway = serve(one_model(only=real.llamacpp_variant(weights=str(weights), preload=True)))
    gateway.wait_until_ready("only")

    os.truncate(weights, 50 << 20)
    assert "would stop working" in command(gateway, "reload").text
    eventually(lambda: not gateway.descendants())
    assert "cut off" in gateway.chat().json()["error"]["message"]

    shutil.copy(real.smol_gguf(), weights)
    eventually(lambda: gateway.chat(max_tokens=1).is_success)
