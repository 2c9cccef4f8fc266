"""The vision projector of a variant that names none: the model's own, converted or found nearby.

Unlike one that the user has named, it never keeps the model from serving text.
"""

import asyncio
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from engines.base import Launch
from engines.command_line import CommandLine, Flags, fingerprint, output_of
from engines.errors import BadWeights
from engines.fit import DeviceKind
from engines.headers import files, read_model_info
from engines.headers.fields import Fields
from engines.headers.gguf import Header
from engines.llamacpp import install
from engines.llamacpp.convert import projector_as_gguf, projector_bytes
from engines.model_info import ModelInfo
from engines.progress import Progress
from engines.spec import Spec, Task
from engines.weights import Weights, locate
from engines.weights.choice import model_name, models_among, projectors_among
from engines.weights.hub import HubWeights
from engines.weights.listing import Unreachable

PROJECTOR_FLAGS = ("-mm", "--mmproj", "-mmu", "--mmproj-url")
# `general.name` is often only a folder's name, such as "Merged". A real name has a size in it.
_SIZE = re.compile(r"(?<![a-z\d])[ae]?\d+[bm](?![a-z\d])", re.IGNORECASE)
_SHOWS_IMAGES = re.compile(r"image|vision|\bimg\b", re.IGNORECASE)
_NAME_ONE = "Name one that suits it as `mmproj`, or set `mmproj: off`."

# Why a model's projector did not work, by weights and build. A new gateway tries again.
_failures: dict[tuple[str, str], str] = {}


class _Blind(Exception):
    """The model may be meant to see, and cannot. The message says why."""


def with_projector(spec: Spec, info: ModelInfo) -> ModelInfo:
    """`info`, with the projector counted, or else with the reason why there is none. Blocks."""
    try:
        if (found := _find(spec)) is None:
            return info
        size_bytes = files.tensor_bytes(found) if found.is_gguf else projector_bytes(found)
    except (_Blind, BadWeights) as error:
        return replace(info, vision_problem=f"It has no vision projector. {error}")
    return replace(info, own_projector=found.identity, vision=True, projector_bytes=size_bytes)


def fetch(spec: Spec, progress: Progress) -> Path | None:
    """Download or convert the variant's projector, if it has one. Blocks."""
    if spec.mmproj and spec.mmproj != "off":
        return locate(spec.mmproj, projector=True).fetch(progress)
    try:
        found = _find(spec)
    except (_Blind, BadWeights):
        return None
    try:
        return projector_as_gguf(found, progress) if found else None
    except BadWeights as error:
        give_up(spec, str(error))
        return None


def give_up(spec: Spec, cause: str) -> None:
    """From now on, the variant is inspected and started without its projector. Blocks."""
    assert spec.weights is not None
    _failures[_key(spec, locate(spec.weights))] = cause


async def encode_with_blas(program: Path, line: CommandLine, launch: Launch) -> dict[str, str]:
    """On a CPU, have BLAS encode images if that is safe. Returns variables to set.

    conda-forge's build has no vector code but BLAS's, and is much slower without. BLAS has
    no flash attention, whose lack costs little memory only if images are cut into small tiles.
    """
    on_cpu = launch.fit.devices[0].kind is DeviceKind.CPU
    if not (launch.files.mmproj and on_cpu) or line.is_given("--mmproj-offload"):
        return {}
    (header,) = await asyncio.to_thread(
        lambda: files.gguf_headers(locate(str(launch.files.mmproj)))
    )
    is_tiled = "clip.vision.preproc_image_size" in header.metadata
    if is_tiled and "BLAS:" in await output_of([str(program), "--list-devices"], launch):
        line.prefer("--mmproj-offload")  # It comes after its opposite, and so prevails.
        return {"MTMD_BACKEND_DEVICE": "BLAS"}
    return {}


def _key(spec: Spec, weights: Weights) -> tuple[str, str]:
    program = install.find(spec.executable)
    return weights.identity, fingerprint(program) if program else ""


def _find(spec: Spec) -> Weights | None:
    """A GGUF projector, or the safetensors from which to make one."""
    assert spec.weights is not None
    if spec.mmproj or Flags(spec.args).has(*PROJECTOR_FLAGS, "--no-mmproj"):
        return None
    info = read_model_info(weights := locate(spec.weights).original)
    if (spec.task or info.task) is not Task.CHAT:
        return None
    if _failures and (cause := _failures.get(_key(spec, weights))):
        raise _Blind(cause)
    if weights.is_gguf:
        return _nearby(weights, info)
    return weights if info.vision and info.vision_bytes else None


def _nearby(weights: Weights, info: ModelInfo) -> Weights | None:
    names = weights.ggufs_nearby()
    if not (candidates := projectors_among(names)):
        return None
    own_name = model_name(next(iter(weights.files)))
    others = {model_name(shards[0]): shards for shards in models_among(names)}
    others.pop(own_name, None)
    doubts = []
    # A file that is named after this model comes first, and one named after another never counts.
    for name in sorted(candidates, key=lambda name: model_name(name) != own_name):
        if model_name(name) in others.keys() - {""}:
            continue
        try:
            (header,) = files.gguf_headers(projector := weights.nearby([name]))
        except Unreachable:
            raise
        except BadWeights as error:
            doubts.append(str(error))
            continue
        if _feeds(header, info.width):
            if _belongs(name, header, weights, list(others.values())):
                return projector
            doubts.append(f"Nothing shows that {name}, which lies beside it, was made for it.")
    if doubts and (_takes_images(info) or not others):
        raise _Blind(f"{doubts[0]} {_NAME_ONE}")
    return None


def _feeds(projector: Header, width: int) -> bool:
    """True if it turns images into vectors of this width."""
    metadata = Fields(projector.metadata, "clip.")
    if not metadata.get("has_vision_encoder"):
        return False
    if projector.metadata.get("general.type") == "mmproj":
        return metadata.number("vision.projection_dim") == width
    # In older files, such as LLaVA's, that key is about CLIP and not about the language model.
    return any(width in t.shape for t in projector.tensors if not t.name.startswith("v."))


def _belongs(name: str, projector: Header, weights: Weights, others: list[list[str]]) -> bool:
    """Many models share a width, so names must agree, or nothing else nearby could be meant."""
    title, own_title = _title(projector), _title(files.gguf_headers(weights)[0])
    own_names = {model_name(next(iter(weights.files))), own_title} - {""}
    if own_names & {model_name(name), title}:
        return True
    if isinstance(weights, HubWeights) and not others:
        return True  # Its publisher put it there.
    # A fine-tune keeps its base's projector, and usually adds to its base's name.
    claim, names = (title, {own_title}) if title and own_title else (model_name(name), own_names)
    if claim and not any(claim in own or own in claim for own in names):
        return False
    info = read_model_info(weights)
    is_older = projector.metadata.get("general.type") != "mmproj"  # So is its model's template.
    if not (_takes_images(info) or (is_older and not others)):
        return False
    return not any(_could_use(projector, weights, shards) for shards in others)


def _could_use(projector: Header, weights: Weights, shards: list[str]) -> bool:
    with suppress(BadWeights):
        other = read_model_info(weights.nearby(shards))
        return _takes_images(other) and _feeds(projector, other.width)
    return False


def _takes_images(info: ModelInfo) -> bool:
    return _SHOWS_IMAGES.search(info.chat_template or "") is not None


def _title(header: Header) -> str:
    title = Fields(header.metadata).text("general.name")
    return model_name(title) if _SIZE.search(title) else ""
