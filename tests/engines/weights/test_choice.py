import pytest

from engines.errors import BadWeights
from engines.weights.choice import choose

QUANTS = [
    "imatrix.gguf",
    "m-BF16.gguf",
    "m-F16.gguf",
    "m-IQ2_XS.gguf",
    "m-Q4_0.gguf",
    "m-Q4_0_4_4.gguf",
    "m-Q4_K_M.gguf",
    "m-Q4_K_S.gguf",
    "m-UD-Q5_K_XL.gguf",
    "mmproj-F16.gguf",
    "mmproj-F32.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
]


def chosen(names, quant=None, projector=False):
    return list(choose("a/b", dict.fromkeys(names, 1), quant, projector))


@pytest.mark.parametrize(
    ("quant", "expected"),
    [
        (None, "m-Q4_K_M.gguf"),
        ("q4_k_s", "m-Q4_K_S.gguf"),
        ("Q4_0", "m-Q4_0.gguf"),
        ("f16", "m-F16.gguf"),
        ("Q5_K_XL", "m-UD-Q5_K_XL.gguf"),
        ("ud-q5_k_xl", "m-UD-Q5_K_XL.gguf"),
        ("M-iq2_xs.GGUF", "m-IQ2_XS.gguf"),
    ],
)
def test_a_quantisation_picks_its_own_file_and_no_near_namesake(quant, expected):
    assert chosen(QUANTS, quant) == [expected]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["m.Q2_K.gguf", "m.Q5_K_M.gguf", "m.f16.gguf"], "m.Q5_K_M.gguf"),
        (["m-q8_0.gguf", "m-fp16.gguf", "mmproj-m-Q4_K_M.gguf"], "m-q8_0.gguf"),
        (["m-BF16-Q4_K_M.gguf", "m-BF16-Q8_0.gguf"], "m-BF16-Q4_K_M.gguf"),
        (["model.GGUF", "._model.gguf"], "model.GGUF"),
    ],
)
def test_the_default_is_the_nearest_to_four_bits(names, expected):
    assert chosen(names) == [expected]


def test_a_split_file_is_all_its_shards_in_order():
    assert chosen(QUANTS, "Q8_0") == sorted(QUANTS[-2:])


def test_a_file_published_both_whole_and_split_is_taken_once():
    names = ["m-q4_0.gguf", "m-q4_0-00001-of-00002.gguf", "m-q4_0-00002-of-00002.gguf"]
    assert chosen(names) == ["m-q4_0.gguf"]


def test_a_projector_is_chosen_only_when_one_is_wanted():
    assert chosen(QUANTS, projector=True) == ["mmproj-F16.gguf"]
    assert chosen(QUANTS, "f32", projector=True) == ["mmproj-F32.gguf"]


def test_safetensors_come_with_their_companions_and_without_other_copies():
    needed = ["1_Pooling/config.json", "config.json", "tokenizer.model", "model.safetensors"]
    others = ["README.md", "consolidated.safetensors", "onnx/config.json", "pytorch_model.bin"]
    assert chosen([*others, *needed, "m-Q8_0.gguf"]) == needed
    assert chosen([*others, *needed, "m-Q8_0.gguf"], "q8_0") == ["m-Q8_0.gguf"]


@pytest.mark.parametrize(
    ("names", "quant", "complaint"),
    [
        (QUANTS, "Q4_K", "It has BF16, F16, IQ2_XS, Q4_0, Q4_0_4_4, Q4_K_M, Q4_K_S, Q8_0, UD-Q5"),
        (QUANTS, "F32", "no quantisation F32"),
        (QUANTS[:-1], "Q8_0", "lacks 1 of its 2 parts, such as Q8_0/m-Q8_0-00001"),
        (["a-Q4_0.gguf", "b-Q4_0.gguf"], "Q4_0", "a-Q4_0.gguf, b-Q4_0.gguf. Name one"),
        (["mmproj-F16.gguf"], None, "holds no model"),
        (["config.json", "model.safetensors"], "4.0bpw", "write `@4.0bpw` if it is a branch"),
        (["config.json", "pytorch_model.bin"], None, "pickled"),
        (["model.safetensors"], None, "no config.json"),
        (["config.json", "model-00001-of-00003.safetensors"], None, "only 1 of its 3"),
    ],
)
def test_a_choice_that_cannot_be_made_is_explained(names, quant, complaint):
    with pytest.raises(BadWeights, match=complaint):
        chosen(names, quant)
