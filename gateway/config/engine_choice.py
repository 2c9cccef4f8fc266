"""Gives an engine to each variant that names none, from its keys and the format of its weights."""

import itertools
import time
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Thread

from engines.errors import BadSpec, BadWeights, EngineError
from engines.headers import read_model_info
from engines.headers.comparison import other_shape
from engines.model_info import Format
from engines.registry import ENGINES, engine_named
from engines.spec import Spec
from engines.weights import Weights, is_hub_reference, locate
from engines.weights.choice import is_gguf_name
from engines.weights.listing import Unreachable
from engines.weights.reference import Reference
from gateway.config.errors import KeyPath, Mistake
from gateway.config.schema import Config
from gateway.config.schema.models import ENGINE_KEYS, UNNAMED, ModelConfig, VariantConfig, spec_of

_FOR_EVERY_ENGINE = frozenset({"engine", "context", "slots"})
_FOR_ONE_ENGINE = ("args", "executable")
_READERS = 16  # Most of the time goes in waiting for the hub.
HUB_SECONDS = 3.0  # The hub answers within one, and the other models must not wait for a dead one.


def engines_for(form: Format) -> list[str]:
    return [name for name in ENGINES if form in engine_named(name).traits.formats]


def unused(name: str, taken: Collection[str]) -> str:
    names = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))
    return next(each for each in names if each not in taken)


def with_engines(config: Config) -> tuple[Config, list[Mistake]]:
    """Every variant of the result has an engine and a name. Blocks, if one must be inferred."""
    variants = [variant for model in config.models.values() for variant in model.variants.values()]
    inferred = {each.weights for each in variants if each.weights and not each.engine}
    ggufs = set(filter(_is_gguf, inferred))
    listed = {source for model in config.models.values() for source in _listed(model).values()}
    located = _locate_all((inferred - ggufs) | listed)
    readers = dict.fromkeys(ggufs, engines_for(Format.GGUF)) if ggufs else {}
    with ThreadPoolExecutor(_READERS) as threads:
        others = list(inferred - ggufs)
        readers |= zip(others, threads.map(_readers_of, map(located.get, others)), strict=True)

    models, mistakes = {}, []
    for model_name, model in config.models.items():
        named: dict[str, VariantConfig] = {}
        for name, variant in model.variants.items():
            path = ("models", model_name, "variants", name)
            spec = spec_of(model_name, model, name, variant)
            engines = _candidates(variant, readers.get(variant.weights or "", []))
            suited, found = _suited(spec, variant, engines, path)
            mistakes += found
            for each in _one_for_each(variant, spec, suited):
                if UNNAMED.fullmatch(name):
                    named[unused(each.engine, named)] = each
                elif len(suited) == 1:
                    named[name] = each
                else:
                    named[unused(f"{name}-{each.engine}", {*named, *model.variants})] = each
        mistakes += _different_models(model_name, model, located)
        models[model_name] = model.model_copy(update={"variants": named})
    return config.model_copy(update={"models": models}), mistakes


def _is_gguf(source: str) -> bool:
    reference = Reference.parse(source)
    return is_gguf_name(source) or bool(reference and reference.quant)


def _locate_all(sources: Collection[str]) -> dict[str, Weights | BadWeights]:
    """Each source's files, or why there are none. One that the hub is silent on is left out."""
    located: dict[str, Weights | BadWeights] = {}

    def find(source: str) -> None:
        try:
            located[source] = locate(source)
        except BadWeights as error:
            located[source] = error

    on_hub = set(filter(is_hub_reference, sources))
    threads = [Thread(target=find, args=[source], daemon=True) for source in on_hub]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + HUB_SECONDS
    for source in set(sources) - on_hub:
        find(source)
    for thread in threads:
        thread.join(deadline - time.monotonic())
    return located.copy()


