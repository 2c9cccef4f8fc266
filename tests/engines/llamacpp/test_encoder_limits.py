import json

import pytest

from engines.errors import BadWeights
from engines.llamacpp.encoder_limits import require_exact
from engines.spec import Task
from engines.weights import locate
from tests.support import made_up

POOLER, CLASSIFIER = {"cls.weight": ((8, 8), "F32")}, {"cls.output.weight": ((8,), "F32")}


def reranker(path, architecture, tokenizer, tensors, labels=None):
    metadata = {"general.architecture": architecture, "tokenizer.ggml.model": tokenizer}
    metadata[f"{architecture}.classifier.output_labels"] = labels
    return locate(str(made_up.write_gguf(path / "m.gguf", metadata, tensors)))


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        (("bert", "bert", CLASSIFIER), "Name the original"),
        (("bert", "bert", POOLER | CLASSIFIER), "Name the original"),
        (("bert", "t5", CLASSIFIER), "Name the original"),
        (("bert", "t5", POOLER | CLASSIFIER, range(2)), "into 2 labels"),
        (("qwen3", "gpt2", {"output.weight": ((8,), "F32")}), "no classifier"),
    ],
)
def test_a_gguf_that_would_rank_wrongly_is_refused(tmp_path, parts, cause):
    with pytest.raises(BadWeights, match=cause):
        require_exact(reranker(tmp_path, *parts), Task.RERANK)
    require_exact(reranker(tmp_path, *parts), Task.EMBEDDING)


@pytest.mark.parametrize(
    "parts",
    [
        ("bert", "t5", POOLER | CLASSIFIER),
        ("jina-bert-v2", "gpt2", POOLER),
        ("qwen3", "gpt2", CLASSIFIER, range(2)),
    ],
)
def test_other_ready_made_rerankers_are_taken(tmp_path, parts):
    assert require_exact(reranker(tmp_path, *parts), Task.RERANK) is None


def test_a_classifier_with_several_labels_is_no_reranker(tmp_path):
    config = {"architectures": ["BertForSequenceClassification"], "id2label": dict.fromkeys("012")}
    folder = made_up.folder(tmp_path, made_up.TINY, config=config)
    with pytest.raises(BadWeights, match="into 3 labels"):
        require_exact(locate(str(folder)), Task.RERANK)


@pytest.mark.parametrize(
    ("kind", "config", "cause"),
    [
        ("LayerNorm", {}, "no LayerNorm module"),
        ("Pooling", {"pooling_mode_max_tokens": True}, "cannot pool by pooling_mode_max_tokens"),
        ("Pooling", {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}, " and "),
        ("Dense", {}, "no model.safetensors"),
    ],
)
def test_a_module_that_would_be_left_out_is_refused(tmp_path, kind, config, cause):
    folder = made_up.folder(tmp_path, made_up.TINY)
    (folder / "2_Step").mkdir()
    (folder / "2_Step/config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text(json.dumps([{"type": f"st.{kind}", "path": "2_Step"}]))
    with pytest.raises(BadWeights, match=cause):
        require_exact(locate(str(folder)), Task.EMBEDDING)
