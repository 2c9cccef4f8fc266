import asyncio
import gzip
import json
import random
import tracemalloc
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.api.encodings import with_whole_characters, zstd
from gateway.config.schema import Limits
from gateway.errors import Code
from tests.api.test_validation import SMALL, read, refusal

PACKERS = {"gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstd.compress}

each_encoding = pytest.mark.parametrize("encoding", PACKERS)


def packed_as(encoding):
    return [(b"content-encoding", encoding.encode())]


def in_chunks(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


@each_encoding
@pytest.mark.parametrize("chunk_bytes", [7, 10**6])
@pytest.mark.parametrize("size", [20, 2**16, 2**17 + 1])
async def test_a_compressed_body_is_read_however_it_arrives(encoding, chunk_bytes, size):
    text = json.dumps((random.Random(0).randbytes(50).hex() * size)[: size - 8]).encode()
    chunks = in_chunks(PACKERS[encoding](b'{"a":%b}' % text), chunk_bytes)
    fields, unpacked_size = await read(*chunks, headers=packed_as(encoding.upper()))
    assert (bytes(fields["a"]), unpacked_size) == (text, size)


@each_encoding
async def test_one_stream_may_follow_another(encoding):
    pack = PACKERS[encoding]
    fields, _ = await read(pack(b'{"a"') + pack(b": 1"), pack(b"}"), headers=packed_as(encoding))
    assert bytes(fields["a"]) == b"1"


@each_encoding
async def test_a_body_that_unpacks_past_the_limit_is_never_held_whole(encoding):
    packed, limits = PACKERS[encoding](b" " * 2**24), Limits(max_body="256KiB")
    tracemalloc.start()
    error = await refusal(packed, headers=packed_as(encoding), limits=limits)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert error.code is Code.REQUEST_TOO_LARGE
    assert peak_bytes < 2**20


async def test_packed_bytes_have_the_limit_too():
    nothing = [gzip.compress(b"")] * 100
    error = await refusal(*nothing, headers=packed_as("gzip"), limits=SMALL, finish=False)
    assert error.code is Code.REQUEST_TOO_LARGE


async def test_bodies_being_unpacked_share_the_budget_of_uploads():
    limits = Limits(max_body="1MiB", max_queued_bytes="1MiB")
    packed = gzip.compress(b"{}" + b" " * 900_000)
    reads = (read(packed, headers=packed_as("gzip"), limits=limits) for _ in range(2))
    results = await asyncio.gather(*reads, return_exceptions=True)
    assert [getattr(each, "code", None) for each in results].count(Code.QUEUE_FULL) == 1


@each_encoding
async def test_a_damaged_or_cut_body_is_not_taken_for_whole(encoding):
    whole = PACKERS[encoding](b'{"a": 1}')
    for body in (b'{"a": 1}', whole[:-2], whole + b"more bytes", b""):
        assert f"not valid {encoding}" in (await refusal(body, headers=packed_as(encoding))).message


async def test_a_character_set_given_as_the_encoding_is_no_compression():
    assert await read(b'{"a": 1}', headers=packed_as("UTF-8"))


@pytest.mark.parametrize("headers", [packed_as("br"), packed_as("gzip") * 2])
async def test_another_encoding_is_told_which_are_read(headers):
    assert "gzip, deflate or zstd" in (await refusal(b"{}", headers=headers)).message


@pytest.mark.parametrize(
    ("sent", "read_as"),
    [
        (rb"cut \ud83e", "cut \ufffd"),
        (rb"\uDD14\uD83E\uDD14\uD83E", "\ufffd🤔\ufffd"),
        (rb"\\ud83e \\\ud83e \\ud83e\udd14", "\\ud83e \\\ufffd \\ud83e\ufffd"),
        (b"caf\xe9 \xf0\x9f\xa4", "caf\ufffd \ufffd"),
    ],
)
async def test_a_broken_character_becomes_the_replacement_character(sent, read_as):
    fields, _ = await read(b'{"%b": ["%b"]}' % (sent, sent))
    assert {name: json.loads(bytes(raw)) for name, raw in fields.items()} == {read_as: [read_as]}


@given(st.lists(st.sampled_from(["\ud83e", "\udd14", "\\", "u", "005c", "d83e", "é", '"'])))
def test_the_repair_agrees_with_utf16(pieces):
    text = "".join(pieces)
    wanted = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert json.loads(with_whole_characters(json.dumps(text).encode())) == wanted


async def test_a_repair_cannot_swell_a_body_past_the_limit():
    error = await refusal(b'{"a": "%b"}' % (b"\xff" * 1000), limits=SMALL)
    assert error.code is Code.REQUEST_TOO_LARGE
