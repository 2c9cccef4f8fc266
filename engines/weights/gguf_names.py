"""What GGUF files' names say: quantisation, shards, and model or projector."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from engines.errors import BadWeights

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
    by_stem = {_stem(name): name for name in sorted(names)}
    stems = [stem for stem, name in by_stem.items() if _is_wanted(name, projector)]
    named = [stem for stem in by_stem if quant and _is_called(stem, quant)]
    if not named and not stems:
        kind = "vision projector (mmproj*.gguf)" if projector else "model"
        raise BadWeights(f"{where} holds no {kind}, only {_listed(names)}.")
    matches = named or (_quantised_as(quant, stems) if quant else _usual(stems, projector))
    if not matches:
        choices = _listed({_quant(stem) or by_stem[stem] for stem in stems})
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
    plain = {_QUANT.sub("", PurePosixPath(_stem(name)).name.upper()) for name in models}
    if len({re.sub(r"[-_.]", "", name) for name in plain}) > 1:
        files = _listed({shards_of(name)[0] for name in models})
        raise BadWeights(f"{where} holds several models. Name one of its files: {files}.")


def _stem(name: str) -> str:
    match = _SHARD.fullmatch(name)
    return match[1] if match else name[: -len(".gguf")]


def _quant(stem: str) -> str:
    """The last one that is named, since a model's own name may hold another."""
    return str(["", *_QUANT.findall(stem.upper())][-1])


def _is_wanted(name: str, projector: bool) -> bool:
    base = PurePosixPath(name).name
    return ("mmproj" in base.lower()) == projector and not _ACCESSORY.search(base)


def _is_called(stem: str, text: str) -> bool:
    wanted = (_stem(text) if is_gguf_name(text) else text).lower()
    return wanted in (stem.lower(), PurePosixPath(stem).name.lower())


def _quantised_as(quant: str, stems: list[str]) -> list[str]:
    for spelling in (quant.upper(), f"UD-{quant.upper()}"):
        if matches := [stem for stem in stems if _quant(stem) == spelling]:
            return matches
    return []


def _usual(stems: list[str], projector: bool) -> list[str]:
    order = _PROJECTOR_ORDER if projector else (*_MODEL_ORDER, *_PROJECTOR_ORDER)
    quants = sorted({_quant(stem) for stem in stems})
    for prefix in order:
        for quant in quants:
            if quant.removeprefix("UD-").startswith(prefix):
                return _quantised_as(quant, stems)
    return stems


def _listed(names: Collection[str]) -> str:
    return ", ".join(sorted(names))
