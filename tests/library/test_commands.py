import io
import json
import os
import re
import socket
import subprocess
from dataclasses import replace

import psutil
import pytest

from engines.weights.reference import Reference
from gateway.cli import app
from gateway.cli.chat import Chat
from gateway.cli.forms import original_of
from gateway.cli.list import list_models
from gateway.cli.pull import pull
from gateway.cli.rm import rm
from gateway.cli.run import run
from gateway.cli.show import show
from gateway.config.errors import ConfigError
from gateway.errors import GatewayError
from gateway.library.pull import sources_of
from tests.support import made_up, real
from tests.support.gateway import GEARSHIFT, alive, eventually, one_model, sim_variant, words
from tests.support.library import files_of, in_ollama_store, library_of, tiny
from tests.support.made_up import LLAMA_8B, TINY

REPO = "acme/tiny-GGUF"


def listed(capsys, **options):
    capsys.readouterr()
    list_models(json=True, **options)
    return {model["name"]: model for model in json.loads(capsys.readouterr().out)["models"]}


def test_weights_are_pulled_under_their_own_names_unless_given_one(hub, capsys):
    pull(f"hf.co/{REPO}:q8_0", f"{REPO}:Q4_K_M")
    assert "VARIANT" in capsys.readouterr().out
    pull(REPO, f"{REPO}:Q8_0", name="both")
    pull("both")
    assert "both is up to date." in capsys.readouterr().out

    models = listed(capsys)
    assert list(models) == [f"{REPO}:Q4_K_M", f"{REPO}:Q8_0", "both"]
    assert [form["precision"] for form in models["both"]["forms"]] == ["Q4_K_M", "Q8_0"]
    assert (models["both"]["engines"], models["both"]["fits"]) == (["llamacpp"], True)

    rm("both", f"hf.co/{REPO}:q8_0")
    assert list(listed(capsys)) == [f"{REPO}:Q4_K_M"]


def test_latest_may_follow_a_name_and_a_second_form_is_announced(hub, capsys):
    pull(f"{REPO}:Q4_K_M", name="tiny:latest")
    pull(f"{REPO}:Q8_0", name="tiny")
    assert "tiny now has 2 forms" in capsys.readouterr().err
    pull("tiny:latest")
    assert "tiny is up to date." in capsys.readouterr().out

    rm("tiny:latest")
    assert not library_of().models


def test_one_failure_does_not_stop_the_other_pulls(hub, capsys):
    with pytest.raises(SystemExit):
        pull("acme/typo", REPO)
    assert "acme/typo is neither" in capsys.readouterr().err
    assert list(library_of().models) == [REPO] and not library_of().unfinished


def test_a_name_in_ollamas_registry_is_explained():
    with pytest.raises(GatewayError, match="Ollama's registry"):
        pull("llama3.2:3b")


def test_a_file_does_not_join_its_namesake_unasked(tmp_path):
    pull(str(tiny(tmp_path / "a" / "tiny.gguf")))
    with pytest.raises(ConfigError, match="another name"):
        pull(str(tiny(tmp_path / "b" / "tiny.gguf")))


def test_a_folders_models_are_listed_and_shown_but_not_removed(tmp_path, capsys):
    folder = tmp_path / "models"
    made_up.gguf(huge := folder / "huge.gguf", replace(LLAMA_8B, layers=900, vocabulary=64), "F16")
    (folder / "broken.gguf").write_text("no")
    weights = tiny(tmp_path / "x.gguf")
    in_ollama_store(
        folder / "o", "registry.ollama.ai/library/t/latest", model=weights, system="[b]"
    )
    (config := tmp_path / "c.yaml").write_text("library: true\ndevices: {host: {memory: 8GiB}}")

    list_models(models_dir=[folder], config=config)
    out, err = capsys.readouterr()
    assert re.search(r"huge +F16 +llamacpp +folder +[\d.]+ GiB +no ", out)
    assert re.search(r"t:latest +Q4_K_M +llamacpp +ollama .* yes ", out)
    assert "broken.gguf" in err

    show("t", models_dir=[folder])
    assert re.search(r"system +\[b\]", capsys.readouterr().out)

    with pytest.raises(SystemExit):
        rm("huge", models_dir=[folder])
    assert f"Delete {huge} yourself" in capsys.readouterr().err and huge.exists()


