import base64
import struct
from dataclasses import replace

import pytest

from engines.llamacpp import projector
from engines.llamacpp.engine import LlamaCpp
from engines.progress import Progress
from engines.weights import locate
from tests.support import DEV_CACHE, made_up, real
from tests.support.gateway import one_model
from tests.support.launching import spec_of

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SEES = "{% if part.type == 'image' %}<image>{% endif %}"


def model(title=None, template=SEES, width=256):
    general = {"general.name": title, "tokenizer.chat_template": template}
    return lambda path: made_up.gguf(path, replace(made_up.TINY, width=width), "F16", general)


def eyes(title=None, width=256, kind="mmproj"):
    metadata = {"general.architecture": "clip", "general.type": kind, "general.name": title}
    metadata |= {"clip.has_vision_encoder": True}
    metadata["clip.vision.projection_dim"] = width if kind else 768
    return lambda path: made_up.write_gguf(path, metadata, {"mm.0.weight": ((64, width), "F16")})


def lay_out(folder, files):
    for name, write in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        write(folder / name)
    return folder / next(iter(files))


def found_for(weights, **settings):
    """The projector's name, and why there is none."""
    spec = spec_of({"engine": "llamacpp", "weights": str(weights), **settings})
    info, path = LlamaCpp().inspect(spec), projector.fetch(spec, Progress())
    assert info.vision == bool(path) and info.projector_bytes == (2 * 64 * 256 if path else 0)
    return path and path.name, info.vision_problem


@pytest.mark.parametrize(
    "files",
    [
        {"a.gguf": model(), "mmproj-F32.gguf": eyes(), "mmproj-model-f16.gguf": eyes()},
        {"a-Q4_K_M.gguf": model(template=""), "b.gguf": model(), "a.mmproj-Q8_0.gguf": eyes()},
        {"a.gguf": model("Owl 2B"), "b.gguf": model("Elk 2B"), "mmproj.gguf": eyes("owl-2b")},
        {"a.gguf": model("Owl 2B Chatty"), "mmproj.gguf": eyes("Owl 2B")},
        {"a.gguf": model("Owl 2B"), "b.gguf": model(template=""), "mmproj.gguf": eyes("Merged")},
        {"a.gguf": model(), "b.gguf": model(width=512), "mmproj.gguf": eyes()},
        {"a.gguf": model(), "mmproj-F16.gguf": eyes(width=512), "mmproj-F32.gguf": eyes()},
        {"llava.gguf": model(template=""), "mmproj-model-f16.gguf": eyes(kind=None)},
        {"Q4_K_M/a.gguf": model(), "mmproj-F16.gguf": eyes()},
    ],
)
def test_the_projector_that_belongs_to_a_gguf_is_used(tmp_path, files):
    assert found_for(lay_out(tmp_path, files)) == (list(files)[-1], None)


@pytest.mark.parametrize(
    ("files", "is_explained"),
    [
        ({"a.gguf": model(), "b.gguf": model(), "mmproj-b-F16.gguf": eyes()}, False),
        ({"a.gguf": model(), "a-vl.gguf": model(), "mmproj-a-vl.gguf": eyes()}, False),
        ({"a.gguf": model(), "mmproj.gguf": eyes(width=512)}, False),
        ({"a.gguf": model(template=""), "b.gguf": model(), "mmproj.gguf": eyes()}, False),
        ({"mine/a.gguf": model(), "mmproj.gguf": eyes()}, False),
        ({"a.gguf": model(), "b.gguf": model(), "mmproj.gguf": eyes()}, True),
        ({"vl.gguf": model("Owl VL 2B"), "mmproj.gguf": eyes("Elk VL 2B")}, True),
        ({"a.gguf": model(template=""), "mmproj.gguf": eyes()}, True),
        ({"a.gguf": model(), "mmproj-elk.gguf": eyes()}, True),
        ({"a.gguf": model(), "mmproj.gguf": lambda path: path.write_bytes(b"GGUF")}, True),
    ],
)
def test_one_that_may_be_another_models_is_not(tmp_path, files, is_explained):
    name, problem = found_for(lay_out(tmp_path, files))
    assert (name, "Name one that suits it as `mmproj`" in (problem or "")) == (None, is_explained)


