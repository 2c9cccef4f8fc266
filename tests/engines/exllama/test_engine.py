import json
import subprocess
import sys
from dataclasses import replace

import pytest

from engines.errors import BadSpec, BadWeights, Unavailable
from engines.exllama.engine import ExLlamaV2, ExLlamaV3
from engines.fit import NoFit
from engines.spec import Feature, Spec, Task
from tests.support import made_up
from tests.support.gateway import one_model, sim_variant
from tests.support.launching import budget
from tests.support.tiny_llama import TEMPLATE


def spec(weights=None, **settings):
    return Spec(model="m", variant="v", engine="exllamav2", weights=str(weights), **settings)


def weights(tmp_path, form):
    made_up.folder(tmp_path / form, made_up.TINY, form)
    return tmp_path / form


def own_python(tmp_path, **versions):
    """The settings of a variant whose Python has records of these packages."""
    for name, version in {"torch": "2.8.0", "tokenizers": "0.22", **versions}.items():
        record = tmp_path / "site" / f"{name}-{version}.dist-info"
        record.mkdir(parents=True)
        (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    return {"executable": sys.executable, "env": {"PYTHONPATH": str(tmp_path / "site")}}


def test_loading_the_adapters_imports_nothing_heavy():
    source = "import sys, engines.exllama.engine, engines.llamacpp.in_process; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", source], text=True).split()
    assert not {"jinja2", "llguidance", "numpy", "llama_cpp", "torch"} & set(modules)


@pytest.mark.parametrize(
    ("engine", "reads", "refuses", "instead"),
    [
        (ExLlamaV2(), "exl2", "exl3", "exllamav3"),
        (ExLlamaV2(), "gptq", "awq", "vllm"),
        (ExLlamaV3(), "exl3", "exl2", "exllamav2"),
    ],
)
def test_each_reads_its_own_formats_and_names_the_engine_for_others(
    tmp_path, engine, reads, refuses, instead
):
    good, bad = weights(tmp_path, reads), weights(tmp_path, refuses)
    assert engine.inspect(spec(good)).format in engine.traits.formats
    for wrong in (spec(bad), spec(good, draft=str(bad))):
        with pytest.raises(BadWeights, match=f"Use the engine {instead}"):
            engine.inspect(wrong)


def test_only_models_that_generate_are_taken(tmp_path):
    with pytest.raises(BadWeights, match="only generates text"):
        ExLlamaV2().inspect(spec(weights(tmp_path, "exl2"), task=Task.EMBEDDING))


@pytest.mark.parametrize(
    "settings",
    [{"kv_cache": "fp8"}, {"args": ("--socket", "x")}, {"args": ("--draft-tokens", "8")}],
)
def test_a_bad_setting_is_refused_with_the_choices(settings):
    with pytest.raises(BadSpec, match=r"fp16, q8, q6, q4|--tensor-parallel and --draft-tokens"):
        ExLlamaV2().validate(spec(**settings))


def test_tools_are_offered_only_with_a_template_whose_calls_can_be_read(tmp_path):
    engine, plain = ExLlamaV2(), spec(weights(tmp_path, "exl2"))
    (tmp_path / "tools.jinja").write_text(TEMPLATE, "utf-8-sig")
    with_tools = replace(plain, chat_template=str(tmp_path / "tools.jinja"))
    without, with_ = (engine.features(s, engine.inspect(s)) for s in (plain, with_tools))
    assert with_ - without == {Feature.TOOLS}
    assert Feature.VISION not in with_


@pytest.mark.parametrize(("flash", "slots"), [({}, 1), ({"flash_attn": "2.8.3"}, 4)])
def test_without_flash_attention_the_gateway_queues_in_the_workers_place(tmp_path, flash, slots):
    engine = ExLlamaV2()
    variant = spec(weights(tmp_path, "exl2"), **own_python(tmp_path, exllamav2="0.3.2", **flash))
    assert engine.probe(variant).startswith("exllamav2 0.3.2, torch 2.8.0")
    assert engine.fit(variant, engine.inspect(variant), budget(1)).slots == slots
    assert len(engine.advice(variant)) == (slots == 1)
    assert isinstance(engine.fit(variant, engine.inspect(variant), budget(0)), NoFit)


def test_the_gateways_search_path_does_not_reach_the_engine(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", own_python(tmp_path, exllamav2="0.3.2")["env"]["PYTHONPATH"])
    with pytest.raises(Unavailable, match="lacks exllamav2"):
        ExLlamaV2().probe(spec(executable=sys.executable))


def test_an_install_that_has_lost_its_gpu_is_unavailable(monkeypatch):
    monkeypatch.setattr("engines.installs.environment.installed", lambda _: sys.executable)
    monkeypatch.setattr("engines.exllama.engine.cuda_version", lambda: None)
    with pytest.raises(Unavailable, match="nvidia-smi"):
        ExLlamaV3().probe(spec())


def test_an_old_release_is_refused(tmp_path):
    with pytest.raises(Unavailable, match=r"exllamav3 0\.0\.43.* 1\.6\.5 or later"):
        ExLlamaV3().probe(spec(**own_python(tmp_path, exllamav3="0.0.43+cu128.torch2.8.0")))


def test_without_an_install_a_pin_is_refused_and_the_other_variant_serves(tmp_path, serve):
    solo = {"engine": "exllamav2", "weights": str(weights(tmp_path, "exl2"))}
    config = one_model(solo=solo, other=sim_variant())
    gateway = serve(config, env={"GEARSHIFT_CACHE_DIR": str(tmp_path / "empty")})
    error = json.loads(gateway.chat(pin="solo").text)["error"]
    assert error["code"] == "engine_unavailable"
    assert "gearshift install exllamav2" in error["message"]
    assert gateway.chat(max_tokens=1).headers["x-gearshift-variant"] == "other"
