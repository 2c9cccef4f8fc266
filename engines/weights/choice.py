"""Which of the files in a repository or folder are the model."""

import re
from collections.abc import Collection, Mapping

from engines.errors import BadWeights
from engines.weights.gguf_names import choose_gguf, is_gguf_name

# Beside the tensors: configuration, tokenizer, chat templates, and the code that vLLM runs if it
# is trusted. Sentence-transformers keeps its pooling in numbered folders.
_COMPANION = re.compile(
    r"(?!\.)(additional_chat_templates/|\d+_\w+/)?[^/]+\.(json|txt|model|jinja|tiktoken|py)"
    r"|\d+_\w+/[^/]+\.safetensors|tokenizer\.model\.v\d+"
)
_CONFIGS = ("config.json", "adapter_config.json")
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5,6})\.safetensors")
_PICKLES = (".bin", ".pt", ".pth")


class NoWeights(BadWeights):
    """There is nothing there that looks like a model."""


def choose(
    where: str, sizes: Mapping[str, int], quant: str | None = None, projector: bool = False
) -> dict[str, int]:
    """The files to load, in order. Safetensors come before GGUF, since more engines read them."""
    ggufs = [name for name in sizes if is_gguf_name(name)]
    tensors = _safetensors(sizes)
    configured = any(name in sizes for name in _CONFIGS)
    if ggufs and (quant or projector or not (tensors and configured)):
        names = choose_gguf(where, ggufs, quant, projector)
    elif projector:
        raise BadWeights(f"{where} holds no vision projector, which is a file mmproj*.gguf.")
    elif quant:
        raise BadWeights(
            f"{where} holds no GGUF files, so `:{quant}` selects nothing. Leave it out, or write "
            f"`@{quant}` if it is a branch."
        )
    elif tensors and configured:
        _require_every_shard(where, tensors)
        names = sorted(filter(_COMPANION.fullmatch, sizes)) + tensors
    elif tensors:
        raise BadWeights(f"{where} has no config.json beside its safetensors. Copy it there.")
    elif configured and any(name.endswith(_PICKLES) for name in sizes):
        raise BadWeights(
            f"{where} has only pickled PyTorch weights, which can run code as they load. Use a "
            "copy of the model in safetensors or GGUF."
        )
    else:
        raise NoWeights(f"{where} holds no GGUF or safetensors weights.")
    return {name: sizes[name] for name in names}


def _safetensors(names: Collection[str]) -> list[str]:
    tensors = sorted(name for name in names if re.fullmatch(r"[^./][^/]*\.safetensors", name))
    # Mistral publishes each model twice, once as "consolidated" under its own tensor names.
    return [name for name in tensors if not name.startswith("consolidated")] or tensors


def _require_every_shard(where: str, tensors: list[str]) -> None:
    shards = [match.groups() for name in tensors if (match := _SHARD.fullmatch(name))]
    for stem, total in set(shards):
        if (present := shards.count((stem, total))) < int(total):
            raise BadWeights(
                f"{where} has only {present} of its {int(total)} safetensors files. "
                "Download the rest."
            )
