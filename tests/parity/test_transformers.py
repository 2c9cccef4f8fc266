"""Embeddings and rankings from each real engine, against transformers. `-s` prints the gaps."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from engines.atomic import make_once
from engines.installs import environment
from engines.llamacpp.convert import as_gguf
from engines.progress import Progress
from engines.weights import locate
from engines.weights.base import fingerprint
from tests.support import DEV_CACHE, real
from tests.support.launching import launch_of, started

pytestmark = [pytest.mark.full, pytest.mark.timeout(3600)]

QUERIES = {
    "What is the capital of Australia?": [
        "Sydney is the largest city in Australia.",
        "Canberra is the capital of Australia.",
        "Australia's kangaroos outnumber its people.",
    ],
    "How many people live in Berlin?": [
        "Berlin has a population of 3,520,031 registered inhabitants.",
        "Berlin is well known for its museums.",
        "Bananas are yellow.",
    ],
    "who wrote hamlet": [
        "Hamlet is a prince of Denmark.",
        "Shakespeare finished the tragedy around 1600.",
        "A hamlet is smaller than a village.",
    ],
    "Où est le CAFÉ Müller?": [
        "Le café Müller est à Zürich, près du lac.",
        "Cafe Muller is a dance by Pina Bausch.",
        "Ångström's naïve façade, São Paulo",
    ],
    "東京の人口は?": [
        "東京の人口は約1400万人です。",
        "北京是中国的首都。",
        "서울은 한국의 수도입니다.",
    ],
    "python: read a JSON file": [
        'with open("a.json") as f:\n\tdata = json.load(f)  # UTF-8',
        "Pythons eat rodents 🐍🐀 \u2014 “whole”\u2026",
        f"See https://example.org/?key={'a1b2' * 30} for files.",
    ],
    "boiling point of water": [
        "Water boils at 100 °C, or 212 °F, at sea level. " * 12,
        "Вода кипит при ста градусах.",
        "Ice melts at zero; पानी उबलता है; الماء يغلي",
    ],
}
TEXTS = [*QUERIES, *(document for documents in QUERIES.values() for document in documents)]
EMBEDDERS = {
    "minilm": real.MINILM,
    "cased-with-dense": "sentence-transformers/distiluse-base-multilingual-cased-v2",
    "sentencepiece": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
}
_ROBERTA = {"intermediate_size": 128, "max_position_embeddings": 514, "type_vocab_size": 1}
MADE_UP = {
    "xlm-roberta": ("FacebookAI/xlm-roberta-base", _ROBERTA),
    "roberta": ("FacebookAI/roberta-base", _ROBERTA),
    "distilbert": ("google-bert/bert-base-cased", {"hidden_dim": 128}),
}
ENGINES = {
    "llamacpp": real.llamacpp_variant,
    "tuned": lambda **settings: real.llamacpp_variant(
        executable=str(real.native_llama_server()), **settings
    ),
    "vllm": real.vllm_variant,
}


@pytest.fixture(scope="module")
def expected():
    def fetched(source, tensors=True):
        return str(locate(source).fetch(Progress(), tensors=tensors))

    real.reranker_gguf()  # It installs the converter's environment.
    job = {
        "queries": QUERIES,
        "texts": TEXTS,
        "embedders": {name: fetched(source) for name, source in EMBEDDERS.items()},
        "rerankers": {"ms-marco": fetched(real.RERANKER)},
        "made_up": {
            name: {"source": fetched(source, tensors=False), "model_type": name, **settings}
            for name, (source, settings) in MADE_UP.items()
        },
    }
    script = Path(real.__file__).with_name("transformers_encoders.py")
    folder = DEV_CACHE / "transformers" / fingerprint(job, script.read_text())
    command = [environment.installed("converter"), "-I", script, folder]
    make_once(
        folder,
        lambda: subprocess.run(command, input=json.dumps(job), text=True, check=True),
        Progress(),
    )
    return json.loads((folder / "results.json").read_text())


def cases(usual, *others):
    """vLLM takes minutes to start, so it serves only the usual model."""
    builds = [(engine, name) for engine in ("llamacpp", "tuned") for name in (usual, *others)]
    return pytest.mark.parametrize(("engine", "name"), [*builds, ("vllm", usual)])


@cases(*EMBEDDERS)
async def test_embeddings_match(engine, name, expected, tmp_path):
    variant = ENGINES[engine](weights=expected[name]["weights"], context=512)
    async with started(launch_of(variant, tmp_path)) as instance:
        made = await instance.embed(TEXTS)
    cosines = (np.array(made.vectors) * expected[name]["vectors"]).sum(axis=1)
    print(f"{name} on {engine}: the least cosine is {cosines.min():.4f}")
    assert cosines.min() >= 0.99, TEXTS[cosines.argmin()]


@cases("ms-marco", *MADE_UP)
async def test_rankings_match(engine, name, expected, tmp_path):
    variant = ENGINES[engine](weights=expected[name]["weights"], context=512)
    async with started(launch_of(variant, tmp_path)) as instance:
        scores = np.array([(await instance.rerank(*each)).scores for each in QUERIES.items()])
    wanted = np.array(expected[name]["scores"])
    logit_gap = abs(np.log(scores / (1 - scores)) - np.log(wanted / (1 - wanted))).max()
    print(f"{name} on {engine}: off by {abs(scores - wanted).max():.4f}; logits {logit_gap:.3f}")
    assert scores == pytest.approx(wanted, abs=0.05)
    if name not in MADE_UP:
        assert scores.argmax(axis=1).tolist() == wanted.argmax(axis=1).tolist()


async def test_an_older_gguf_of_xlm_roberta_gets_its_second_separator(expected, tmp_path):
    converted = as_gguf(locate(expected["xlm-roberta"]["weights"]), Progress()).read_bytes()
    (older := tmp_path / "older.gguf").write_bytes(converted.replace(b"add_sep_", b"unknown_", 1))
    variant = real.llamacpp_variant(weights=str(older), context=512)
    async with started(launch_of(variant, tmp_path)) as instance:
        scores = np.array([(await instance.rerank(*each)).scores for each in QUERIES.items()])
    assert scores == pytest.approx(np.array(expected["xlm-roberta"]["scores"]), abs=0.02)
