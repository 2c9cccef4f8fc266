from datetime import UTC, datetime

import pytest

from engines.messages import Delta, Usage
from gateway.config.units import parse_token_rate
from gateway.errors import Code, GatewayError
from gateway.runtime import quota as module
from gateway.runtime.events import Served
from gateway.runtime.key_store import Spent
from gateway.runtime.quota import Meter, Quota, QuotaSpent, batch_tokens

NOON = datetime(2030, 5, 1, 12, tzinfo=UTC).timestamp()


@pytest.fixture
def clock(monkeypatch):
    now = [NOON]
    monkeypatch.setattr(module, "time", lambda: now[0])
    return now


@pytest.fixture
def quota(clock):
    return Quota("team", parse_token_rate("1k/day"), Spent())


def refusal(action, *arguments):
    with pytest.raises(GatewayError) as caught:
        action(*arguments)
    assert caught.value.code is Code.INSUFFICIENT_QUOTA
    return caught.value


def running(quota, prompt_tokens):
    meter = Meter(quota, prompt_tokens)
    meter.start()
    return meter, meter.counting(lambda event: None)


def test_a_period_begins_with_use_and_its_refusal_says_when_it_ends(quota, clock):
    assert quota.renews_at is None
    quota.charge(1000)
    clock[0] += 3600
    error = refusal(quota.check, 1)
    assert "2030-05-02 12:00:00 UTC" in error.message and error.retry_seconds == 23 * 3600

    clock[0] += 23 * 3600
    assert (quota.used_tokens, quota.renews_at) == (0, None)
    clock[0] += 500
    quota.charge(7)
    assert (quota.used_tokens, quota.renews_at) == (7, clock[0] + 86400)


def test_a_prompt_must_fit_in_what_is_left(quota):
    quota.charge(600)
    quota.check(410)
    assert "has 400 left" in refusal(quota.check, 900).message
    assert refusal(quota.check, 5000).retry_seconds is None


def test_a_request_that_waited_is_refused_if_others_have_spent_the_quota(quota):
    waiting = Meter(quota, 10)
    assert quota.used_tokens == 0
    running(quota, 1000)
    refusal(waiting.start)


def test_an_engines_counts_replace_the_estimates_as_they_come(quota):
    meter, emit = running(quota, 10)
    emit(Delta("Three at once", usage=Usage(300, 3, 200)))
    emit(Delta("!"))
    meter.start()  # as after a failover
    emit(Delta("!", usage=Usage(304, 1)))
    assert (meter.usage, quota.used_tokens) == (Usage(300, 5, 200), 305)


def test_an_answer_goes_on_into_the_next_period_and_stops_at_its_end(quota, clock):
    _, emit = running(quota, 999)
    emit(Delta("a"))
    clock[0] += 86400
    for _ in range(1000):
        emit(Delta("a"))
    with pytest.raises(QuotaSpent):
        emit(Delta("a"))
    assert quota.used_tokens == 1000


@pytest.mark.parametrize(
    ("outcome", "output_tokens", "used"),
    [
        ("ok", 5, 45),
        ("cancelled", 0, 40),
        ("engine_unavailable", 5, 45),
        ("invalid_request", 5, 45),
        ("context_length_exceeded", 0, 0),
    ],
)
def test_a_request_costs_what_an_engine_did_for_it(quota, outcome, output_tokens, used):
    meter, _ = running(quota, 100)
    tokens = {"prompt_tokens": 40, "output_tokens": output_tokens}
    meter.settle(Served(id="r", model="m", variant="v", outcome=outcome, **tokens))
    assert quota.used_tokens == used


def test_a_batch_is_estimated_whole():
    assert (batch_tokens(100, [400, 200, 200]), batch_tokens(0, [])) == (200, 0)
