"""Asks the hub who has published quantisations of a model. All of it blocks."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from engines.errors import BadWeights
from engines.weights.choice import NoWeights, choose, is_gguf_name, models_among, quant_of, stem_of
from engines.weights.listing import ANSWER_SECONDS, explained, list_files
from engines.weights.reference import Reference, endpoint

# The hub gives a repository this tag from the `base_model` in its card.
_QUANTISED_FROM = "base_model:quantized:"
_KINDS = ("gguf", "exl2", "exl3", "awq", "gptq", "fp8", "compressed-tensors")
_OTHER_RUNTIMES = ("mlx", "onnx", "openvino", "coreml", "mlc-llm", "bitsandbytes")
# A popular model has hundreds, and those for ExLlama are far down the list.
_MOST_SEARCHED = 1000
_REPOSITORIES_PER_KIND = 4
_MOST_BRANCHES = 12
_READERS = 8


@dataclass(frozen=True)
class Published:
    source: str
    size_bytes: int
    quant: str = ""
    """That of a GGUF, by its name. Other formats have theirs in their headers."""

    @property
    def publisher(self) -> str:
        return self.source.partition("/")[0]


def base_of(reference: Reference) -> str:
    """The repository that this one is a quantisation of, or else this one."""
    from huggingface_hub import HfApi

    with explained(reference):
        info = HfApi(endpoint=endpoint()).model_info(reference.repo, timeout=ANSWER_SECONDS)
    tags = (tag for tag in info.tags or () if tag.startswith(_QUANTISED_FROM))
    return next(tags, info.id).removeprefix(_QUANTISED_FROM)


def quantisations_of(base: str) -> list[list[Published]]:
    """Those of the most downloaded repositories of each format, with a list for each revision."""
    from huggingface_hub import HfApi

    with explained(Reference(base)):
        found = list(
            HfApi(endpoint=endpoint()).list_models(
                filter=_QUANTISED_FROM + base, sort="downloads", limit=_MOST_SEARCHED
            )
        )
    repos, counts = [], Counter[str]()
    for model in found:
        tags = {tag.lower() for tag in model.tags or ()}
        kind = next((kind for kind in _KINDS if kind in tags or kind in model.id.lower()), "")
        if Reference.parse(model.id) and (kind == "gguf" or tags.isdisjoint(_OTHER_RUNTIMES)):
            counts[kind] += 1
            repos += [model.id] * (counts[kind] <= _REPOSITORIES_PER_KIND)
    with ThreadPoolExecutor(_READERS) as threads:
        return [group for groups in threads.map(_in_repository, repos) for group in groups if group]


def _in_repository(repo: str) -> list[list[Published]]:
    """EXL2 and EXL3 repositories keep each size on a branch. One that cannot be read has none."""
    from huggingface_hub import HfApi

    with suppress(BadWeights):
        with suppress(NoWeights):
            return [_in_revision(Reference(repo))]
        with explained(Reference(repo)):
            branches = HfApi(endpoint=endpoint()).list_repo_refs(repo).branches
        groups = []
        for name in sorted({branch.name for branch in branches} - {"main"})[:_MOST_BRANCHES]:
            with suppress(BadWeights):
                groups.append(_in_revision(Reference(repo, name)))
        return groups
    return []


def _in_revision(reference: Reference) -> list[Published]:
    sizes = {name: file.size for name, file in list_files(reference)[1].items()}
    models = models_among(list(filter(is_gguf_name, sizes)))
    if not models:
        return [Published(str(reference), sum(choose(reference.repo, sizes).values()))]
    quants = [quant_of(stem_of(shards[0])) for shards in models]
    forms = []
    for shards, quant in zip(models, quants, strict=True):
        tag = quant if quant and quants.count(quant) == 1 else shards[0]
        forms.append(Published(f"{reference}:{tag}", sum(map(sizes.__getitem__, shards)), quant))
    return sorted(forms, key=lambda form: form.size_bytes)
