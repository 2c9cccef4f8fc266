import pytest

from engines.errors import BadWeights
from engines.progress import Progress
from engines.weights import locate


def save(folder, *names):
    for name in names:
        (folder / name).write_bytes(b"GGUF")


def test_any_shard_names_the_whole_model(tmp_path):
    shards = ["my model-00001-of-00002.gguf", "my model-00002-of-00002.gguf"]
    save(tmp_path, *shards)
    weights = locate(str(tmp_path / shards[1]))
    assert weights.files == dict.fromkeys(shards, 4)
    assert weights.fetch(Progress()) == tmp_path / shards[0]


def test_a_gguf_is_known_by_its_content_whatever_its_name(tmp_path):
    save(tmp_path, "sha256-0123")
    assert locate(str(tmp_path / "sha256-0123")).is_gguf


def test_a_safetensors_file_stands_for_its_folder(tmp_path):
    save(tmp_path, "config.json", "model.safetensors")
    weights = locate(str(tmp_path / "model.safetensors"))
    assert (weights.is_gguf, weights.fetch(Progress())) == (False, tmp_path)


def test_a_folder_of_quantisations_is_chosen_from_like_a_repository(tmp_path):
    save(tmp_path, "m-Q4_K_M.gguf", "m-Q8_0.gguf", "mmproj-F16.gguf")
    assert list(locate(str(tmp_path)).files) == ["m-Q4_K_M.gguf"]
    assert list(locate(f"{tmp_path}:q8_0").files) == ["m-Q8_0.gguf"]


def test_one_model_is_never_picked_from_a_collection(tmp_path):
    save(tmp_path, "llama-Q4_K_M.gguf", "qwen-Q8_0.gguf")
    with pytest.raises(BadWeights, match="several models"):
        locate(str(tmp_path))


def test_the_identity_follows_the_content(tmp_path):
    path = tmp_path / "m.gguf"
    path.write_bytes(b"GGUF")
    first = locate(str(path)).identity
    assert locate(str(tmp_path)).identity == first
    path.write_bytes(b"GGUF, retrained")
    assert locate(str(path)).identity != first


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("absent.gguf", "There is no file or folder"),
        ("notes.txt", "is not a GGUF file"),
        ("", "holds no GGUF or safetensors"),
        ("x" * 5000, "cannot be read|There is no file"),
    ],
    ids=["absent", "text", "empty folder", "endless name"],
)
def test_a_wrong_path_is_explained(tmp_path, name, complaint):
    (tmp_path / "notes.txt").write_text("hello")
    with pytest.raises(BadWeights, match=complaint):
        locate(str(tmp_path / name))
