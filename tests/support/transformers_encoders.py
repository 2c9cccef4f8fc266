"""What transformers makes of some texts. It runs in the converter's environment.

`transformers_encoders.py FOLDER < JOB` reads a JSON job, and writes FOLDER/results.json. The
rerankers under `made_up` are first made in FOLDER: tiny, random, and with a real tokenizer.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer


def make_up(folder, source, model_type, **settings):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = json.loads(Path(source, "config.json").read_text())["vocab_size"]
    # Large weights, so that a wrong token or activation moves the score.
    config = AutoConfig.for_model(
        model_type, **sizes, **settings, vocab_size=tokens, num_labels=1, initializer_range=0.15
    )
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    for file in Path(source).iterdir():
        if file.name.startswith(("tokenizer", "sentencepiece", "vocab", "merges")):
            shutil.copyfile(file, folder / file.name)


def scores(folder, queries):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSequenceClassification.from_pretrained(folder)

    def score(query, document):
        return model(**tokenizer(query, document, return_tensors="pt")).logits.sigmoid().item()

    return [[score(query, each) for each in documents] for query, documents in queries.items()]


def vectors(folder, texts):
    """Mean pooling and any Dense layer, as sentence-transformers does for these models."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModel.from_pretrained(folder)
    states = (model(tokenizer(text, return_tensors="pt").input_ids)[0][0] for text in texts)
    pooled = torch.stack([each.mean(dim=0) for each in states])
    if (file := Path(folder, "2_Dense", "model.safetensors")).exists():
        dense = load_file(file)
        pooled = torch.tanh(pooled @ dense["linear.weight"].T + dense["linear.bias"])
    return torch.nn.functional.normalize(pooled).tolist()


if __name__ == "__main__":
    job, results = json.load(sys.stdin), {}
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    for name, settings in job["made_up"].items():
        make_up(folder := Path(sys.argv[1], name), **settings)
        job["rerankers"][name] = str(folder)
    for name, folder in job["rerankers"].items():
        results[name] = {"weights": folder, "scores": scores(folder, job["queries"])}
    for name, folder in job["embedders"].items():
        results[name] = {"weights": folder, "vectors": vectors(folder, job["texts"])}
    Path(sys.argv[1], "results.json").write_text(json.dumps(results))
