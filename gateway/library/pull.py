"""Puts a model in the library, ready to start, or brings one up to date. All of it blocks.

A pulled model is held to a commit, and its record takes a new one only when every file is there.
So a pull that is killed leaves the model absent or as it was, and another resumes it.
"""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from msgspec import structs

from engines.atomic import locked
from engines.errors import BadWeights, EngineError
from engines.headers import read_model_info
from engines.headers.comparison import other_shape
from engines.progress import Progress
from engines.registry import engine_named
from engines.spec import Spec, Task
from engines.stored import stored_for
from engines.weights import Weights, locate
from engines.weights.base import fingerprint
from engines.weights.choice import is_gguf_name, projectors_among, quant_of, stem_of
from engines.weights.hub import HubWeights, latest_on_hub
from engines.weights.listing import Unreachable
from engines.weights.reference import Reference
from gateway.config.schema import ModelConfig, spec_of
from gateway.errors import Code, GatewayError
from gateway.library.records import (
    PulledForm,
    Record,
    changing_records,
    model_lock,
    record_of,
    save_record,
    untagged,
)
from gateway.library.removal import free_unneeded
from gateway.library.scan import model_config

_LONGEST_NAME = 200
_FOR_A_PATH = "To add a file or folder, run `gearshift pull` on the server's machine."
_FOR_A_NAME = (
    "Names in Ollama's registry cannot be pulled: pull the model's GGUF from the hub, or add "
    "Ollama's own folder with --models-dir."
)


@dataclass(frozen=True)
class PullPlan:
    name: str
    forms: dict[PulledForm, Weights]
    config: ModelConfig
    """Of these forms. The model may have others, which stay as they are."""
    is_current: bool
    """The library has these very forms already."""

    @property
    def download_bytes(self) -> int:
        on_hub = (weights for weights in self.forms.values() if isinstance(weights, HubWeights))
        return sum(size for w in on_hub for name, size in w.files.items() if not w.has(name))


def hub_reference(text: str) -> str:
    """The one spelling of a reference, whether it came as a URL or in Ollama's form."""
    reference = Reference.parse(untagged(text.strip()))
    if reference is None:
        advice = _FOR_A_PATH if looks_like_a_path(text) else _FOR_A_NAME
        raise GatewayError(
            Code.INVALID_REQUEST,
            f"`{text[:200]}` is not a model on the Hugging Face hub, which is written "
            f"owner/repo[@revision][:QUANT]. {advice}",
            param="model",
        )
    quant = (reference.quant or "").upper()
    is_quant = quant and quant_of(quant) == quant  # It may be a file's name, in which case matters.
    return str(replace(reference, quant=quant) if is_quant else reference)


def looks_like_a_path(text: str) -> bool:
    """True if it is written as one, whether or not it exists. `owner/repo:FILE.gguf` is not."""
    return text.startswith((".", "/", "~")) or (is_gguf_name(text) and ":" not in text)


def default_name(source: str) -> str:
    if not Path(source).is_absolute():
        return source
    last_part = Path(os.path.normpath(source)).name
    return stem_of(last_part) if is_gguf_name(last_part) else last_part


def checked_name(name: str) -> str:
    if not (
        0 < len(untagged(name)) <= _LONGEST_NAME and name.isprintable() and name == name.strip()
    ):
        raise GatewayError(
            Code.INVALID_REQUEST,
            f"A model's name is 1 to {_LONGEST_NAME} printable characters, with no space at "
            "either end.",
            param="name",
        )
    return untagged(name)


def sources_of(name: str) -> list[str]:
    """What to pull in order to update the model of this name, if there is one."""
    record = record_of(name)
    return [form.source for form in record.forms] if record else []


def plan_pull(name: str, sources: Sequence[str]) -> PullPlan:
    """Ask the hub, and read the headers. A source is an absolute path, or a `hub_reference`."""
    record = record_of(name := checked_name(name))
    present = {form.source: form for form in record.forms} if record else {}
    forms: dict[PulledForm, Weights] = {}
    for source in sources:
        form, weights = _newest(source, present.get(source))
        if all(form.identity != other.identity for other in forms):
            forms[form] = weights
    infos = {form.weights: read_model_info(weights) for form, weights in forms.items()}
    staying = [form for source, form in present.items() if source not in sources]
    first, *others = [*forms.values(), *(locate(form.weights) for form in staying)]
    for other in others:
        if difference := other_shape(first, other):
            raise GatewayError(
                Code.INVALID_REQUEST,
                f"{first.source} and {other.source} cannot both be `{name}`, since they are "
                f"different models: {difference}. Choose another name.",
                param="name",
            )
    return PullPlan(name, forms, model_config(infos), {*forms} <= {*present.values()})


