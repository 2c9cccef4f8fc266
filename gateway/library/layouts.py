"""Finds the models in a folder by its files' names, in whichever layouts it has. It only reads."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engines.weights.choice import is_gguf_name, model_files, model_name, quant_of, stem_of
from engines.weights.stamps import Stamp, stamp
from gateway.library.details import ModelOrigin
from gateway.library.ollama_store import STORE_FOLDERS, BadManifest, name_of, read_manifest

# LM Studio's layout is three deep, and may itself be a few folders down.
_DEEPEST = 8
# Beyond this it is somebody's whole disk, and not a folder of models.
_MOST_FOLDERS = 20_000
_NO_MODELS = ("datasets--", "spaces--", "lost+found", "node_modules", "__pycache__", "$RECYCLE")
_MODULE = re.compile(r"[1-9]\d*_\w+")  # a part of a sentence-transformers model, such as 2_Dense
_HIDDEN = re.compile(r"\.(?!(ollama|lmstudio)$)")  # Those two are where programs keep models.
_TENSORS = (".safetensors", ".bin")


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """What looks like a model. Its headers have not been read, and its name may be taken."""

    name: str
    origin: ModelOrigin
    location: str
    sources: tuple[str, ...]
    qualifiers: tuple[str, ...] = ()
    """The folders above it, with which to tell it from others of its name."""
    model_keys: Mapping[str, Any] = field(default_factory=dict)
    variant_keys: Mapping[str, Any] = field(default_factory=dict)
    modified_at: float | None = None
    digest: str = ""
    template: str = ""
    """Its TEMPLATE, if it is Ollama's."""


