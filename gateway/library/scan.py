"""Reads the whole library: each model with a name of its own, and the variants that serve it."""

import json
import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from engines.atomic import write_atomically
from engines.errors import BadWeights
from engines.folders import cache_dir
from engines.headers.fields import Fields
from engines.headers.index import HeaderIndex, index_of
from engines.llamacpp.conversions import conversions_of
from engines.model_info import ModelInfo
from engines.spec import Task
from engines.stored import bytes_in
from engines.weights import Weights, locate
from engines.weights.base import fingerprint
from engines.weights.stamps import Stamp, stamp
from gateway.config.engine_choice import engines_for, unused
from gateway.config.schema import Config, ModelConfig, VariantConfig
from gateway.errors import GatewayError
from gateway.library.details import ModelOrigin
from gateway.library.layouts import Candidate, FolderWalk
from gateway.library.ollama_template import TurnTemplate
from gateway.library.records import Record, all_records, records_dir, untagged

# The coarsest clock of any file system. A second change within it can leave a stamp as it was.
_CLOCK_STEP_NS = 2 * 10**9
_TEXT_HEADS = ("LM", "Generation", "SequenceClassification")
_NO_TEMPLATE = (
    "Its GGUF has no chat template, and its TEMPLATE uses more of Go's language than can be read. "
    "Pull the model from the hub, or name its weights in a configuration with a `chat_template`."
)


@dataclass(frozen=True, kw_only=True)
class LibraryModel:
    name: str
    origin: ModelOrigin
    location: str
    config: ModelConfig
    files: frozenset[Path]
    size_bytes: int
    modified_at: float
    digest: str
    """Empty unless its layout gives it one."""
    notes: tuple[str, ...]
    qualifiers: tuple[str, ...]


@dataclass
class Library:
    """The library at one moment."""

    models: dict[str, LibraryModel] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)
    """Why each of these paths cannot be served."""
    unfinished: list[str] = field(default_factory=list)
    """The names of models that a pull or a removal has left with files, and no more."""
    stamps: dict[Path, Stamp | None] = field(default_factory=dict)
    read_at_ns: int = field(default_factory=time.time_ns)

    def is_outdated(self) -> bool:
        """Costs a `stat` for each folder and file, and reads none. Blocks."""
        return stamp(self.stamps) != self.stamps or any(
            each and abs(self.read_at_ns - each.changed_ns) < _CLOCK_STEP_NS
            for each in self.stamps.values()
        )

    def why_left_out(self, name: str) -> str | None:
        """The cause, if what has this name is there and cannot be served."""
        named = re.compile(rf"[`/]{re.escape(untagged(name))}(:latest`|`|\.gguf|[ /])", re.I)
        return next(filter(named.search, self.unreadable.values()), None)

    def added_to(self, config: Config) -> Config:
        models = {name: model.config for name, model in self.models.items()}
        return config.with_models(config.models | models)


def scan(config: Config, also: Callable[[Record], bool] = lambda _: False) -> Library:
    """What `config` serves beyond its own models, which take the place of any of their names.

    If it does not serve the library, that is the pulled models that `also` picks. Blocks.
    """
    library = Library()
    pulled = _pulled(library, lambda record: config.serves_library or also(record))
    models = _read(library, list(pulled), index_of(records_dir()))
    for folder in map(Path, dict.fromkeys(config.model_dirs)):
        walk = FolderWalk(folder)
        library.unreadable |= walk.unreadable
        library.stamps |= walk.stamps
        models += _read(library, walk.candidates, index_of(folder))
    configured = set(map(untagged, config.names))
    models = [model for model in models if untagged(model.name) not in configured]
    library.models = {model.name: model for model in _named_apart(models, config.names)}
    return library


def model_config(
    forms: Mapping[str, ModelInfo],
    model_keys: Mapping[str, Any] = {},
    variant_keys: Mapping[str, Any] = {},
) -> ModelConfig:
    """A variant for each engine that reads each of these weights, as on the command line."""
    variants: dict[str, VariantConfig] = {}
    for source, info in forms.items():
        keys = {**variant_keys, "weights": source}
        if "context" in keys:  # Ollama lowers one that is too long.
            keys["context"] = min(keys["context"], info.trained_context)
        engines = engines_for(info.format)
        for engine in engines:
            variant = VariantConfig(engine=engine, **keys)
            variants[unused(engine, variants)] = (
                variant.as_alternative() if len(engines) > 1 else variant
            )
    task = next(iter(forms.values())).task
    keys = dict(model_keys) if task is Task.CHAT else {"task": task}
    return ModelConfig(variants=variants, **keys)


def _pulled(library: Library, wanted: Callable[[Record], bool]) -> Iterator[Candidate]:
    library.stamps |= stamp([records_dir()])
    for file, record in all_records():
        if isinstance(record, GatewayError):
            library.unreadable[str(file)] = record.message
        elif not record.forms:
            library.unfinished.append(record.name)
        elif wanted(record):
            library.stamps |= (downloads := stamp(map(Path, record.downloads)))
            if gone := [path for path, found in downloads.items() if not found]:
                library.unreadable[str(file)] = (
                    f"`{record.name}` cannot be served, since {gone[0]} has gone. Pull it again, "
                    "or remove it."
                )
                continue
            yield Candidate(
                name=record.name,
                origin=ModelOrigin.PULLED,
                location=", ".join(form.source for form in record.forms),
                sources=tuple(form.weights for form in record.forms),
                modified_at=record.pulled_at,
            )


