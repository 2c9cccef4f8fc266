"""A real llama-server is swapped out between two turns."""

import os
import signal
import stat
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support import real
from tests.support.gateway import eventually, running_gateway, sim_variant

BUILDS = [
    pytest.param(real.llama_server, id="conda-forge"),
    pytest.param(real.native_llama_server, id="tuned", marks=pytest.mark.full),
]
ANIMALS = ["heron", "badger", "salmon"]


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def crowded(program=real.llama_server, limits=None, **settings):
    """There is room for `m` or for `other`."""
    variant = real.llamacpp_variant(executable=str(program()), memory="700MiB", **settings)
    variants = {"m": variant, "other": sim_variant(device="host", memory="700MiB")}
    return {
        "limits": limits,
        "devices": {"host": {"memory": "1GiB"}},
        "models": {name: {"variants": {"v": each}} for name, each in variants.items()},
    }


@pytest.fixture
def start(serve, cache):
    return lambda config: serve(config, env={"GEARSHIFT_CACHE_DIR": str(cache)})


class Chat:
    def __init__(self, gateway, animal="heron", sentences=22):
        self.gateway = gateway
        story = "".join(f"{animal} {n} swam by. " for n in range(sentences))
        self.messages = [{"role": "system", "content": story}]

    def turn(self):
        """The share of the prompt that was cached."""
        self.messages.append({"role": "user", "content": "More?"})
        answer = self.gateway.openai.chat.completions.create(
            model="m", messages=self.messages, max_tokens=4, temperature=0
        )
        self.messages.append({"role": "assistant", "content": answer.choices[0].message.content})
        return answer.usage.prompt_tokens_details.cached_tokens / answer.usage.prompt_tokens


def swap_out(gateway):
    assert gateway.chat(model="other").is_success
    assert gateway.variant("v", "m")["state"] == "stopped"


def saved_files(cache):
    return list(cache.glob("prompts/*/*/*"))


@pytest.mark.parametrize("program", BUILDS)
def test_the_second_turn_is_cached_and_its_file_is_private_and_then_gone(start, cache, program):
    gateway = start(crowded(program))
    chat = Chat(gateway)
    assert chat.turn() < 0.1
    swap_out(gateway)
    [file] = saved_files(cache)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent, file.parents[1])]
    assert modes == [0o600, 0o700, 0o700]

    assert chat.turn() >= 0.9 and not saved_files(cache)
    swap_out(gateway)
    assert saved_files(cache) and "heron" not in gateway.log()
    gateway.stop()
    assert not list(cache.glob("prompts/*"))


@pytest.mark.full
@pytest.mark.parametrize("program", BUILDS)
@pytest.mark.parametrize(
    "settings", [{}, {"slots": None, "context": 8448}], ids=["two slots", "one shared cache"]
)
def test_conversations_that_were_held_in_ram_are_kept_too(start, cache, program, settings):
    config = crowded(program, **settings)
    config["devices"]["host"]["memory"] = "4GiB"  # A quarter of what is spare goes to that cache.
    del config["models"]["m"]["variants"]["v"]["memory"]
    gateway = start(config)
    chats = [Chat(gateway, animal) for animal in ANIMALS]
    for chat in chats:
        chat.turn()
    for speaking in (chats[:1], chats):  # Two of them sit out a whole run of the engine.
        gateway.http.post("/admin/unload", json={"model": "m"}).raise_for_status()
        assert len(saved_files(cache)) == len(chats)
        assert min(chat.turn() for chat in speaking) >= 0.9


@pytest.mark.full
@pytest.mark.parametrize("program", BUILDS)
def test_a_paused_answer_goes_on_from_its_saved_cache(start, program):
    gateway = start(crowded(program))
    stream = gateway.stream(
        "Count from 1.", max_tokens=1500, temperature=0, extra_body={"ignore_eos": True}
    )
    with stream, ThreadPoolExecutor() as pool:
        chunks = [next(stream) for _ in range(60)]
        other = pool.submit(gateway.chat, model="other")
        while "restored 1 prompt cache" not in gateway.log():
            chunks.append(next(stream))
        assert other.result().is_success
        eventually(lambda: "resumed" in gateway.log())
        metrics = eventually(lambda: engine_metrics(gateway))
    assert metrics["llamacpp:prompt_tokens_total"] <= 0.1 * len(chunks)


def engine_metrics(gateway):
    """From the engine's own page, through its private socket."""
    words = psutil.Process(gateway.variant("v", "m")["pid"]).cmdline()
    transport = httpx.HTTPTransport(uds=words[words.index("--host") + 1])
    with httpx.Client(transport=transport) as client:
        lines = client.get("http://localhost/metrics").text.splitlines()
    return {line.split()[0]: float(line.split()[1]) for line in lines if line.startswith("llama")}


@pytest.mark.full
@pytest.mark.parametrize("harm", ["frozen at the save", "file cut short", "file garbled"])
def test_a_save_or_restore_that_fails_harms_no_answer(start, cache, harm):
    gateway = start(crowded())
    chat = Chat(gateway, sentences=8)
    chat.turn()
    if harm == "frozen at the save":
        os.kill(gateway.variant("v", "m")["pid"], signal.SIGSTOP)
    swap_out(gateway)
    for file in saved_files(cache):
        data = file.read_bytes()
        cut = harm == "file cut short"
        file.write_bytes(data[:-9] if cut else data[:400].ljust(len(data), b"\xff"))

    assert chat.turn() < 0.5
    assert "gained nothing by saving" in gateway.log() and not saved_files(cache)


@pytest.mark.full
@pytest.mark.parametrize("limit", [0, "1MiB"])
def test_nothing_is_saved_beyond_the_limit(start, cache, limit):
    gateway = start(crowded(limits={"max_saved_prompt_bytes": limit}))
    Chat(gateway, sentences=12).turn()
    swap_out(gateway)
    assert not saved_files(cache)


@pytest.mark.full
def test_changed_settings_and_a_killed_gateway_leave_no_cache_behind(start, cache, tmp_path):
    gateway = start(crowded())
    chat = Chat(gateway, sentences=8)
    chat.turn()
    swap_out(gateway)
    gateway.rewrite_config(crowded(kv_cache="q8_0"))
    gateway.http.post("/admin/reload").raise_for_status()
    eventually(lambda: not saved_files(cache))
    assert chat.turn() < 0.5

    swap_out(gateway)
    gateway.process.kill()
    gateway.process.wait()
    assert saved_files(cache)
    with running_gateway(tmp_path / "next", crowded(), env={"GEARSHIFT_CACHE_DIR": str(cache)}):
        eventually(lambda: not list(cache.glob("prompts/*")))
