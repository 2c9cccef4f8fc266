"""Runs one of llama.cpp's converters, in their environment: `convert_child.py SCRIPT ...`."""

import runpy
import sys
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn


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
    runpy.run_path(sys.argv[0], run_name="__main__")
