import pytest

from engines.weights import is_hub_reference
from engines.weights.reference import Reference


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("a/b", ("a/b", None, None)),
        ("turboderp/Llama-3-8B-exl2@4.0bpw", ("turboderp/Llama-3-8B-exl2", "4.0bpw", None)),
        ("a/b@refs/pr/3:q4_k_m", ("a/b", "refs/pr/3", "q4_k_m")),
        ("a/b:sub/model.gguf", ("a/b", None, "sub/model.gguf")),
        ("hf.co/a/b:Q8_0", ("a/b", None, "Q8_0")),
        ("https://huggingface.co/a/b", ("a/b", None, None)),
    ],
)
def test_a_reference_is_taken_apart(text, parts):
    assert Reference.parse(text) == Reference(*parts)


@pytest.mark.parametrize(
    "text",
    ["", "llama", "./a/b", "/a/b", "~/b", "a/b/c", "a/b@", "a/b:", "a/b@x/../..", "models/x.gguf"],
)
def test_a_path_or_a_fragment_is_no_reference(text):
    assert not is_hub_reference(text)