def pull(plan: PullPlan, progress: Progress, configuration: str | None = None) -> bool:
    """False if the model was up to date. `configuration` is the file of a server that asks."""
    with locked(model_lock(plan.name), progress):
        _claim_files(plan)
        prepare(plan.name, plan.config, progress)
        for form in plan.forms:
            locate(form.weights).fetch(progress)
        with changing_records():
            before = record_of(plan.name) or Record(name=plan.name)
            after = _with_forms(before, list(plan.forms), configuration)
            save_record(after)
            # This comes first, while a server that names the same reference still means the old.
            kept = free_unneeded(after).kept
            for weights in plan.forms.values():
                if isinstance(weights, HubWeights):
                    weights.remember()
    for sentence in kept:
        progress.say(f"Of the version before, {sentence}")
    if len(after.forms) > len(before.forms) > 0:
        sources = ", ".join(form.source for form in after.forms)
        progress.say(
            f"{plan.name} now has {len(after.forms)} forms, and any may answer: {sources}. To "
            "replace a model, remove it first."
        )
    if before.forms and before.forms != after.forms and plan.config.task is Task.EMBEDDING:
        progress.say(f"{plan.name} has new weights: rebuild any index that holds its vectors.")
    return before.forms != after.forms


def prepare(name: str, config: ModelConfig, progress: Progress) -> None:
    """Download and convert each form for the engines that are here. One of them must succeed."""
    specs = (spec_of(name, config, key, variant) for key, variant in config.variants.items())
    for _, of_one_form in groupby(specs, lambda spec: spec.weights):
        _prepare_form(list(of_one_form), progress)


def _newest(source: str, present: PulledForm | None) -> tuple[PulledForm, Weights]:
    if Path(source).is_absolute():
        weights = locate(source)
        return PulledForm(source, source, fingerprint(weights.identity, weights.quantise)), weights
    reference = Reference.parse(source)
    assert reference is not None
    try:
        weights = latest_on_hub(reference, or_downloaded=present is None)
    except Unreachable as error:
        if present is None:
            raise
        cause = error.__cause__ or error
        raise BadWeights(f"{source} stays as it is: the hub did not answer ({cause}).") from error
    ggufs = weights.listing.ggufs or {}
    projectors = [ggufs[name] for name in projectors_among(ggufs)]
    identity = fingerprint(weights.identity, weights.quantise, projectors)
    if present and present.identity == identity:  # Most commits change only the model's card.
        return present, locate(present.weights)
    return PulledForm(source, weights.pin(), identity), weights


def _claim_files(plan: PullPlan) -> None:
    """Note what the pull will make, before it does. Files that are there already are not ours."""
    stored = [stored_for(form.weights) for form in plan.forms]
    awaited = {str(path) for each in stored for path in each.paths}
    with changing_records():
        new = {str(path) for each in stored for path in each.conversions}
        new |= {str(p) for each in stored for p in each.downloads if not os.path.lexists(p)}
        record = record_of(plan.name) or Record(name=plan.name)
        owned = sorted({*record.owned, *new})
        save_record(structs.replace(record, awaited=sorted(awaited), owned=owned))


def _prepare_form(specs: Sequence[Spec], progress: Progress) -> None:
    failures, prepared = [], False
    for spec in specs:
        engine = engine_named(spec.engine)
        try:
            engine.probe(spec)
        except EngineError:  # The weights are still of use once it is installed.
            continue
        try:
            engine.inspect(spec)
            engine.prepare(spec, progress)
            prepared = True
        except EngineError as error:
            failures.append(error)
    if failures and not prepared:
        raise failures[0]
    for failure in failures:
        progress.say(f"Not every engine can serve it. {failure}")


def _with_forms(record: Record, pulled: list[PulledForm], configuration: str | None) -> Record:
    by_source = {form.source: form for form in [*record.forms, *pulled]}
    forms = list({form.identity: form for form in by_source.values()}.values())
    downloads = (path for form in forms for path in stored_for(form.weights).downloads)
    return structs.replace(
        record,
        forms=forms,
        pulled_at=record.pulled_at if forms == record.forms else time.time(),
        downloads=sorted({str(path) for path in downloads if path.exists()}),
        awaited=[],
        configurations=sorted({*record.configurations, *filter(None, [configuration])}),
    )
