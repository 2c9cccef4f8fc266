import pytest

from gateway.api.guards import identify
from gateway.config.schema import ApiKey
from gateway.errors import Code, GatewayError
from gateway.runtime.events import EventBus
from gateway.runtime.keys import Keyring


def holder(keyring=None, **settings):
    keyring = keyring or Keyring(EventBus())
    keyring.update([ApiKey(key="secret", **settings)])
    return identify(keyring, {b"x-api-key": b"secret"})


def seconds_to_wait(client, now):
    with pytest.raises(GatewayError) as caught:
        client.enter(now)
    assert caught.value.code is Code.RATE_LIMIT_EXCEEDED
    return caught.value.retry_seconds


def test_no_period_ever_holds_more_requests_than_the_rate():
    client = holder(rate="2/min")
    client.enter(0)
    client.enter(50)
    assert seconds_to_wait(client, 59) == 1
    client.enter(60)
    assert seconds_to_wait(client, 61) == 49


def test_a_refused_request_uses_up_nothing():
    client = holder(rate="2/min", concurrency=1)
    client.enter(0)
    for now in range(1, 10):
        seconds_to_wait(client, now)
    client.leave()
    client.enter(10)
    assert (client.running, len(client.recent)) == (1, 2)


def test_a_lowered_rate_counts_the_requests_already_made():
    keyring = Keyring(EventBus())
    for now in (0, 10, 20):
        holder(keyring, rate="3/min").enter(now)
    assert seconds_to_wait(holder(keyring, rate="1/min", name="renamed"), 30) == 50


def test_a_key_with_a_trailing_newline_or_accents_still_matches():
    keyring = Keyring(EventBus())
    keyring.update([ApiKey(key="clé\r\n")])
    assert identify(keyring, {b"x-api-key": "clé".encode()}).name == "key1"


def test_a_blank_key_lets_nobody_in():
    keyring = Keyring(EventBus())
    keyring.update([ApiKey(key=" ")])
    for headers in ({}, {b"x-api-key": b""}, {b"authorization": b"Bearer \x0b"}):
        with pytest.raises(GatewayError):
            identify(keyring, headers)
