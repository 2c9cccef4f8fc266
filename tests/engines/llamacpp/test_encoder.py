"""The numbers are transformers'. tests/parity/test_transformers.py compares with it at length."""

import pytest

from engines.errors import ContextOverflow
from engines.llamacpp.encoder import Encoder, WordPiece
from engines.messages import Generation
from engines.spec import Task
from tests.support import real
from tests.support.launching import launch_of, started


def wordpiece(*pieces, **settings):
    tokens = ["[UNK]", "[CLS]", "[SEP]", *pieces]
    fields = {"tokens": tokens, "token_type": [3, 3, 3] + [1] * len(pieces)}
    fields |= {"unknown_token_id": 0, "bos_token_id": 1, "seperator_token_id": 2, **settings}
    tokenizer = WordPiece({f"tokenizer.ggml.{name}": value for name, value in fields.items()})
    return lambda text: [tokens[number] for number in tokenizer.text(text)[1:-1]]


def test_a_file_that_does_not_say_is_cased_if_it_has_capitals():
    assert wordpiece("▁a", "e", "é")("Aé") == ["▁a", "e"]
    assert wordpiece("▁a", "▁A", "e", "é")("Aé") == ["▁A", "é"]
    assert wordpiece("▁a", "▁A", **{"normalizer.lowercase": True})("A") == ["▁a"]


def test_hangul_keeps_every_letter():
    letters = ["▁\u1112", "\u1161", "\u11ab"]
    assert wordpiece(*letters)("한") == letters


def test_a_quoted_separator_stays_text():
    assert wordpiece("▁[", "▁sep", "▁]")("[SEP]") == ["▁[", "▁sep", "▁]"]


def test_a_document_is_written_in_the_second_vocabulary():
    tokenizer = Encoder.read(real.reranker_gguf(), Task.RERANK).tokenizer
    assert tokenizer.text("cat") == [101, 4937, 102]
    assert tokenizer.document("cat") == [30522 + 4937, 30522 + 102]


async def test_a_cross_encoder_tells_the_query_from_the_document(tmp_path):
    query, documents = (
        "How many people live in Berlin?",
        [
            "Berlin has a population of 3,520,031 registered inhabitants.",
            "Berlin is well known for its museums.",
        ],
    )
    launch = launch_of(real.llamacpp_variant(weights=real.RERANKER, context=256), tmp_path)
    async with started(launch) as instance:
        ranking = await instance.rerank(query, documents)
        count = await instance.count_tokens(Generation("completion", {"prompt": query}))
        with pytest.raises(ContextOverflow) as overflow:
            await instance.rerank("cat", ["cat", "cat " * 300])
    assert ranking.scores == pytest.approx([0.9998, 0.0131], abs=0.001)
    assert (count, overflow.value.prompt_tokens, overflow.value.context) == (9, 304, 256)