def _readers_of(found: Weights | BadWeights | None) -> list[str]:
    """Weights that cannot be read must not keep the other models from being served.

    They get an engine all the same, whose variant says what is wrong and is checked again later.
    """
    if isinstance(found, Weights):
        try:
            return engines_for(read_model_info(found).format)
        except BadWeights as error:
            found = error
    if found is None or isinstance(found, Unreachable):  # When the hub is back, some will do.
        return [name for name in ENGINES if engine_named(name).traits.formats]
    return engines_for(Format.GGUF)


def _candidates(variant: VariantConfig, readers: list[str]) -> list[str]:
    if variant.engine:
        return [variant.engine]
    if variant.command:
        return ["command"]
    return ["openai"] if variant.url else readers


def _suited(
    spec: Spec, variant: VariantConfig, engines: list[str], path: KeyPath
) -> tuple[list[str], list[Mistake]]:
    """The engines that take the variant's settings, or else what is wrong with those."""
    if not engines:
        return [], [Mistake(path, "this needs `weights`, a `command` or a `url`")]
    found = {name: list(_mistakes(replace(spec, engine=name), variant, path)) for name in engines}
    suited = [name for name in engines if not found[name]]
    if len(suited) > 1 and (key := next((k for k in _FOR_ONE_ENGINE if getattr(variant, k)), None)):
        message = f"{' and '.join(suited)} read these weights; say with `engine` which this is for"
        return [], [Mistake((*path, key), message)]
    return suited, [] if suited else found[engines[0]]


def _mistakes(spec: Spec, variant: VariantConfig, path: KeyPath) -> Iterator[Mistake]:
    engine = engine_named(spec.engine)
    given = {
        key
        for key in ENGINE_KEYS - _FOR_EVERY_ENGINE
        if getattr(variant, key)
        and getattr(variant, key) != VariantConfig.model_fields[key].default
    }
    missing = engine.traits.required - given
    for key in sorted(missing):
        yield Mistake(path, f"the engine `{engine.name}` needs `{key}`")
    for key in sorted(given - engine.traits.required - engine.traits.optional):
        yield Mistake((*path, key), f"the engine `{engine.name}` does not take this key")
    if variant.replicas.max > 1 and (variant.device or engine.traits.external):
        yield Mistake((*path, "replicas"), "copies need a managed engine with no fixed `device`")
    if not missing:
        try:
            engine.validate(spec)
        except BadSpec as error:
            yield Mistake(path, str(error))


def _one_for_each(
    variant: VariantConfig, spec: Spec, engines: list[str]
) -> Iterator[VariantConfig]:
    """What the user asked to keep running is one engine: the first that is installed."""
    if len(engines) < 2:
        yield from (variant.model_copy(update={"engine": name}) for name in engines)
        return
    kept = engines[0]
    if variant.preload or variant.replicas.min:
        kept = next((name for name in engines if _is_installed(replace(spec, engine=name))), kept)
    on_demand = {"preload": False, "replicas": variant.replicas.model_copy(update={"min": 0})}
    for name in engines:
        changes = {"engine": name} | ({} if name == kept else on_demand)
        yield variant.model_copy(update=changes).as_alternative()


def _is_installed(spec: Spec) -> bool:
    try:
        engine_named(spec.engine).probe(spec)
    except EngineError:
        return False
    return True


def _listed(model: ModelConfig) -> dict[str, str]:
    """The weights of a model that is written as a list of them."""
    unnamed = {key: v.weights for key, v in model.variants.items() if UNNAMED.fullmatch(key)}
    return {key: source for key, source in unnamed.items() if source and len(unnamed) > 1}


def _different_models(
    name: str, model: ModelConfig, located: Mapping[str, Weights | BadWeights]
) -> Iterator[Mistake]:
    """A list of weights is easily mistaken for a list of models."""
    found = [(key, located.get(source)) for key, source in _listed(model).items()]
    readable = [(key, weights) for key, weights in found if isinstance(weights, Weights)]
    for (_, first), (key, second) in itertools.pairwise(readable):
        try:
            difference = other_shape(first, second)
        except BadWeights:
            continue
        if difference:
            message = f"these weights and those before are different models: {difference}"
            yield Mistake(("models", name, "variants", key), f"{message}; give each its own name")
