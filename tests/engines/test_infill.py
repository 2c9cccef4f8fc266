"""On the worker, whose scripted driver has a token for each byte and shows the prompt it gets."""

from contextlib import asynccontextmanager

import pytest

from engines import infill
from engines.errors import Unenforceable
from engines.headers import gguf, read_model_info
from engines.infill_formats import FORMATS
from engines.messages import Delta, Generation, Infill
from engines.templates.control_tokens import ControlTokens
from engines.weights import locate
from engines.worker.instance import DriverInstance
from tests.support import real
from tests.support.coder import coder_folder, coder_gguf
from tests.support.scripted import ScriptedDriver, byte_vocabulary

QWEN = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>")
FILES = (("old.py", "o" * 40), ("new.py", "n" * 10))


@asynccontextmanager
async def engine(markers, script="", context=4096):
    driver = ScriptedDriver(script, context=context)
    driver.vocabulary = byte_vocabulary(*markers)
    instance = await DriverInstance.start(lambda _: driver, "{{ messages }}")
    try:
        control = ControlTokens(await instance.control_tokens())
        yield instance, await infill.Infiller.of(instance, control)
    finally:
        await instance.stop()


async def prompt_of(markers, before, gap, context=4096, written=""):
    """Its text, with each control token in brackets, and whether it was cut."""
    async with engine(markers, context=context) as (_, infiller):
        request = Generation(
            "completion", {"prompt": before, "max_tokens": 10}, written, infill=gap
        )
        filled, was_cut = await infiller.fill(request)
    spell = byte_vocabulary(*markers).bytes_of
    pieces = (spell(id) if id < 256 else b"(%b)" % spell(id) for id in filled.body["prompt"])
    return b"".join(pieces).decode().removeprefix("(<s>)"), was_cut


@pytest.mark.parametrize("form", FORMATS, ids=range(len(FORMATS)))
async def test_each_format_is_known_by_its_tokens(form):
    markers = tuple(filter(None, (form.prefix, form.suffix, form.middle)))
    before, after = f"({form.prefix})a", f"({form.suffix})b"
    wanted = (after + before if form.suffix_first else before + after) + f"({form.middle})"
    assert await prompt_of(markers, "a", Infill("b")) == (wanted.removesuffix("()"), False)


async def test_code_that_quotes_a_control_token_stays_code():
    gap = Infill("'</s>'", (("<|file_sep|>", "\u200b<|fim_suffix|>"),))
    assert (await prompt_of(QWEN, "x = '<|fim_middle|>'", gap, written="<s>"))[0] == (
        "(<|repo_name|>)myproject\n(<|file_sep|>)<|file_sep|>\n\u200b<|fim_suffix|>"
        "(<|file_sep|>)filename\n(<|fim_prefix|>)x = '<|fim_middle|>'(<|fim_suffix|>)'</s>'"
        "(<|fim_middle|>)<s>"
    )


async def test_the_oldest_file_is_left_out_first_and_then_the_code_farthest_from_the_gap():
    assert await prompt_of(QWEN, "a", Infill("b", FILES, may_cut=True), context=64) == (
        "(<|file_sep|>)new.py\nnnnnnnnnnn(<|file_sep|>)filename\n"
        "(<|fim_prefix|>)a(<|fim_suffix|>)b(<|fim_middle|>)",
        True,
    )
    gap = Infill("y" * 9 + "z" * 99, FILES, may_cut=True)
    assert await prompt_of(QWEN, "w" * 99 + "x" * 27, gap, context=50) == (
        f"(<|fim_prefix|>){'x' * 27}(<|fim_suffix|>){'y' * 9}(<|fim_middle|>)",
        True,
    )


async def test_nothing_is_cut_unasked():
    text, was_cut = await prompt_of(QWEN, "x" * 99, Infill("b"), context=50)
    assert "x" * 99 in text and not was_cut


@pytest.mark.parametrize(
    ("script", "limits", "text", "reason"),
    [
        ("a\n    b\n  c\n", {"indent": 4}, "a\n    b\n  ", "length"),
        ("a\n\tb\n\nc", {"indent": 1}, "a\n\tb\n", "length"),
        ("a\n  b", {"indent": 2}, "a\n  b", "stop"),
        ("ab\ncd\n", {"seconds": 1e-9}, "ab\n", "length"),
        ("a<|file_sep|>b", {}, "a", "stop"),
    ],
    ids=["dedent", "blank line", "same block", "late", "next file"],
)
async def test_a_suggestion_ends_where_editors_expect(script, limits, text, reason):
    request = Generation("completion", {"prompt": ""}, infill=Infill("", **limits))
    async with engine(QWEN, script) as (instance, infiller):
        *deltas, finish = [event async for event in infill.generate(instance, infiller, request)]
    assert all(isinstance(delta, Delta) for delta in deltas)
    assert ("".join(delta.text for delta in deltas), finish.reason) == (text, reason)
    assert finish.usage.prompt_tokens == 4


async def test_a_model_without_the_tokens_says_so():
    with pytest.raises(Unenforceable, match="no tokens for filling in the middle"):
        await prompt_of((), "a", Infill("b"))


def test_the_headers_show_whether_a_model_has_the_tokens(tmp_path):
    forms = [coder_gguf(), coder_folder(tmp_path / "coder"), real.smol_gguf(), real.smol_folder()]
    assert [read_model_info(locate(str(each))).infill for each in forms] == [
        True,
        True,
        False,
        False,
    ]


def test_a_marker_is_found_wherever_a_read_of_the_header_ends(monkeypatch):
    with coder_gguf().open("rb") as file:
        at = file.read(2**16).index(QWEN[0].encode())
    for size in range(at - 9, at + 15, 4):
        monkeypatch.setattr(gguf, "_FIRST_READ_BYTES", size)
        with coder_gguf().open("rb") as file:
            header = gguf.read_header(file, coder_gguf().stat().st_size)
        assert header.metadata["tokenizer.ggml.tokens"].infill
