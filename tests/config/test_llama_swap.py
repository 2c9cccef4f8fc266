import os
import subprocess

import pytest
import yaml

from gateway.api.defaults import with_checked_defaults
from gateway.config.errors import ConfigError
from gateway.config.llama_swap.convert import Conversion
from gateway.config.load import load_config
from tests.support import real
from tests.support.gateway import GEARSHIFT


@pytest.fixture
def convert(tmp_path, monkeypatch):
    """Gives the configuration as it reads back, and the notes."""
    monkeypatch.setenv("SECRET", "s3cret")

    def convert(text, gpus=()):
        (tmp_path / "swap.yaml").write_text(text if isinstance(text, str) else yaml.dump(text))
        conversion = Conversion([tmp_path / "swap.yaml"], gpus, with_checked_defaults)
        (tmp_path / "g.yaml").write_text(conversion.text())
        assert "s3cret" not in conversion.text()
        return with_checked_defaults(load_config(tmp_path / "g.yaml")), "\n".join(conversion.notes)

    return convert


def one(convert, cmd="llama-server --port ${PORT}", gpus=(), **keys):
    config, notes = convert({"models": {"m": {"cmd": cmd, **keys}}}, gpus)
    return config.models["m"], config.models["m"].variants["command"], notes


def test_macros_comments_and_continuation_lines_give_the_words_that_llama_swap_would(convert):
    config, notes = convert("""
macros:
  size: 4096
  flash: on
  server: >
    /opt/llama-server --port ${PORT} -c ${size}
models:
  3.10:
    macros: {size: 8192}
    cmd: |
      # ${server} is defined above
      ${server} \\
        -fa ${flash} --alias ${MODEL_ID}
        # --mlock
        -m "/my models/a#1.gguf" --api-key ${env.SECRET}
        --chat-template-kwargs '{"a": "${b:-c}"}' && ~/x
""")
    variant = config.models["3.10"].variants["command"]
    assert variant.command == (
        *("/opt/llama-server", "--port", "{port}", "-c", "8192", "-fa", "on", "--alias", "3.10"),
        *("-m", "/my models/a#1.gguf", "--api-key", "s3cret"),
        *("--chat-template-kwargs", '{"a": "${b:-c}"}', "&&", "~/x"),
    )
    assert (variant.api_key, variant.idle_timeout, notes) == ("s3cret", "never", "")


@pytest.mark.parametrize(
    ("cmd", "words"),
    [
        ("s -c 8080 --port 8080", "s -c 8080 --port {port}"),
        ("s --port=8080", "s --port={port}"),
        ("docker run -p 8080:8080 i --port 8080", "docker run -p {port}:8080 i --port 8080"),
        ("docker run -p 127.0.0.1:8080:80 i", "docker run -p 127.0.0.1:{port}:80 i"),
        ("sh -c 's --port 8080'", "sh -c s --port {port}"),
        ("s --listen 0.0.0.0:8080", "s --listen 0.0.0.0:{port}"),
        ("llama-server -c 8080", "llama-server -c 8080 --port {port}"),
    ],
)
def test_a_fixed_port_becomes_any_port(convert, cmd, words):
    assert " ".join(one(convert, cmd, proxy="http://localhost:8080")[1].command) == words


def test_a_models_keys_are_carried_over(convert):
    model, variant, notes = one(
        convert,
        "docker run --name ${MODEL_ID} -p ${PORT}:80 image --embeddings -np 4",
        gpus=["gpu0", "gpu1", "gpu2"],
        cmdStop="docker stop ${MODEL_ID}",
        env=["CUDA_VISIBLE_DEVICES=1,2", "A=b=c"],
        ttl=90,
        aliases=["other"],
        useModelName="theirs",
    )
    assert (model.task, model.aliases, notes) == ("embedding", ("other",), "")
    assert (variant.stop_command, variant.device) == (("docker", "stop", "m"), ("gpu1", "gpu2"))
    assert (variant.idle_timeout, variant.slots, variant.remote_model) == (90, 4, "theirs")
    assert variant.env == {"CUDA_VISIBLE_DEVICES": "1,2", "A": "b=c"}


def test_a_server_that_saw_every_gpu_still_does(convert):
    assert one(convert, gpus=["gpu0", "gpu1"])[1].device == ("gpu0", "gpu1")
    assert one(convert, gpus=["gpu0"], env=["CUDA_VISIBLE_DEVICES="])[1].device == ("host",)


