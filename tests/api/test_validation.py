import asyncio
import codecs
import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.api.encodings import with_whole_characters
from gateway.api.validation import MAX_DEPTH, MAX_VALUES, read_json
from gateway.config.schema import Limits
from gateway.errors import Code, GatewayError

LIMITS = Limits()
SMALL = Limits(max_body="1KiB", max_queued_bytes="1KiB")


async def read(*chunks, limits=LIMITS, headers=(), finish=True):
    messages = asyncio.Queue()
    for chunk in chunks:
        messages.put_nowait({"type": "http.request", "body": chunk, "more_body": True})
    if finish:
        messages.put_nowait({"type": "http.request"})
    return await read_json({"headers": headers}, messages.get, limits)


async def refusal(*chunks, **options):
    with pytest.raises(GatewayError) as caught:
        await read(*chunks, **options)
    return caught.value


def nested(depth, opening=b"[", closing=b"]"):
    return b'{"a":' + opening * (depth - 1) + b"1" + closing * (depth - 1) + b"}"


async def test_fields_come_back_as_they_were_sent():
    fields, size = await read(b'{"model": "m", "ex', b'tra": [1.50, "\xc3', b'\xa9"]}')
    assert {name: bytes(raw) for name, raw in fields.items()} == {
        "model": b'"m"',
        "extra": '[1.50, "é"]'.encode(),
    }
    assert size == 37


async def test_a_byte_order_mark_is_accepted():
    fields, _ = await read(codecs.BOM_UTF8 + b'{\r\n"a": 1\r\n}\r\n')
    assert list(fields) == ["a"]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"null",
        b'{"a": 1} {}',
        b'{"a": NaN}',
        b'{"a": [1e999]}',
        b'{"a": \xff}',
        b'{"a": ' + b"9" * 5000 + b"}",
        '{"a": 1}'.encode("utf-16"),
    ],
    ids=lambda body: repr(body[:16]),
)
async def test_anything_but_a_json_object_in_utf8_is_invalid(body):
    error = await refusal(body)
    assert error.code is Code.INVALID_REQUEST
    assert "JSON" in error.message


@pytest.mark.parametrize("brackets", [(b"[", b"]"), (b'{"a":', b"}")])
async def test_nesting_is_accepted_up_to_the_limit_and_no_further(brackets):
    assert await read(nested(MAX_DEPTH, *brackets))
    for depth in (MAX_DEPTH + 1, 900, 200_000):
        assert "nested" in (await refusal(nested(depth, *brackets))).message


async def test_brackets_in_a_prompt_are_not_nesting():
    assert await read(json.dumps({"prompt": '\\"[{' * 1000}).encode())


async def test_a_body_that_would_swell_in_memory_is_refused_undecoded():
    error = await refusal(b'{"a":[' + b"[]," * MAX_VALUES)
    assert error.code is Code.REQUEST_TOO_LARGE


async def test_a_declared_size_over_the_limit_is_refused_before_any_is_read():
    error = await refusal(headers=[(b"content-length", b"1025")], limits=SMALL, finish=False)
    assert error.code is Code.REQUEST_TOO_LARGE
    assert "limits.max_body" in error.message


async def test_an_undeclared_size_is_refused_as_soon_as_it_passes_the_limit():
    assert await read(b"{}", b" " * 1022, limits=SMALL)
    error = await refusal(b"{}", b" " * 1023, limits=SMALL, finish=False)
    assert error.code is Code.REQUEST_TOO_LARGE


async def test_a_body_that_stops_arriving_times_out():
    error = await refusal(b"{", limits=Limits(client_timeout="20ms"), finish=False)
    assert error.code is Code.REQUEST_TIMEOUT


async def test_a_body_cut_short_is_not_taken_for_whole():
    messages = asyncio.Queue()
    messages.put_nowait({"type": "http.request", "body": b"{}", "more_body": True})
    messages.put_nowait({"type": "http.disconnect"})
    with pytest.raises(GatewayError, match="closed"):
        await read_json({"headers": []}, messages.get, LIMITS)


async def test_unfinished_uploads_share_one_budget_and_give_it_back():
    body = b"{}" + b" " * 600
    stuck = asyncio.create_task(read(body, limits=SMALL, finish=False))
    await asyncio.sleep(0)
    error = await refusal(body, limits=SMALL)
    assert (error.code, error.retry_seconds) == (Code.QUEUE_FULL, 1)

    stuck.cancel()
    await asyncio.wait([stuck])
    assert await read(body, limits=SMALL)


@given(st.binary(max_size=6), st.integers(0, 40), st.integers(0, 3))
def test_a_damaged_body_is_refused_or_decodes_as_json_does(damage, position, cut):
    whole = '{"a": [1, 2e3, {"b": "é\\n"}], "c": null}'.encode()
    body = whole[:position] + damage + whole[position + cut :]
    try:
        fields, _ = asyncio.run(read(body))
    except GatewayError as error:
        assert error.code is Code.INVALID_REQUEST
    else:
        assert {name: msgspec.json.decode(raw) for name, raw in fields.items()} == json.loads(
            with_whole_characters(body)
        )