class FolderWalk:
    def __init__(self, root: Path) -> None:
        self.candidates: list[Candidate] = []
        self.unreadable: dict[str, str] = {}
        """The cause, by path."""
        self.stamps: dict[Path, Stamp | None] = {}
        """Of each folder and manifest, from just before it was read."""
        self._folders_left = _MOST_FOLDERS
        self._walk(root, frozenset(Path(os.path.realpath(root)).parents), _DEEPEST)
        if self._folders_left < 0:
            self.unreadable[str(root)] = (
                f"{root} has over {_MOST_FOLDERS:,} folders, and the rest were not searched. "
                "Name the ones that hold models."
            )

    def _walk(self, folder: Path, above: frozenset[Path], depth: int) -> None:
        real = Path(os.path.realpath(folder))
        if real in above or depth < 0:  # A link may lead back up.
            return
        files, folders = self._list(folder)
        if folder.name.startswith("models--") and "snapshots" in folders:
            self._hub_repository(folder)
            return
        if STORE_FOLDERS.issubset(folders):
            self._ollama_store(folder)
            folders = [name for name in folders if name not in STORE_FOLDERS]
        self._loose(folder, files)
        for name in folders:
            is_module = "modules.json" in files and _MODULE.fullmatch(name)
            if not (is_module or name.startswith(_NO_MODELS)):
                self._walk(folder / name, above | {real}, depth - 1)

    def _list(self, folder: Path) -> tuple[list[str], list[str]]:
        """The names of its files and of its folders, less the hidden ones."""
        self._folders_left -= 1
        if self._folders_left < 0:
            return [], []
        self.stamps |= stamp([folder])
        try:
            entries = [entry for entry in os.scandir(folder) if not _HIDDEN.match(entry.name)]
        except OSError as error:
            self.unreadable[str(folder)] = f"{folder} cannot be read: {error.strerror}."
            return [], []
        folders = set(filter(_is_folder, entries))
        return sorted(e.name for e in entries if e not in folders), sorted(e.name for e in folders)

    def _files_below(self, folder: Path, depth: int) -> Iterator[Path]:
        files, folders = self._list(folder)
        yield from (folder / name for name in files)
        for name in folders if depth else ():
            yield from self._files_below(folder / name, depth - 1)

    def _loose(self, folder: Path, files: list[str]) -> None:
        """Each GGUF is a model, and so is the folder if it has safetensors."""
        if _has_tensors(files):
            self._add(folder.name, ModelOrigin.FOLDER, folder, folder.parent)
        for file in model_files(filter(is_gguf_name, files)):
            if f"{file}.aria2" in files:  # aria2 makes the file at its full size, then fills it.
                continue
            name, above = stem_of(file), folder
            if not model_name(file):  # Such as ggml-model-Q4_K_M.gguf, named only by its folder.
                above = folder if model_name(folder.name) else folder.parent
                name, above = "-".join(filter(None, [above.name, quant_of(name)])), above.parent
            self._add(name, ModelOrigin.FOLDER, folder / file, above)

    def _hub_repository(self, folder: Path) -> None:
        """Files of one repository are spread over snapshots, by when each was downloaded."""
        repo = folder.name.removeprefix("models--").replace("--", "/", 1)
        found: dict[str, Path] = {}
        for name, snapshot in self._snapshots(folder, repo):
            files = [str(path.relative_to(snapshot)) for path in self._files_below(snapshot, 2)]
            if _has_tensors([file for file in files if "/" not in file]):
                found.setdefault(name, snapshot)
            ggufs = model_files(filter(is_gguf_name, files))
            quants = [quant_of(stem_of(file)) for file in ggufs]
            for file, quant in zip(ggufs, quants, strict=True):
                tag = quant if quant and quants.count(quant) == 1 else f"{stem_of(file)}.gguf"
                found.setdefault(f"{name}:{tag}", snapshot / file)
        for name, path in found.items():
            self._add(name, ModelOrigin.HUB_CACHE, path, folder.parent)

    def _snapshots(self, folder: Path, repo: str) -> list[tuple[str, Path]]:
        """Each with its reference: those that a branch names, and then the rest, newest first."""
        unnamed = {
            name: folder / "snapshots" / name for name in self._list(folder / "snapshots")[1]
        }
        named, refs = [], folder / "refs"
        for ref in self._files_below(refs, 3) if refs.is_dir() else ():
            self.stamps |= stamp([ref])
            with suppress(OSError, KeyError):
                branch = str(ref.relative_to(refs))
                snapshot = unnamed[ref.read_text(errors="replace").strip()]
                named.append((repo if branch == "main" else f"{repo}@{branch}", snapshot))
        stamps = stamp(set(unnamed.values()) - {snapshot for _, snapshot in named})
        newest = sorted(((s.modified_ns, path) for path, s in stamps.items() if s), reverse=True)
        return named + [(repo, snapshot) for _, snapshot in newest]

    def _ollama_store(self, store: Path) -> None:
        self.stamps |= stamp([store / "blobs"])
        for file in self._files_below(store / "manifests", 3):
            self.stamps |= stamp([file])
            if (name := name_of(file.relative_to(store / "manifests"))) is None:
                continue
            try:
                manifest = read_manifest(file, store)
            except BadManifest as error:
                self.unreadable[str(file)] = f"Ollama's `{name}` cannot be served: {error}."
                continue
            self.candidates.append(
                Candidate(
                    name=name,
                    origin=ModelOrigin.OLLAMA,
                    location=str(file),
                    sources=(str(manifest.weights),),
                    qualifiers=store.parts[1:],
                    model_keys=manifest.model_keys,
                    variant_keys=manifest.variant_keys,
                    modified_at=manifest.modified_at,
                    digest=manifest.digest,
                    template=manifest.template,
                )
            )

    def _add(self, name: str, origin: ModelOrigin, path: Path, above: Path) -> None:
        self.candidates.append(
            Candidate(
                name=name,
                origin=origin,
                location=str(path),
                sources=(str(path),),
                qualifiers=above.parts[1:],
            )
        )


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a loop of links, or one to a place that may not be read
        return False


def _has_tensors(files: list[str]) -> bool:
    """Pickled weights count, so that the user hears why they are not served."""
    return "config.json" in files and any(name.endswith(_TENSORS) for name in files)


def usual_folders() -> Iterator[tuple[str, Path, int | None]]:
    """Where programs keep models on this machine, and how many: `None` if that may not be read."""
    from huggingface_hub import constants

    home, ollamas = Path.home(), os.environ.get("OLLAMA_MODELS")
    places = {
        "Ollama": [
            *([Path(ollamas)] if ollamas else []),
            home / ".ollama/models",
            Path("/usr/share/ollama/.ollama/models"),
            Path("/var/lib/ollama"),
        ],
        "LM Studio": [home / ".lmstudio/models", home / ".cache/lm-studio/models"],
        "Hugging Face": [Path(constants.HF_HUB_CACHE)],
        "llama.cpp": [home / ".cache/llama.cpp", home / "Library/Caches/llama.cpp"],
        "Your own": [home / "models"],
    }
    for program, folders in places.items():
        for folder in dict.fromkeys(folders):
            try:
                os.scandir(folder).close()
            except PermissionError:  # Ollama's service has a user of its own.
                yield program, folder, None
            except OSError:
                continue
            else:
                if count := len(FolderWalk(folder).candidates):
                    yield program, folder, count
