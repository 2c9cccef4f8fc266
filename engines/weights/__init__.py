"""Weights in a file, in a folder or on the Hugging Face hub, behind one interface."""

from pathlib import Path

from engines.base import Files
from engines.errors import BadWeights
from engines.progress import Progress
from engines.spec import Spec
from engines.weights.base import Weights
from engines.weights.hub import locate_on_hub
from engines.weights.local import locate_on_disk
from engines.weights.reference import Reference, is_hub_reference

__all__ = ["Weights", "fetch_files", "is_hub_reference", "locate"]


def locate(source: str, *, projector: bool = False) -> Weights:
    """Find the files that `source` means, and download none. Blocks; raises `BadWeights`.

    `projector` asks for the vision projector, where a repository or folder holds a model too.
    """
    try:
        path = Path(source).expanduser()
        if source and path.exists():
            return locate_on_disk(source, path.absolute(), projector)
        folder, _, quant = str(path).rpartition(":")
        if folder and Path(folder).is_dir():
            return locate_on_disk(source, Path(folder).absolute(), projector, quant)
        if reference := Reference.parse(source):
            return locate_on_hub(reference, projector)
    except (OSError, RuntimeError) as error:
        raise BadWeights(f"{source} cannot be read: {error}") from error
    raise BadWeights(
        f"There is no file or folder {source!r}. Weights are a GGUF file, a model's folder, or a "
        "Hugging Face repository: owner/repo[@revision][:QUANT]."
    )


def fetch_files(spec: Spec, progress: Progress) -> Files:
    """Download a variant's weights, draft and adapters, for an engine that needs no conversion."""
    assert spec.weights is not None
    return Files(
        weights=locate(spec.weights).fetch(progress),
        draft=locate(spec.draft).fetch(progress) if spec.draft else None,
        lora={name: locate(source).fetch(progress) for name, source in spec.lora.items()},
    )
