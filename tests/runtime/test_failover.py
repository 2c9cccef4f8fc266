"""Engine faults, through a real gateway. `first` serves unless it fails; `second` stands by."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import openai
import pytest

from tests.support.gateway import (
    eventually,
    one_model,
    read_stream,
    sim_events,
    sim_variant,
    words,
)


@pytest.fixture
def events(tmp_path):
    return tmp_path / "events"


@pytest.fixture
def pair(serve, events):
    def start(limits=None, server=None, sim=None):
        sim = {"events": events, **(sim or {})}
        gateway = serve(
            one_model(
                limits,
                server,
                first=sim_variant("first", sim, preload=True),
                second=sim_variant("second", sim, preload=True, role="fallback"),
            )
        )
        gateway.wait_until_ready("first", "second")
        return gateway

    return start


def test_a_stream_is_finished_elsewhere_whatever_the_fault(pair, events):
    gateway = pair()
    for fault in ("error", "cut", "die"):
        text, chunks = read_stream(gateway.stream(f"Count [{fault}:first@5]", max_tokens=12))

        assert text == words(12)
        assert len({chunk.id for chunk in chunks}) == 1
        assert (chunks[0].system_fingerprint, chunks[-1].system_fingerprint) == ("first", "second")
        assert (chunks[-1].usage.prompt_tokens, chunks[-1].usage.completion_tokens) == (2, 12)
        assert chunks[-2].choices[0].finish_reason == "length"
    assert gateway.metric("gearshift_failovers_total", variant="first") == 3
    assert "exited with status 1: CUDA error" in gateway.log()

    gateway.wait_until_ready("second")
    eventually(lambda: gateway.chat().headers["x-gearshift-variant"] == "first")


def test_a_plain_request_is_sent_again_whole(pair, events):
    reply = pair().chat("[die:first@5]", max_tokens=12)

    assert reply.json()["choices"][0]["message"]["content"] == words(12)
    assert reply.headers["x-gearshift-variant"] == "second"
    assert len(sim_events(events, "request")[-1]["body"]["messages"]) == 1


def test_a_lone_variant_is_restarted_to_finish_its_streams(serve):
    gateway = serve(one_model(only=sim_variant(sim={"speed": {1: 50}}, preload=True)))
    gateway.wait_until_ready()
    pid = gateway.variant("only")["pid"]

    def kill(count):
        if count == 3:
            os.kill(pid, signal.SIGKILL)

    assert read_stream(gateway.stream(max_tokens=60), kill)[0] == words(60)
    assert gateway.variant("only")["pid"] != pid


def test_a_frozen_engine_is_replaced(pair):
    gateway = pair(limits={"stall_timeout": "2s"})
    pid = gateway.variant("first")["pid"]
    os.kill(pid, signal.SIGSTOP)

    assert read_stream(gateway.stream(max_tokens=8))[0] == words(8)
    eventually(lambda: gateway.variant("first")["pid"] != pid)
    assert "stall_timeout" in gateway.log()


def test_a_long_prompt_is_not_a_stall(pair):
    gateway = pair(limits={"stall_timeout": "1s"}, sim={"speed": {1: 100}, "prompt_speed": 500})

    assert gateway.chat("word " * 1500).headers["x-gearshift-variant"] == "first"
    assert gateway.metric("gearshift_failovers_total") == 0


@pytest.mark.parametrize(
    ("settings", "fields", "obstacle"),
    [
        ({}, {"response_format": {"type": "json_object"}}, "its output is constrained"),
        ({"server": {"continue_streams": False}}, {}, "continue_streams is off"),
    ],
)
def test_a_stream_that_cannot_be_continued_ends_with_an_error(pair, settings, fields, obstacle):
    seen = []
    with pytest.raises(openai.APIError, match=obstacle):
        read_stream(pair(**settings).stream("[die:first@5]", **fields), seen.append)
    assert len(seen) >= 5


def test_a_poisonous_request_is_stopped_and_its_neighbours_are_not(pair, events):
    gateway = pair(sim={"speed": {1: 30, 4: 120}})
    with ThreadPoolExecutor() as pool:
        neighbours = [
            pool.submit(read_stream, gateway.stream(f"Neighbour {n}", max_tokens=90))
            for n in range(3)
        ]
        poison = gateway.chat("[die:*@0]")
        assert [each.result()[0] for each in neighbours] == [words(90)] * 3

    assert poison.status_code == 503
    assert poison.headers["x-should-retry"] == "false"
    assert "refused for another" in gateway.chat("[die:*@0]").json()["error"]["message"]
    assert sum("die:" in str(event["body"]) for event in sim_events(events, "request")) == 2
    assert gateway.chat().is_success


def test_a_request_that_only_errs_does_not_cost_a_healthy_engine_its_life(serve):
    gateway = serve(one_model(only=sim_variant(preload=True)))
    gateway.wait_until_ready()
    pid = gateway.variant("only")["pid"]

    assert "simulated error" in gateway.chat("[error:*@0]").json()["error"]["message"]
    assert gateway.chat().is_success
    assert gateway.variant("only")["pid"] == pid


def test_a_prompt_too_long_for_one_variant_goes_to_a_longer_one(serve):
    gateway = serve(
        one_model(
            short=sim_variant("short", {"context": 10}, preload=True, speed={1: 1000}),
            long=sim_variant("long", {"context": 50}, speed={1: 9}),
        )
    )
    assert gateway.chat("a " * 20).headers["x-gearshift-variant"] == "long"

    error = gateway.chat("a " * 70).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert "50 tokens, and the prompt has 70" in error["message"]


def test_a_frozen_engine_is_noticed_though_every_client_gives_up_first(pair):
    gateway = pair(limits={"stall_timeout": "2s"})
    os.kill(gateway.variant("first")["pid"], signal.SIGSTOP)
    body = {"model": "m", "prompt": "Hi"}

    def answered():
        with suppress(httpx.TimeoutException):
            return gateway.http.post("/v1/completions", json=body, timeout=1).is_success

    eventually(answered)


def test_an_engines_own_figures_do_not_excuse_a_hang_for_ever(pair):
    gateway = pair(limits={"stall_timeout": "1s"}, sim={"outside_load": 3})
    assert gateway.chat("[hang:first@0]").headers["x-gearshift-variant"] == "second"


def test_poison_is_remembered_when_its_client_sends_it_again(pair):
    gateway = pair()
    for expected in ("output is constrained", "died 2 times", "refused for another"):
        with pytest.raises(openai.APIError, match=expected):
            read_stream(gateway.stream("[die:*@3]", response_format={"type": "json_object"}))
