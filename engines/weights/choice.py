"""Which of the files in a repository or folder are the model, judged by their names."""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import PurePosixPath

from engines.errors import BadWeights
from engines.weights.quantisations import QUANTISATIONS

# Beside the tensors: configuration, tokenizer, chat templates, and the code that vLLM runs if it
# is trusted. Sentence-transformers keeps its pooling in numbered folders.
_COMPANION = re.compile(
    r"(?!\.)(additional_chat_templates/|\d+_\w+/)?[^/]+\.(json|txt|model|jinja|tiktoken|py)"
    r"|\d+_\w+/[^/]+\.safetensors|tokenizer\.model\.v\d+"
)
_CONFIGS = ("config.json", "adapter_config.json")
_SAFETENSORS_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5,6})\.safetensors")
_PICKLES = (".bin", ".pt", ".pth")

_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|B?F16|FP16|F32|(?:MX|NV)FP4(?:_MOE)?)"
    r"(?![A-Z0-9])"
)
# Importance matrices and draft heads are GGUF files too, but cannot be served.
_ACCESSORY = re.compile(r"^(imatrix|mtp-)|imatrix\.gguf$", re.IGNORECASE)
# Q4_K_M is what llama.cpp and Ollama take unasked. The rest go by nearness to it.
_MODEL_ORDER = ("Q4_K_M", "Q4_K", "IQ4", "MXFP4", "Q4", "Q5_K_M", "Q5", "Q6", "Q8", "Q3", "IQ3")
# A projector is small, and suffers from quantisation.
_PROJECTOR_ORDER = ("F16", "FP16", "BF16", "Q8", "F32")


class NoWeights(BadWeights):
    """There is nothing there that looks like a model."""


def choose(
    where: str, sizes: Mapping[str, int], quant: str | None = None, projector: bool = False
) -> dict[str, int]:
    """The files to load, in order. Safetensors come before GGUF, since more engines read them.

    They are also the choice for a `quant` that is not there but can be made of them.
    """
    ggufs = [name for name in sizes if is_gguf_name(name)]
    tensors = _safetensors(sizes)
    configured = any(name in sizes for name in _CONFIGS)
    if quant and quant.upper() in QUANTISATIONS and tensors and configured and not projector:
        published = _quantised_as(quant, list(map(stem_of, model_files(ggufs))))
        quant = quant if published else None
    if ggufs and (quant or projector or not (tensors and configured)):
        names = choose_gguf(where, ggufs, quant, projector)
    elif projector:
        raise BadWeights(f"{where} holds no vision projector, which is a file mmproj*.gguf.")
    elif quant and tensors and configured:
        raise BadWeights(
            f"{where} holds no GGUF files, and `{quant}` cannot be made of its safetensors. These "
            f"can: {', '.join(QUANTISATIONS)}. Or write `@{quant}` if it is a branch."
        )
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
    shards = [match.groups() for name in tensors if (match := _SAFETENSORS_SHARD.fullmatch(name))]
    for stem, total in set(shards):
        if (present := shards.count((stem, total))) < int(total):
            raise BadWeights(
                f"{where} has only {present} of its {int(total)} safetensors files. "
                "Download the rest."
            )


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf") and not PurePosixPath(name).name.startswith(".")


def shards_of(name: str) -> list[str]:
    """Every part of the file that `name` is a part of, or just `name`."""
    if match := _SHARD.fullmatch(name):
        stem, total, suffix = match.groups()
        parts = [f"{stem}-{part:05}-of-{total}{suffix}" for part in range(1, int(total) + 1)]
        return parts or [name]
    return [name]


def require_shards(where: str, shards: list[str], present: Collection[str]) -> None:
    if missing := [name for name in shards if name not in present]:
        raise BadWeights(
            f"{where} lacks {len(missing)} of its {len(shards)} parts, such as {missing[0]}. "
            "All of them must be in one folder."
        )


