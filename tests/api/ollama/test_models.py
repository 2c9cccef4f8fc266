import json

from tests.support.gateway import sim_variant

KEYS = [{"key": "admin-key", "admin": True}, {"key": "held-key", "models": ["brief"]}]


def test_ps_gives_what_each_model_holds_of_the_gpu_under_a_name_that_the_key_has(serve):
    models = {
        name: {"variants": {"v": sim_variant(device="gpu0", memory="4GiB", context=4096)}}
        for name in ("m", "other", "unused")
    }
    models["m"] |= {"system": "Be kind.", "presets": {"brief": {"system": "Be brief."}}}
    devices = {"gpu0": {"memory": "24GiB"}}
    config = {"server": {"api_keys": KEYS}, "devices": devices, "models": models}
    gateway = serve(config, key="admin-key")
    held = {"authorization": "Bearer held-key"}
    for name in ("m", "other"):
        gateway.http.post("/api/generate", json={"model": name}).raise_for_status()

    def loaded(headers=None):
        listed = gateway.http.get("/api/ps", headers=headers).json()["models"]
        return {m["name"]: (m["size"], m["size_vram"], m["context_length"]) for m in listed}

    on_the_gpu = (4 * 2**30, 4 * 2**30, 4096)
    assert loaded() == {"m:latest": on_the_gpu, "other:latest": on_the_gpu}
    assert loaded(held) == {"brief:latest": on_the_gpu}
    shown = gateway.http.post("/api/show", json={"model": "brief:latest"}, headers=held).json()
    assert shown["system"] == "Be brief."


def test_an_answer_that_fails_over_is_one_stream_with_one_end(serve):
    variants = {name: sim_variant(name, preload=True) for name in ("a", "b")}
    variants["b"]["role"] = "fallback"
    gateway = serve({"models": {"m": {"variants": variants}}})
    gateway.wait_until_ready("a", "b")

    asked = {"model": "m", "prompt": "[die:a@3]", "options": {"num_predict": 6}}
    lines = gateway.http.post("/api/generate", json=asked).text.splitlines()

    *pieces, last = map(json.loads, lines)
    assert "".join(piece["response"] for piece in pieces) == " w0 w1 w2 w3 w4 w5"
    assert (last["done"], last["eval_count"]) == (True, 6)
    assert not any(piece["done"] for piece in pieces)
