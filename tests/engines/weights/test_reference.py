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
        ("a/b/", ("a/b", None, None)),
        ("http://www.huggingface.co/a/b/#usage", ("a/b", None, None)),
        ("huggingface.co/a/b?library=transformers", ("a/b", None, None)),
        ("https://huggingface.co/a/b/tree/main", ("a/b", None, None)),
        ("https://huggingface.co/a/b/tree/4.0bpw/", ("a/b", "4.0bpw", None)),
        ("https://huggingface.co/a/b/tree/refs%2Fpr%2F3", ("a/b", "refs/pr/3", None)),
        ("https://huggingface.co/a/b/tree/main/UD-Q4_K_XL", ("a/b", None, "UD-Q4_K_XL")),
        ("https://huggingface.co/a/b/commit/0a1b", ("a/b", "0a1b", None)),
        ("https://huggingface.co/a/b/discussions/3", ("a/b", None, None)),
        ("https://huggingface.co/a/b/blob/v2/model.safetensors", ("a/b", "v2", None)),
        ("https://hf.co/a/b/resolve/main/x/m%201.gguf?download=true", ("a/b", None, "x/m 1.gguf")),
        ("https://huggingface.co/a/b?show_file_info=m.gguf", ("a/b", None, "m.gguf")),
        ("hf://a/b/m.gguf", ("a/b", None, "m.gguf")),
        ("hf://a/b@v2/m.gguf", ("a/b", "v2", "m.gguf")),
        ("hf.co/a/b@refs/pr/3:Q8_0", ("a/b", "refs/pr/3", "Q8_0")),
        ("http://127.0.0.1:9/hub/a/b/tree/v2", ("a/b", "v2", None)),
    ],
)
def test_a_reference_is_taken_apart(text, parts, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:9/hub/")
    assert Reference.parse(text) == Reference(*parts)


@pytest.mark.parametrize(
    "text",
    ["", "llama", "./a/b", "/a/b", "~/b", "a/b/c", "a/b@", "a/b:", "a/b@x/../..", "models/x.gguf"],
)
def test_a_path_or_a_fragment_is_no_reference(text):
    assert not is_hub_reference(text)