def _read(library: Library, found: Iterable[Candidate], index: HeaderIndex) -> list[LibraryModel]:
    models = []
    for candidate in found:
        try:
            models.append(_model(candidate, index, library.stamps))
        except (BadWeights, OSError) as error:
            cause = str(error) if candidate.name in str(error) else f"`{candidate.name}`: {error}"
            library.unreadable[candidate.location] = cause.encode(errors="replace").decode()
    index.save()
    return models


def _model(found: Candidate, index: HeaderIndex, stamps: dict[Path, Stamp | None]) -> LibraryModel:
    """The files' stamps are added to `stamps` first, so that one that is mended is noticed."""
    forms: dict[str, ModelInfo] = {}
    files: dict[Path, Stamp | None] = {}
    conversions: set[Path] = set()
    if projector := found.variant_keys.get("mmproj"):
        files |= stamp([Path(projector)])
    for source in found.sources:
        if (path := Path(source)).is_absolute():
            stamps |= stamp([path])
            _require_usable(path)
        weights = locate(source)
        files |= stamp(weights.paths)
        stamps |= files
        conversions.update(conversions_of(weights))
        forms[source] = index.read(weights)
        if not weights.is_gguf and found.origin is not ModelOrigin.PULLED:
            _require_language_model(weights, forms[source])
    present = list(filter(None, files.values()))
    template_keys, notes = _stored_template(found.template, forms[found.sources[0]])
    return LibraryModel(
        name=found.name,
        origin=found.origin,
        location=found.location,
        config=model_config(forms, found.model_keys, {**found.variant_keys, **template_keys}),
        files=frozenset(files),
        size_bytes=sum(each.size for each in present) + sum(map(bytes_in, conversions)),
        modified_at=found.modified_at or max((s.modified_ns for s in present), default=0) / 1e9,
        digest=found.digest,
        notes=notes,
        qualifiers=found.qualifiers,
    )


def _stored_template(source: str, info: ModelInfo) -> tuple[dict[str, str], tuple[str, ...]]:
    """The variant's keys that put Ollama's TEMPLATE in force, or a note if it is missed."""
    if not source or info.task is not Task.CHAT:
        return {}, ()
    if (template := TurnTemplate.parse(source)) is None:
        return {}, () if info.chat_template else (_NO_TEMPLATE,)
    if info.chat_template and not template.adds_to(info.chat_template):
        return {}, ()
    file = cache_dir() / "templates" / f"{fingerprint(template.jinja)}.jinja"
    if not file.exists():
        write_atomically(file, template.jinja.encode())
    return {"chat_template": str(file)}, ()


def _require_usable(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise BadWeights(f"{path} is a link to {path.readlink()}, which is not there.")
    try:
        str(path).encode()
    except UnicodeEncodeError:
        raise BadWeights(f"The name of {path} is not UTF-8. Rename it.") from None


def _require_language_model(weights: Weights, info: ModelInfo) -> None:
    """A cache also holds models of speech and images, whose headers look much the same."""
    with weights.open("config.json") as file:
        config = Fields(json.loads(file.read().decode("utf-8-sig", errors="replace")))
    if config.section("quantization").get("group_size"):  # LM Studio keeps these on a Mac.
        raise BadWeights(f"{weights.source} is quantised for MLX, which no engine here reads.")
    classes = [str(name) for name in config.items("architectures")]
    has_other_head = any("For" in name and not name.endswith(_TEXT_HEADS) for name in classes)
    translates = info.task is Task.CHAT and config.get("is_encoder_decoder")
    if has_other_head or translates or not info.vocabulary:
        kind = next(iter(classes), info.architecture)
        raise BadWeights(f"{weights.source} is a {kind}, which does not chat, embed or rerank.")


def _named_apart(models: Sequence[LibraryModel], taken: Collection[str]) -> list[LibraryModel]:
    """Models of one name get the folders above them in front, unless they are the same files.

    No loose file keeps a name that is in doubt: a client would be given other weights, unawares,
    when a file is added. A name that the user or another program has given does stay.
    """
    by_name: dict[str, list[LibraryModel]] = {}
    for model in models:
        namesakes = by_name.setdefault(untagged(model.name), [])
        if not any(_same(model, other) for other in namesakes):
            namesakes.append(model)
    names, named = {*taken, *(model.name for model in models)}, []
    for namesakes in by_name.values():
        given = (model for model in namesakes if model.origin is not ModelOrigin.FOLDER)
        keeper = namesakes[0] if len(namesakes) == 1 else next(given, None)
        for model in namesakes:
            name = model.name if model is keeper else unused(_qualified(model, namesakes), names)
            names.add(name)
            named.append(replace(model, name=name))
    return sorted(named, key=lambda model: model.name.lower())


def _same(one: LibraryModel, other: LibraryModel) -> bool:
    return {*map(os.path.realpath, one.files)} == {*map(os.path.realpath, other.files)}


def _qualified(model: LibraryModel, namesakes: Sequence[LibraryModel]) -> str:
    """With as few folders in front as set it apart."""
    own = model.qualifiers
    others = [other.qualifiers for other in namesakes if other.qualifiers != own]
    counts = (n for n in range(1, len(own)) if all(own[-n:] != other[-n:] for other in others))
    return "/".join([*own[-next(counts, len(own)) :], model.name])