def test_an_empty_library_says_where_there_are_models(hub, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    tiny(tmp_path / ".lmstudio/models/acme/t/t.gguf")
    (tmp_path / ".ollama/models").mkdir(parents=True)

    list_models()

    out = capsys.readouterr().out
    assert f"--models-dir {tmp_path}/.lmstudio/models    # LM Studio: 1 model" in out
    assert "gearshift pull" in out and f"{tmp_path}/.ollama" not in out


@pytest.fixture
def published(hub, tmp_path):
    """A base model whose quantisations are tagged as the hub tags them."""

    def publish(repo, files, *tags, revision="main"):
        hub.publish(repo, files, revision)
        hub.tags[repo] = [*tags, "base_model:quantized:acme/tiny"]

    def folder(form):
        return files_of(made_up.folder(tmp_path / form, TINY, form))

    hub.publish("acme/tiny", folder("bf16"))
    ggufs = hub.commits[hub.revisions[REPO]["main"]]
    huge = made_up.write_gguf(tmp_path / "huge.gguf", {}, {"t": ((2**40,), "F32")})
    publish(REPO, {**ggufs, "tiny-F32.gguf": huge}, "gguf")
    publish("bob/tiny-GGUF", ggufs, "gguf")
    publish("bob/draft-GGUF", {"d-Q8_0.gguf": tiny(tmp_path / "d", model=replace(TINY, layers=1))})
    publish("cy/tiny-AWQ", folder("awq"), "awq")
    publish("cy/tiny-mlx", folder("gptq"), "mlx")
    publish("di/tiny-exl2", {"README.md": b""})
    publish("di/tiny-exl2", folder("exl2"), revision="4.0bpw")


def offered(capsys):
    rows = re.findall(r"^(\d+) .* (\w+) +(\2/\S+) +[\d.]+ \w+", capsys.readouterr().out, re.M)
    return {source: number for number, _, source in rows}


def test_forms_that_suit_the_card_are_listed_and_the_picks_are_one_model(
    published, capsys, monkeypatch
):
    monkeypatch.setattr("sys.stdin", io.StringIO(""))
    pull("acme/tiny", forms=True, vram=["0"])
    assert list(offered(capsys)) == [f"{REPO}:Q4_K_M", f"{REPO}:Q8_0", "bob/tiny-GGUF:Q4_K_M"]

    pull("bob/tiny-GGUF", forms=True, vram=["24GiB"])
    numbers = offered(capsys)
    assert list(numbers)[3:] == ["cy/tiny-AWQ", "di/tiny-exl2@4.0bpw"]
    assert not library_of().models

    picks = [f"{REPO}:Q8_0", "cy/tiny-AWQ", "di/tiny-exl2@4.0bpw"]
    monkeypatch.setattr("sys.stdin", io.StringIO(", ".join(map(numbers.get, picks))))
    pull("acme/tiny", forms=True, vram=["24GiB"])
    assert sources_of("acme/tiny") == picks
    variants = library_of().models["acme/tiny"].config.variants
    assert list(variants) == ["llamacpp", "vllm", "exllamav2"]

    monkeypatch.setattr("sys.stdin", io.StringIO("1 9"))
    with pytest.raises(ConfigError, match="`9` is not a number from 1 to 5"):
        pull("acme/tiny", forms=True, vram=["24GiB"])


def test_a_fine_tune_is_not_taken_for_a_quantisation_of_its_base(published, hub):
    hub.tags["acme/tiny"] = ["onnx", "base_model:quantized:acme/untuned"]
    for named in ("acme/tiny", "acme/tiny:Q4_K_M", "cy/tiny-AWQ", "di/tiny-exl2", REPO):
        assert original_of(Reference.parse(named)) == "acme/tiny"


def gearshift(*arguments, stdin=""):
    done = subprocess.run([*GEARSHIFT, *arguments], input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def no_server(monkeypatch):
    """`GEARSHIFT_URL` names a port of ours at which nothing listens."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("GEARSHIFT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        yield


def test_run_asks_the_running_server_its_prompt_and_standard_input(serve, monkeypatch, capsys):
    keys = {"api_keys": [{"key": "a-key", "admin": True}]}
    gateway = serve(one_model(server=keys, sim=sim_variant()), key="a-key")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9 " * 500)))

    run("M:latest", "Sum", "up", url=gateway.url, key="a-key")

    assert capsys.readouterr().out.startswith(words(3))
    eventually(lambda: gateway.status()["keys"][0]["prompt_tokens"] > 400, 5)
    with pytest.raises(GatewayError, match="GEARSHIFT_KEY"):
        run("m", "Hi", url=gateway.url)
    with pytest.raises(GatewayError, match="There is no model `other`"):
        run("other", "Hi", url=gateway.url, key="a-key")


def test_ollamas_commands_in_a_chat_are_not_sent_to_the_model(monkeypatch, capsys):
    asked = []
    monkeypatch.setattr("sys.stdin", io.StringIO("/set verbose\n/settle this\n/bye\nHi\n"))
    monkeypatch.setattr(Chat, "ask", lambda self, prompt: asked.append(prompt))

    Chat(None, "m", None).converse()

    assert asked == ["/settle this"] and capsys.readouterr().err.count("/clear forgets") == 2


def test_a_prompt_may_begin_with_hyphens_but_an_unknown_option_is_refused():
    _, bound, _ = app.parse_args(["run", "m", "--- a/file.py", "- this?", "--system", "Be brief."])
    assert (bound.args[1:], bound.kwargs) == (("--- a/file.py", "- this?"), {"system": "Be brief."})
    with pytest.raises(ConfigError, match="no option --verbose"):
        run("m", "Hi", "--verbose")


def test_running_a_damaged_model_gives_the_cause(tmp_path, no_server, monkeypatch):
    os.truncate(tiny(tmp_path / "models" / "half.gguf"), 3000)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hi")))
    options = {"models_dir": [tmp_path / "models"], "url": os.environ["GEARSHIFT_URL"]}

    with pytest.raises(ConfigError, match="cut off"):
        run("Half", **options)
    with pytest.raises(ConfigError, match="There is no model"):
        run("hal", "Hi", **options)
    with pytest.raises(ConfigError, match="cut off"):
        show("half", models_dir=options["models_dir"])


def test_a_closed_pipe_ends_a_command_quietly():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*GEARSHIFT, "schema"], **pipes) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@pytest.mark.full
def test_a_killed_run_leaves_no_server(no_server):
    command = [*GEARSHIFT, "run", real.smol_gguf(), "Write a long story."]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        assert process.stdout.read(1)
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    assert len(descendants) >= 2
    eventually(lambda: not any(map(alive, descendants)), 20)


@pytest.mark.full
def test_a_real_model_is_pulled_quantised_run_and_removed(no_server, cache, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hf"))
    name = f"{real.SMOL}:Q4_K_M"
    gearshift("pull", name)

    [model] = json.loads(gearshift("list", "--json"))["models"]
    [made] = cache.glob("converted/*/*.gguf")
    [form] = model["forms"]
    assert (model["name"], model["fits"], form["precision"]) == (name, True, "Q4_K_M")
    assert library_of(made.parent).models and 0.95 < form["size_bytes"] / made.stat().st_size < 1.1
    assert gearshift("run", name, "Name the capital of this country:", stdin="France").strip()

    assert "freed" in gearshift("rm", name)
    assert not [*cache.glob("converted/[!.]*"), *(tmp_path / "hf").glob("models--*")]
