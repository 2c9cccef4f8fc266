import codecs

import pytest

from gateway.config.errors import ConfigError
from gateway.config.load import load_config
from gateway.config.schema import specs_of

SAMPLE = """\
server: {port: 8001, api_keys: ["${KEY}", {key: 0123, name: ops, admin: true, rate: 5/s}]}
devices:
  gpu0: {memory: 22 GB}
models:
  café:
    aliases: gpt-4o-mini
    defaults: {temperature: 0.7, stop: ["5"], ignore_eos: true}
    variants:
      lean:
        engine: llamacpp
        weights: ./lean.gguf
        slots: 2
        args: [-fa, on, --threads, 4]
      batch: {engine: vllm, weights: owner/repo@v2, idle_timeout: never}
      other: {engine: command, command: [bin/server, --port, {port}]}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "s3cret")

    def load(content):
        file = tmp_path / "gearshift.yaml"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(file)

    return load


def test_every_value_means_what_was_typed(load, tmp_path):
    config = load(SAMPLE)
    lean, batch, other = (spec for spec, _ in specs_of(config))

    assert [key.key for key in config.server.api_keys] == ["s3cret", "0123"]
    assert config.devices["gpu0"].memory == 22 * 2**30
    assert config.names == {"café": "café", "gpt-4o-mini": "café"}
    assert config.models["café"].defaults == {"temperature": 0.7, "stop": ["5"], "ignore_eos": True}
    assert (lean.weights, lean.slots) == (str(tmp_path / "lean.gguf"), 2)
    assert lean.args == ("-fa", "on", "--threads", "4")
    assert batch.weights == "owner/repo@v2"
    assert other.command == (str(tmp_path / "bin/server"), "--port", "{port}")


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + SAMPLE.encode(),
        SAMPLE.encode("utf-16"),
        SAMPLE.replace("\n", "\r\n"),
        SAMPLE.replace("engine: vllm", "Engine: vLLM").replace("idle_timeout", "Idle-Timeout"),
        SAMPLE.replace("22 GB", "22gib").replace("gpu0", "GPU0"),
        SAMPLE + "limits:\n",
        "version: 1\n" + SAMPLE,
    ],
)
def test_a_file_as_people_save_it_means_the_same(load, saved):
    assert load(saved) == load(SAMPLE)


def test_a_folder_beside_the_file_wins_over_a_repository_of_that_name(load, tmp_path):
    (tmp_path / "owner/repo@v2").mkdir(parents=True)
    batch = load(SAMPLE).models["café"].variants["batch"]
    assert batch.weights == str(tmp_path / "owner/repo@v2")


def test_anchors_share_settings_between_variants(load):
    config = load("""
models:
  m:
    variants:
      a: &base {engine: llamacpp, weights: a.gguf, slots: 2}
      b: &wide {<<: *base, slots: 8}
      c: {<<: *wide, context: 512}
      d: *wide
""")
    assert [spec.slots for spec, _ in specs_of(config)] == [2, 8, 8, 8]


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("slots", "slot", ":12: models.café.variants.lean.slot: unknown key; did you mean `slots`"),
        ("admin", "admn", ":1: server.api_keys.1.admn: unknown key; did you mean `admin`"),
        ("devices", "device", ":2: device: unknown key; did you mean `devices`"),
        ("llamacpp", "llama.cpp", ":10: .*engine: there is no engine .* did you mean `llamacpp`"),
        ("slots: 2", "slots: 0", ":12: .*slots: this should be greater than 0"),
        ("22 GB", "22", ":3: devices.gpu0.memory: '22' has no unit"),
        ("gpu0: {", "gpu_0: {", ":3: devices.gpu_0: no device has .* did you mean `gpu0`"),
        ("slots: 2", "env: {A=1: x}", ":12: .*env: write each variable as `NAME: value`"),
        ("slots: 2", "lora: {pirate: ''}", ":12: .*lora.pirate: .*at least 1 character"),
        ("never", "nevr", ":14: .*idle_timeout: 'nevr' is not a duration"),
        ("${KEY}", "${UNSET}", ":1: .*the environment variable UNSET is not set"),
        ("${KEY}", "${KEY:-x}", ":1: .*with no default"),
        ("${KEY}", "$KEY", ":1: .*this would be the key itself"),
        ("slots: 2", "speed: {1: inf}", ":12: .*finite"),
        ("weights: ./lean.gguf", "context: 9", ":9: .*the engine `llamacpp` needs `weights`"),
        ("slots: 2", "url: http://127.0.0.1", ":12: .*url: the engine `llamacpp` does not take"),
        ("      batch:", "      lean:", ":14: .*lean: this key is given twice"),
        ("gpt-4o-mini", "café", ":5: .*`café` already belongs to"),
        ("  gpu0", "\tgpu0", ":3: not valid YAML: .*indent with spaces"),
        ("server:", "version: 2\nserver:", ":1: version: .*later Gearshift"),
    ],
)
def test_a_mistake_names_the_file_the_line_and_the_key(load, right, wrong, message):
    with pytest.raises(ConfigError, match=rf"gearshift\.yaml{message}") as caught:
        load(SAMPLE.replace(right, wrong))
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "models: this is required"),
        ("- a\n- b\n", "should be a set of `key: value` lines"),
        (SAMPLE.encode("cp1252"), "save it as UTF-8"),
        (b"#" * (2**20 + 1), "over 1 MiB"),
        ("a: &a [*a]", "refers to itself"),
        (r'a: "\UFFFFFFFF"', "no character"),
        (
            "l0: &l0 [x]\n" + "".join(f"l{n + 1}: &l{n + 1} [*l{n}, *l{n}]\n" for n in range(40)),
            "expands",
        ),
    ],
    ids=["empty", "a list", "cp1252", "huge", "circular", "escape", "exponential"],
)
def test_what_is_no_configuration_says_why(load, content, message):
    with pytest.raises(ConfigError, match=message):
        load(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"Cannot read .*absent\.yaml: No such file"):
        load_config(tmp_path / "absent.yaml")


def test_a_no_break_space_is_named(tmp_path):
    (file := tmp_path / "c.yaml").write_bytes("models:\n  a:\xa0x\n  b: y\n".encode())
    with pytest.raises(ConfigError, match="no-break space"):
        load_config(file)
