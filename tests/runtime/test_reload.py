import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import real
from tests.support.gateway import eventually, one_model, read_stream, sim_variant, words

PACED = {"speed": {1: 40, 2: 80}}


def test_a_reload_drops_no_stream_and_restarts_only_what_changed(serve):
    kept, changed = (sim_variant(sim=PACED, preload=True) for _ in range(2))
    gateway = serve(one_model(kept=kept, changed=changed))
    gateway.wait_until_ready("kept", "changed")
    pids = {name: gateway.variant(name)["pid"] for name in ("kept", "changed")}
    pin = "x-gearshift-variant"
    streams = [gateway.stream(max_tokens=100, extra_headers={pin: name}) for name in pids]

    config = one_model(kept=kept, changed=changed | {"slots": 3})
    config["models"]["new"] = {"variants": {"only": sim_variant()}}
    gateway.rewrite_config(config)
    gateway.process.send_signal(signal.SIGHUP)

    assert [read_stream(stream)[0] for stream in streams] == [words(100)] * 2
    eventually(lambda: gateway.chat(model="new").is_success)
    gateway.wait_until_ready("changed")
    assert gateway.variant("kept")["pid"] == pids["kept"]
    assert gateway.variant("changed")["pid"] != pids["changed"]
    assert gateway.variant("changed")["slots"] == 3
    assert gateway.metric("gearshift_failovers_total") == 0


def test_a_removed_model_finishes_its_streams_and_stops(serve):
    gateway = serve(one_model(only=sim_variant(sim=PACED)))
    stream = gateway.stream(max_tokens=40)
    gateway.rewrite_config({"models": {"other": {"variants": {"only": sim_variant()}}}})
    gateway.http.post("/admin/reload").raise_for_status()

    assert gateway.chat().status_code == 404
    assert read_stream(stream)[0] == words(40)
    eventually(lambda: not gateway.descendants())


def test_a_bad_file_leaves_the_old_one_in_force(serve):
    good, card = sim_variant(preload=True, memory="1GiB"), {"devices": {"gpu0": {"memory": "8GiB"}}}
    gateway = serve(one_model(only=good) | card)
    gateway.wait_until_ready()
    pid = gateway.variant("only")["pid"]

    for bad, cause in [
        (one_model(only=good | {"slot": 2}), "did you mean `slots`"),
        (one_model(only=good | {"command": ["./absent", "{port}"]}), "would stop working"),
        ({"models": {"m": "./mistyped"}}, "m would stop working"),
        (one_model(only=good | {"device": "gpu9"}) | card, "no device `gpu9`"),
        ({"models": {"m": {"defaults": {"top_p": "0,7"}, "variants": {"only": good}}}}, "top_p"),
    ]:
        gateway.rewrite_config(bad)
        reply = gateway.http.post("/admin/reload")

        assert reply.status_code == 400
        assert cause in reply.json()["error"]["message"]
        assert gateway.chat().is_success
        assert gateway.variant("only")["pid"] == pid


def test_the_server_stays_ready_while_a_successor_starts(serve):
    gateway = serve(one_model(only=sim_variant(preload=True)))
    gateway.wait_until_ready()
    gateway.rewrite_config(one_model(only=sim_variant(sim={"start_seconds": 600}, preload=True)))
    gateway.process.send_signal(signal.SIGHUP)
    eventually(lambda: gateway.variant("only")["state"] == "starting")

    assert gateway.http.get("/ready").is_success
    assert gateway.chat().is_success


def on_a_card(variant):
    return one_model(only=variant) | {"devices": {"gpu0": {"memory": "24GiB"}}}


def with_flags(variant, *flags):
    return variant | {"command": [*variant["command"], *flags]}


@pytest.mark.parametrize("memory", ["8GiB", "20GiB"], ids=["side by side", "one fits"])
def test_settings_that_do_not_start_give_way_to_the_old_ones_until_mended(serve, memory):
    good = sim_variant(device="gpu0", memory=memory, slots=2)
    gateway = serve(on_a_card(good))
    assert gateway.chat().is_success
    pid = gateway.variant("only")["pid"]

    gateway.rewrite_config(on_a_card(with_flags(good, "--no-such-flag") | {"slots": 3}))
    with ThreadPoolExecutor() as pool:
        reload, replies = pool.submit(gateway.http.post, "/admin/reload"), []
        while not reload.done():
            replies.append(gateway.chat())
    assert all(reply.is_success for reply in [*replies, gateway.chat()])
    [problem] = gateway.status()["problems"]
    assert "gone back to its old settings" in problem and "--no-such-flag" in problem
    assert reload.result().status_code == 400
    assert problem in reload.result().json()["error"]["message"] and problem in gateway.log()
    assert gateway.variant("only")["slots"] == 2
    assert (gateway.variant("only")["pid"] == pid) == (memory == "8GiB")

    gateway.rewrite_config(on_a_card(good | {"slots": 3}))
    status = gateway.http.post("/admin/reload").raise_for_status().json()
    [variant] = status["models"][0]["variants"]
    assert (variant["state"], variant["slots"], status["problems"]) == ("ready", 3, [])


def test_a_stopped_variant_goes_back_when_a_request_shows_the_mistake(serve):
    gateway = serve(one_model(only=sim_variant()))
    assert gateway.chat().is_success
    gateway.http.post("/admin/unload", json={"model": "m"}).raise_for_status()
    for flag in ("--first-mistake", "--second-mistake"):
        gateway.rewrite_config(one_model(only=with_flags(sim_variant(), flag)))
        gateway.http.post("/admin/reload").raise_for_status()

    assert gateway.chat().is_success
    assert "--second-mistake" in gateway.status()["problems"][0]


def test_a_real_engine_outlives_a_broken_template_and_a_mistake_in_args(serve, tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text(sound := "{% for m in messages %}{{ m.content }}\n{% endfor %}")
    good = real.llamacpp_variant(chat_template=str(template), preload=True)
    gateway = serve(one_model(only=good))
    gateway.wait_until_ready()
    pid = gateway.variant("only")["pid"]

    for source, args, cause in [
        ("{% for m in messages %}", [], "not valid Jinja"),
        ("{{ no_such_function() }}", [], "fails on a plain question"),
        (sound, ["--thraeds", "1"], "--thraeds"),
    ]:
        template.write_text(source)
        gateway.rewrite_config(one_model(only=good | {"args": args or good["args"]}))
        reply = gateway.http.post("/admin/reload")

        assert reply.status_code == 400 and cause in reply.json()["error"]["message"]
        assert gateway.chat(max_tokens=1).is_success
        assert gateway.variant("only")["pid"] == pid
