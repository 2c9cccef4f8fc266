"""Whatever a header holds, it is refused clearly or gives a result that every engine can size."""

import io
import random
import re
import tracemalloc
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engines import headers
from engines.exllama import sizing as exllama
from engines.fit import Budget, Device, DeviceKind, Fit, Room
from engines.headers import folder_info, gguf, gguf_info, safetensors
from engines.headers.fields import Damaged
from engines.llamacpp import sizing as llamacpp
from engines.sizing import GIB, MIB
from engines.spec import Spec
from engines.vllm import sizing as vllm
from tests.support import made_up

GPU = Room(Device("gpu0", DeviceKind.CUDA, 24 * GIB), 24 * GIB)
HOST = Room(Device("host", DeviceKind.CPU, 64 * GIB), 64 * GIB)
SPEC = Spec(model="m", variant="v", engine="any")


def keys_read_by(*modules):
    sources = (Path(headers.__file__).with_name(f"{name}.py").read_text() for name in modules)
    return st.sampled_from(sorted(set(re.findall(r'"([A-Za-z_.]+)"', "".join(sources)))))


def assert_can_be_sized(info):
    for engine in (llamacpp, vllm, exllama):
        for room in (GPU, HOST):
            fit = engine.fit(SPEC, info, Budget((room,), HOST))
            assert fit.reason
            if isinstance(fit, Fit):
                assert 0 <= fit.footprint[room.device.name] <= room.free_bytes
                assert min(fit.context, fit.slots) >= 1


def gguf_info_of(data, file_bytes):
    return gguf_info.info_of("", [gguf.read_header(io.BytesIO(data), file_bytes)])


def folder_info_of(data, file_bytes, config=None):
    documents = {"config.json": {"num_hidden_layers": 2, "hidden_size": 256} | (config or {})}
    return folder_info.info_of("", documents, safetensors.read_header(io.BytesIO(data), file_bytes))


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """For each parser: a sound file, and the length of its header."""
    place = tmp_path_factory.mktemp("samples")
    files = {
        gguf_info_of: made_up.gguf(place / "m.gguf", made_up.TINY),
        folder_info_of: made_up.folder(place, made_up.TINY) / "model.safetensors",
    }
    contents = {parse: file.read_bytes() for parse, file in files.items()}
    return {parse: (data, len(data.rstrip(b"\0"))) for parse, data in contents.items()}


def mutated(data, header_bytes, chance):
    data = bytearray(data[:header_bytes])
    for _ in range(chance.randint(1, 4)):
        at, width = chance.randrange(header_bytes), chance.choice([1, 1, 4, 8])
        patch = chance.choice([chance.randbytes(width), b"\xff" * width, bytes(width), b"9"])
        data[at : at + chance.choice([len(patch)] * 5 + [0])] = patch
    return bytes(data)


@pytest.mark.parametrize("parse", [gguf_info_of, folder_info_of])
@pytest.mark.parametrize("runs", [1000, pytest.param(40_000, marks=pytest.mark.full)])
def test_mutated_headers_are_refused_or_usable(samples, parse, runs):
    data, header_bytes = samples[parse]
    chance, survivors = random.Random(runs), 0
    for _ in range(runs):
        damaged = mutated(data, header_bytes, chance) + bytes(4096)
        try:
            info = parse(damaged, len(data))
        except Damaged:
            continue
        survivors += 1
        assert_can_be_sized(info)
    assert 0 < survivors < runs


@pytest.mark.parametrize("parse", [gguf_info_of, folder_info_of])
def test_no_claim_makes_a_parser_allocate_much(samples, parse):
    data, header_bytes = samples[parse]
    tracemalloc.start()
    try:
        for at in range(0, header_bytes, 11):
            with suppress(Damaged):
                parse(data[:at] + b"\xff\xff\xff\x7f" + data[at + 4 : header_bytes + 64], 2**40)
        assert tracemalloc.get_traced_memory()[1] < 8 * MIB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("parse", [gguf_info_of, folder_info_of])
@given(share=st.floats(0, 1, exclude_max=True), in_header=st.booleans())
def test_a_file_cut_anywhere_is_refused(samples, parse, share, in_header):
    data, header_bytes = samples[parse]
    kept = int(share * (header_bytes if in_header else len(data) - 1))
    with pytest.raises(Damaged, match="cut off"):
        parse(data[:kept], kept)


INTEGERS = st.integers(-2, 70) | st.sampled_from([2**31 - 1, -(2**31)])
SCALARS = INTEGERS | st.booleans() | st.floats(width=32) | st.text("abM-", max_size=4)
GGUF_VALUES = SCALARS | st.lists(INTEGERS, min_size=1, max_size=3)
JSON_VALUES = SCALARS | st.sampled_from([None, 10**400, {}, [], [{}], [[]], ["mamba", None]])


@given(st.dictionaries(st.text(max_size=8), GGUF_VALUES, max_size=6))
def test_metadata_survives_the_round_trip(tmp_path_factory, metadata):
    metadata = {key: value for key, value in metadata.items() if value == value}  # not NaN
    data = made_up.write_gguf(tmp_path_factory.getbasetemp() / "trip", metadata, {}).read_bytes()
    assert gguf.read_header(io.BytesIO(data), len(data)).metadata == metadata


@settings(max_examples=200)
@given(st.dictionaries(keys_read_by("gguf_info"), INTEGERS | GGUF_VALUES, min_size=3, max_size=8))
def test_any_gguf_metadata_is_refused_or_usable(changes):
    metadata = {"general.architecture": "x", "x.block_count": 3, "x.attention.head_count": 2}
    metadata |= {key if "general" in key else f"x.{key}": value for key, value in changes.items()}
    header = gguf.Header(metadata, [gguf.GgufTensor("blk.1.ffn_up_exps.weight", "F16", 30 * GIB)])
    with suppress(Damaged):
        assert_can_be_sized(gguf_info.info_of("", [header]))


@settings(max_examples=200)
@given(
    st.dictionaries(
        keys_read_by("folder_info"),
        INTEGERS | JSON_VALUES,
        min_size=3,
        max_size=8,
    )
)
def test_any_configuration_is_refused_or_usable(samples, config):
    data, _ = samples[folder_info_of]
    with suppress(Damaged):
        info = folder_info_of(data, len(data), config | {"quantization_config": config})
        assert_can_be_sized(info)
