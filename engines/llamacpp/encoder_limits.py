"""Which embedding and reranking models llama.cpp can serve as transformers would.

It would load the others too, and return wrong numbers with no error.
"""

from engines.errors import BadWeights
from engines.headers import files
from engines.headers.fields import Fields
from engines.headers.gguf import Skipped
from engines.spec import Task
from engines.weights import Weights

_ACTIVATIONS = ("Identity", "Tanh", "ReLU")
_POOLING_MODES = ("mean_tokens", "cls_token", "lasttoken")
_USE_VLLM = "Serve it with vLLM."


def require_exact(weights: Weights, task: Task) -> None:
    """Raises `BadWeights`, from the headers alone. Blocks."""
    if task is Task.RERANK:
        problem = _gguf_reranker(weights) if weights.is_gguf else _reranker(weights)
    else:
        problem = None if weights.is_gguf or task is Task.CHAT else _embedder(weights)
    if problem:
        raise BadWeights(f"llama.cpp would give wrong results for {weights.source}: {problem}")


def dense_folders(weights: Weights) -> list[str]:
    """Where a sentence-transformers model keeps the layers that follow its pooling."""
    return [folder for kind, folder in _modules(weights) if kind == "Dense"]


def _modules(weights: Weights) -> list[tuple[str, str]]:
    """Each step of a sentence-transformers model: its class, and its folder."""
    steps = map(Fields, Fields(files.documents(weights, ["modules.json"])).items("modules.json"))
    return [(step.text("type").rpartition(".")[2], step.text("path")) for step in steps]


def _config(weights: Weights, folder: str = "") -> dict[str, object]:
    name = f"{folder}/config.json".lstrip("/")
    config = files.documents(weights, [name]).get(name)
    return config if isinstance(config, dict) else {}


def _embedder(weights: Weights) -> str | None:
    modules = _modules(weights)
    if modules and modules[-1][0] == "Normalize":  # Every vector is normalised at the end.
        modules.pop()
    for kind, folder in modules:
        if kind not in ("Transformer", "Pooling", "Dense"):
            return f"it has no {kind} module, which modules.json lists. {_USE_VLLM}"
        config = _config(weights, folder)
        if kind == "Pooling":
            modes = [key for key, on in config.items() if key.startswith("pooling_mode_") and on]
            if len(modes) > 1 or not all(mode.endswith(_POOLING_MODES) for mode in modes):
                return f"it cannot pool by {' and '.join(modes)}."
        elif kind == "Dense":
            activation = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
            if f"{folder}/model.safetensors" not in weights.files:
                return f"{folder} has no model.safetensors. Use a copy of the model that has."
            if activation not in _ACTIVATIONS or config.get("use_residual"):
                return f"{folder} is not a plain layer with one of {', '.join(_ACTIVATIONS)}."
    return None


def _reranker(weights: Weights) -> str | None:
    config = Fields(_config(weights))
    if not any(str(n).endswith("SequenceClassification") for n in config.items("architectures")):
        return None  # The converter makes a classifier for some families, so the GGUF decides.
    labels = config.get("id2label")
    return _labels(len(labels) if isinstance(labels, dict) else 2)  # transformers' default


def _gguf_reranker(weights: Weights) -> str | None:
    shards = files.gguf_headers(weights)
    metadata = Fields(shards[0].metadata)
    tensors = {tensor.name for shard in shards for tensor in shard.tensors}
    architecture = metadata.text("general.architecture")
    labels = metadata.get(f"{architecture}.classifier.output_labels")
    if not tensors & {"cls.weight", "cls.output.weight"}:
        return "it has no classifier. Use a GGUF that was converted as a reranker."
    needs_help = "cls.weight" not in tensors or metadata.text("tokenizer.ggml.model") == "bert"
    if architecture == "bert" and needs_help and not metadata.get("gearshift.rerank.0.activation"):
        return (
            "a ready-made GGUF of a BERT cross-encoder lacks its pooler or its token types. Name "
            "the original safetensors instead, which Gearshift converts whole."
        )
    # Qwen's rerankers choose between yes and no, and llama.cpp gives the share of yes.
    if isinstance(labels, Skipped) and not architecture.startswith("qwen"):
        return _labels(labels.length)
    return None


def _labels(count: int) -> str | None:
    if count == 1:
        return None
    return f"it classifies into {count} labels, and a reranker gives one score. Use a reranker."