@pytest.mark.parametrize("settings", [{"mmproj": "off"}, {"args": ["--no-mmproj"]}])
def test_it_can_be_turned_off(tmp_path, settings):
    weights = lay_out(tmp_path, {"a.gguf": model(), "mmproj.gguf": eyes()})
    assert found_for(weights, **settings) == (None, None)


def test_a_repositorys_projector_is_taken_at_its_word_and_then_works_offline(hub, tmp_path):
    files = {"a-Q4_K_M.gguf": model("Owl 2B", template=""), "mmproj-F16.gguf": eyes("Elk 2B")}
    lay_out(tmp_path, files)
    hub.publish("acme/a-GGUF", {name: tmp_path / name for name in files})
    locate("acme/a-GGUF").fetch(Progress())
    assert found_for("acme/a-GGUF") == ("mmproj-F16.gguf", None)
    hub.requests.clear()
    assert (found_for("acme/a-GGUF"), hub.requests) == (("mmproj-F16.gguf", None), [])


def question(red, green, blue, side=32):
    pixels = bytes([blue, green, red]) * side**2
    header = struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + len(pixels), 54, 40, side, side, 1, 24)
    url = "data:image/bmp;base64," + base64.b64encode(header + pixels).decode()
    return [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "What colour is this?"},
    ]


def assert_serves_only_text(gateway, cause):
    assert gateway.chat(max_tokens=1).is_success
    refusal = gateway.chat(question(255, 0, 0))
    assert (refusal.status_code, cause in refusal.text, cause in gateway.log()) == (400, True, True)


@pytest.mark.full
def test_a_projector_that_does_not_load_leaves_the_model_serving_text(serve, tmp_path):
    (weights := tmp_path / "smol.gguf").symlink_to(real.smol_gguf())
    eyes(width=576)(tmp_path / "mmproj-smol.gguf")
    gateway = serve(one_model(only=real.llamacpp_variant(weights=str(weights))))
    assert_serves_only_text(gateway, "This llama.cpp cannot load it")


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_a_projector_that_does_not_convert_leaves_the_model_serving_text(serve, tmp_path):
    (cache := tmp_path / "cache").mkdir()
    (cache / "engines").symlink_to(DEV_CACHE / "cache" / "engines")
    (folder := tmp_path / "vlm").mkdir()
    for file in locate(SMOL_VLM).fetch(Progress()).iterdir():
        if file.name != "preprocessor_config.json":
            (folder / file.name).symlink_to(file)
    gateway = serve(args=[str(folder), "--name", "m"], env={"GEARSHIFT_CACHE_DIR": str(cache)})
    assert_serves_only_text(gateway, "could not convert the vision projector")


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_a_model_straight_from_the_hub_names_a_colour(serve):
    gateway = serve(args=[SMOL_VLM, "--name", "m"])
    gateway.http.timeout = 1500  # It cuts any image into 17 tiles.
    reply = gateway.chat(question(0, 0, 255), max_tokens=12, temperature=0).raise_for_status()
    assert "blue" in reply.json()["choices"][0]["message"]["content"].lower()


def test_a_projector_that_is_found_or_replaced_is_noticed_and_orphans_no_profile(tmp_path):
    spec = spec_of({"engine": "llamacpp", "weights": str(lay_out(tmp_path, {"a.gguf": model()}))})
    alone = LlamaCpp().inspect(spec)
    lay_out(tmp_path, {"mmproj-F16.gguf": eyes()})
    found = LlamaCpp().inspect(spec)
    lay_out(tmp_path, {"mmproj-F16.gguf": eyes("retrained")})
    replaced = LlamaCpp().inspect(spec)
    assert alone != found != replaced
    assert alone.identity == found.identity == replaced.identity
