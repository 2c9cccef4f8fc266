"""Runs one of llama.cpp's converters, in their environment: `convert_child.py SCRIPT ...`.

The converter is patched first. `encoder.py` reads the `gearshift.*` keys that the patches add.
"""

import json
import runpy
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

_VOCABULARY_KEYS = ("tokens", "token_type")


def _refuse_code_from_weights() -> None:
    """For a dozen model families the converter passes `trust_remote_code=True`, unasked."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        sys.exit(
            "This model needs the Python code that comes with it, which is never run to convert."
        )

    # Every import of such code passes through these two.
    loader: Any = import_module("transformers.dynamic_module_utils")
    for name in ("get_cached_module_file", "get_class_in_module"):
        getattr(loader, name)  # if transformers renames one, fail rather than go unguarded
        setattr(loader, name, refuse)

    # Most of those models also work with a tokenizer of transformers' own.
    tokenizers = import_module("transformers").AutoTokenizer
    load = tokenizers.from_pretrained

    def load_untrusted(*args: Any, **options: Any) -> Any:
        try:
            return load(*args, **{**options, "trust_remote_code": False})
        except ValueError as error:
            if "trust_remote_code" in str(error):  # advice that the user could not follow
                refuse()
            raise

    tokenizers.from_pretrained = load_untrusted


def _keep_the_pooler_of_a_bert_reranker() -> None:
    """The converter drops it, but the classifier was trained on its output.

    llama.cpp has a place for the same dense layer and tanh, under RoBERTa's name for them.
    """
    bert = import_module("conversion.bert").BertModel
    index_tensors, filter_tensors = bert.index_tensors, bert.filter_tensors.__func__

    def rename_pooler(cls: type, item: tuple[str, Any]) -> Any:
        name, tensor = item
        return filter_tensors(cls, (name.replace("bert.pooler.", "classifier."), tensor))

    def index(model: Any, *args: Any, **options: Any) -> Any:
        if model.hparams.get("architectures") == ["BertForSequenceClassification"]:
            bert.filter_tensors = classmethod(rename_pooler)
        return index_tensors(model, *args, **options)

    bert.index_tensors = index


def _describe_berts_tokenizer() -> None:
    """Record how it normalises text, and give a reranker a second vocabulary for its documents.

    llama.cpp adds the embedding of token type 0 to every token. Each row of the second vocabulary
    has the difference between the two types added already, so its ids act as type 1.
    """
    bert = import_module("conversion.bert").BertModel
    set_vocab, modify_tensors = bert.set_vocab, bert.modify_tensors

    def tokenizer_of(model: Any) -> Any:
        return import_module("transformers").AutoTokenizer.from_pretrained(model.dir_model)

    def marks_documents(model: Any) -> bool:
        return _is_bert_reranker(model) and any(tokenizer_of(model)("a", "b")["token_type_ids"])

    def modify(model: Any, tensor: Any, name: str, layer: int | None) -> Any:
        if name == "embeddings.word_embeddings.weight" and marks_documents(model):
            types = model.model_tensors["embeddings.token_type_embeddings.weight"]().float()
            tensor = import_module("torch").cat([tensor, tensor + types[1] - types[0]])
        return modify_tensors(model, tensor, name, layer)

    def write_vocabulary(model: Any) -> None:
        if _has_sentencepiece(model):  # The multilingual MiniLM and E5 borrow XLM-RoBERTa's.
            model._xlmroberta_set_vocab()
            return
        # It refuses a vocabulary that it has not seen, over a setting that WordPiece ignores.
        model.get_vocab_base_pre = lambda _: "default"
        set_vocab(model)
        writer, normalizer = model.gguf_writer, tokenizer_of(model).backend_tokenizer.normalizer
        if hasattr(normalizer, "strip_accents"):
            strips = normalizer.strip_accents
            lowers = _json(model.dir_model / "sentence_bert_config.json").get("do_lower_case")
            writer.add_normalizer_lowercase(bool(normalizer.lowercase or lowers))
            writer.add_normalizer_strip_accents(normalizer.lowercase if strips is None else strips)
        if marks_documents(model):
            tokens, kinds = (writer.kv_data[0][f"tokenizer.ggml.{key}"] for key in _VOCABULARY_KEYS)
            count = len(tokens.value)
            tokens.value = [*tokens.value, *(f"[document {number}]" for number in range(count))]
            kinds.value = [*kinds.value, *[import_module("gguf").TokenType.UNUSED] * count]
            writer.add_uint32("gearshift.document_offset", count)

    bert.set_vocab, bert.modify_tensors = write_vocabulary, modify


def _record_the_layers_after_pooling() -> None:
    """They go among the metadata, since llama.cpp refuses a tensor that it has no place for."""
    text_model = import_module("conversion.base").TextModel
    prepare_metadata = text_model.prepare_metadata

    def prepare(model: Any, *args: Any, **options: Any) -> None:
        prepare_metadata(model, *args, **options)
        writer = model.gguf_writer
        for task, layers in (("rerank", _classifier(model)), ("embedding", _dense_modules(model))):
            for number, (weight, bias, activation) in enumerate(layers):
                key = f"gearshift.{task}.{number}"
                writer.add_array(f"{key}.weight", weight.flatten().tolist())
                writer.add_array(
                    f"{key}.bias", [0.0] * len(weight) if bias is None else bias.tolist()
                )
                writer.add_string(f"{key}.activation", activation)

    text_model.prepare_metadata = prepare


def _classifier(model: Any) -> Iterator[tuple[Any, Any, str]]:
    """Those of RoBERTa and ModernBERT are left to llama.cpp, which gets them right."""
    if _is_bert_reranker(model):
        layers = {"classifier.dense": "Tanh", "classifier": "Identity"}
    elif model.hparams.get("architectures") == ["DistilBertForSequenceClassification"]:
        layers = {"pre_classifier": "ReLU", "classifier": "Identity"}
    else:
        return
    load = import_module("conversion.base").LazyTorchTensor.to_eager
    for name, activation in layers.items():
        weight, bias = (
            load(model.model_tensors[f"{name}.{part}"]()) for part in ("weight", "bias")
        )
        yield weight, bias, activation


def _dense_modules(model: Any) -> Iterator[tuple[Any, Any, str]]:
    if any("dense_2.weight" in tensors for tensors in model.gguf_writer.tensors):
        return  # llama.cpp applies this family's itself.
    for module in _json(model.dir_model / "modules.json"):
        if module["type"].endswith(".Dense"):
            folder = model.dir_model / module["path"]
            tensors = import_module("safetensors.torch").load_file(folder / "model.safetensors")
            activation = _json(folder / "config.json").get("activation_function", "Tanh")
            yield tensors["linear.weight"], tensors.get("linear.bias"), activation.split(".")[-1]


def _is_bert_reranker(model: Any) -> bool:
    is_classifier = model.hparams.get("architectures") == ["BertForSequenceClassification"]
    return is_classifier and not _has_sentencepiece(model)


def _has_sentencepiece(model: Any) -> bool:
    vocabulary = _json(model.dir_model / "tokenizer.json").get("model", {}).get("vocab")
    return isinstance(vocabulary, list)  # of pieces with their scores


def _json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _announce_the_architecture() -> None:
    sys.path.insert(1, str(Path(sys.argv[0]).with_name("gguf-py")))
    writer = import_module("gguf").GGUFWriter
    add_architecture = writer.add_architecture

    def announce(self: Any) -> None:
        print("@architecture", self.arch, flush=True)
        add_architecture(self)

    writer.add_architecture = announce


if __name__ == "__main__":
    del sys.argv[0]
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    _announce_the_architecture()
    _refuse_code_from_weights()
    _keep_the_pooler_of_a_bert_reranker()
    _describe_berts_tokenizer()
    _record_the_layers_after_pooling()
    runpy.run_path(sys.argv[0], run_name="__main__")