def test_sampling_flags_and_filters_become_defaults_and_presets(convert):
    by_id = {"${MODEL_ID}": {"seed": 1}, "${MODEL_ID}:think": {"chat_template_kwargs.x": True}}
    model, _, notes = one(
        convert,
        "llama-server --port ${PORT} --temp 0.6 --top-k 20",
        filters={"setParams": {"top_k": 5, "stop": ["5"], "top_p": 7}, "setParamsByID": by_id},
    )
    assert model.defaults == {"temperature": 0.6, "top_k": 5, "stop": ["5"], "seed": 1}
    assert model.presets["m:think"].defaults == {"chat_template_kwargs": {"x": True}, "seed": None}
    assert "m: the parameter top_p: Expected" in notes and "a request's own values win" in notes


def test_the_rest_of_the_file_is_carried_over_or_named(convert):
    config, notes = convert("""
healthCheckTimeout: 900
logLevel: warn
globalTTL: 60
captureBuffer: 5
apiKeys: ["${env.SECRET}"]
hooks: {on_startup: {preload: [short]}}
groups: {g: {members: [m]}}
selectors: {best: {strategy: pin, targets: [m, far]}}
peers: {p: {proxy: "http://127.0.0.1:9/api", apiKey: k, models: [m, far]}}
models:
  m: {cmd: "s ${PORT}", aliases: [short], unlisted: true, checkEndpoint: /up}
  voice: {cmd: "whisper-server --port ${PORT}", name: Voice}
  lost: {cmd: "s ${nothing}"}
  portless: {cmd: s}
  odd: [a]
""")
    variant, peer = (
        config.models["m"].variants["command"],
        config.models["p/far"].variants["openai"],
    )
    assert config.names == {
        "m": "m",
        "short": "m",
        "best": "m",
        "p/m": "p/m",
        "p/far": "p/far",
        "far": "p/far",
    }
    assert (variant.preload, variant.idle_timeout, config.limits.start_timeout) == (True, 60, 900)
    assert (peer.url, peer.remote_model, peer.api_key) == ("http://127.0.0.1:9/api/v1", "far", "k")
    assert (config.server.port, config.server.api_keys[0].key) == (8080, "s3cret")
    left_out = [line.partition(":")[0] for line in notes.splitlines() if "LEFT OUT" in line]
    assert left_out == ["voice", "lost", "portless", "odd"]
    assert all(word in notes for word in ("`groups`", "`captureBuffer`", "`unlisted`", "/up"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("logLevel: info", "it has no `models`"),
        ("- a", "should be a set of"),
        ("models: {m: {cmd: a}\n", "swap.yaml:2: not valid YAML"),
        ("models: {m: {cmd: 'C:\\llama-server.exe ${PORT}'}}", "for Windows"),
        (
            "models: {m: {cmd: '${m40}'}}\nmacros:\n  m0: x\n"
            + "".join(f"  m{n + 1}: ${{m{n}}}${{m{n}}}\n" for n in range(40)),
            "expand to over 1 MiB",
        ),
    ],
    ids=["no models", "a list", "not yaml", "windows", "exponential"],
)
def test_what_cannot_be_imported_says_why(convert, text, message):
    with pytest.raises(ConfigError, match=message):
        convert(text)


def test_what_it_prints_passes_check_and_serves(serve, tmp_path):
    (tmp_path / "swap.yaml").write_text(f"""
macros: {{server: "{real.llama_server()} --port ${{PORT}} --threads 1"}}
groups: {{all: {{members: [chat, vectors]}}}}
models:
  chat: {{cmd: "${{server}} -m {real.smol_gguf()} -c 512 --temp 0", aliases: [gpt-4o]}}
  vectors: {{cmd: "${{server}} -m {real.minilm_gguf()} --embeddings"}}
""")

    def gearshift(*words):
        env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        return subprocess.run(
            [*GEARSHIFT, *words], cwd=tmp_path, env=env, capture_output=True, text=True, check=True
        )

    imported = gearshift("import", "llama-swap", "swap.yaml")
    assert "`groups` is not carried over" in imported.stderr
    (tmp_path / "imported.yaml").write_text(imported.stdout.replace("port: 8080", "port: 0"))
    assert "No problems." in gearshift("check", "--config", "imported.yaml").stdout
    gateway = serve(args=["--config", "imported.yaml"])
    reply = gateway.chat("What is the capital of France?", model="gpt-4o", max_tokens=8).json()
    assert "Paris" in reply["choices"][0]["message"]["content"]
    assert (
        len(gateway.openai.embeddings.create(model="vectors", input="a").data[0].embedding) == 384
    )