def choose_gguf(where: str, names: list[str], quant: str | None, projector: bool) -> list[str]:
    """The shards of the file that `quant` means: a quantisation, or a file's name."""
    # Where a file is published both whole and split, the whole one sorts last and so is kept.
    by_stem = {stem_of(name): name for name in sorted(names)}
    stems = [stem for stem, name in by_stem.items() if _is_wanted(name, projector)]
    named = [stem for stem in by_stem if quant and _is_called(stem, quant)]
    if not named and not stems:
        kind = "vision projector (mmproj*.gguf)" if projector else "model"
        raise BadWeights(f"{where} holds no {kind}, only {_listed(names)}.")
    matches = named or (_quantised_as(quant, stems) if quant else _usual(stems, projector))
    if not matches:
        choices = _listed({quant_of(stem) or by_stem[stem] for stem in stems})
        raise BadWeights(f"{where} has no quantisation {quant}. It has {choices}.")
    if len(matches) > 1:
        raise BadWeights(
            f"{where} has several files that could be meant: "
            f"{_listed([by_stem[stem] for stem in matches])}. Name one, by its path or as "
            "owner/repo:FILE."
        )
    shards = shards_of(by_stem[matches[0]])
    require_shards(where, shards, set(names))
    return shards


def require_one_model(where: str, names: list[str]) -> None:
    """A repository holds one model, but a folder may hold a whole collection."""
    models = [name for name in names if _is_wanted(name, projector=False)]
    if len(set(map(model_name, models))) > 1:
        files = _listed({shards_of(name)[0] for name in models})
        raise BadWeights(f"{where} holds several models. Name one of its files: {files}.")


def model_name(name: str) -> str:
    """A file's or model's name, less what differs between one model's files and spellings."""
    plain = _QUANT.sub(
        "", PurePosixPath(stem_of(name) if is_gguf_name(name) else name).name.upper()
    )
    return re.sub(r"MMPROJ|MODEL|GGUF|GGML|[\W_]", "", plain)


def model_files(names: Iterable[str]) -> list[str]:
    """One file of each model among these GGUFs, whole or not: its first part that is there."""
    models = sorted((name for name in names if _is_wanted(name, projector=False)), reverse=True)
    return sorted({shards_of(name)[0]: name for name in models}.values())


def models_among(names: Collection[str]) -> list[list[str]]:
    """The shards of each GGUF that is whole, and is a model."""
    firsts = sorted({shards_of(name)[0] for name in names if _is_wanted(name, projector=False)})
    return [shards for shards in map(shards_of, firsts) if {*shards} <= {*names}]


def projectors_among(names: Collection[str]) -> list[str]:
    """In order of preference."""

    def rank(name: str) -> tuple[list[bool], str]:
        quant = quant_of(stem_of(name))
        return [not quant.startswith(prefix) for prefix in _PROJECTOR_ORDER], name

    return sorted((name for name in names if _is_wanted(name, projector=True)), key=rank)


def stem_of(name: str) -> str:
    """A GGUF's name without its ending, or the number of its part."""
    match = _SHARD.fullmatch(name)
    return match[1] if match else name[: -len(".gguf")]


def quant_of(stem: str) -> str:
    """The last quantisation in the name, since a model's own name may hold another."""
    return str(["", *_QUANT.findall(stem.upper())][-1])


def _is_wanted(name: str, projector: bool) -> bool:
    base = PurePosixPath(name).name
    return ("mmproj" in base.lower()) == projector and not _ACCESSORY.search(base)


def _is_called(stem: str, text: str) -> bool:
    wanted = (stem_of(text) if is_gguf_name(text) else text).lower()
    return wanted in (stem.lower(), PurePosixPath(stem).name.lower())


def _quantised_as(quant: str, stems: list[str]) -> list[str]:
    for spelling in (quant.upper(), f"UD-{quant.upper()}"):
        if matches := [stem for stem in stems if quant_of(stem) == spelling]:
            return matches
    return []


def _usual(stems: list[str], projector: bool) -> list[str]:
    order = _PROJECTOR_ORDER if projector else (*_MODEL_ORDER, *_PROJECTOR_ORDER)
    quants = sorted({quant_of(stem) for stem in stems})
    for prefix in order:
        for quant in quants:
            if quant.removeprefix("UD-").startswith(prefix):
                return _quantised_as(quant, stems)
    return stems


def _listed(names: Collection[str]) -> str:
    return ", ".join(sorted(names))
