import signal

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
    gateway.http.post("/admin/reload").raise_for_status()
    eventually(lambda: gateway.variant("only")["state"] == "starting")

    assert gateway.http.get("/ready").is_success
    assert gateway.chat().is_success
