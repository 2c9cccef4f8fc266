"""`gearshift pull --forms`: the published quantisations that suit this machine, to pick from."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace

from rich.table import Table

from engines.errors import BadWeights
from engines.fit import DeviceKind, Fit
from engines.headers import read_model_info
from engines.headers.comparison import other_shape
from engines.model_info import ModelInfo
from engines.sizing import counted, format_bytes
from engines.weights import Weights, locate
from engines.weights.reference import Reference
from engines.weights.search import Published, base_of, quantisations_of
from gateway.cli.planning import dry_run
from gateway.cli.tables import cell, new_table, print_notes, print_parts
from gateway.config.errors import ConfigError
from gateway.config.schema import Config, ModelConfig
from gateway.library.scan import model_config
from gateway.memory.variant import ResolvedVariant

_USUAL = "Q4_K_M"
_UNQUANTISED = ("bfloat16", "float16", "float32")
_READERS = 8


@dataclass(frozen=True)
class Choice:
    form: Published
    precision: str
    variant: ResolvedVariant
    fit: Fit


def original_of(reference: Reference) -> str:
    """The repository whose forms are wanted.

    The hub calls a fine-tune a quantisation of its base as soon as it also holds an ONNX or a GGUF.
    So one that has unquantised weights stands for itself.
    """
    with suppress(BadWeights):
        weights = locate(str(replace(reference, quant=None)))
        if not weights.is_gguf and read_model_info(weights).precision in _UNQUANTISED:
            return reference.repo
    return base_of(reference)


def pick_forms(base: str, vram_bytes: Sequence[int] | None) -> list[str]:
    """List the choices, and return the references of those picked on standard input."""
    original = None
    with suppress(BadWeights):  # It may be gated, though its quantisations are not.
        read_model_info(weights := locate(base))
        original = weights
    try:
        groups = quantisations_of(base)
    except BadWeights as error:
        advice = "A mirror may have no search: pull each form by its name, with one --name."
        raise BadWeights(f"The search for forms of {base} failed. {advice} {error}") from error
    if original and not any(form.quant for group in groups for form in group):
        with suppress(BadWeights):  # Nobody has published a GGUF, but one can be made.
            made = f"{base}:{_USUAL}"
            groups.append([Published(made, read_model_info(locate(made)).weights_bytes)])
    choices = _suitable(groups, original, vram_bytes)
    published = sum(map(len, groups))
    if not choices:
        raise ConfigError(
            f"Of {counted(published, 'quantisation')} of {base} that the hub lists, none suits "
            "this machine's memory and engines. Choose a smaller model."
        )
    print_parts([cell(f"Forms of {base} that suit this machine", "bold"), _table(choices)])
    if left_out := published - len(choices):
        print_notes([f"Left out: {left_out} that are too large, for other engines, or repeats."])
    return [choices[number - 1].form.source for number in _ask(len(choices))]


def _suitable(
    groups: list[list[Published]], original: Weights | None, vram_bytes: Sequence[int] | None
) -> list[Choice]:
    """A header takes megabytes to read, so one GGUF of a repository stands for its others."""

    def config_of(group: list[Published]) -> ModelConfig | None:
        with suppress(BadWeights):
            info = read_model_info(weights := locate(group[0].source))
            if not (original and other_shape(original, weights)):  # Such as a draft model for it.
                return model_config({group[0].source: info})
        return None

    with ThreadPoolExecutor(_READERS) as threads:
        configs = dict(enumerate(threads.map(config_of, groups)))
    models = {str(number): config for number, config in configs.items() if config}
    result = dry_run(Config(library=True, models=models), vram_bytes)
    capacity = {name: offer.capacity_bytes for name, offer in result.offers.items()}
    choices: list[Choice] = []
    for number in models:
        variants = [each.resolved for each in result.variants if each.resolved.spec.model == number]
        seen = {choice.form.quant for choice in choices} - {"", _USUAL}
        found = _choices(groups[int(number)], variants, capacity)
        choices += [choice for choice in found if choice.form.quant not in seen]
    return [choice for choice in choices if not choice.fit.spilled_bytes] or choices


def _choices(
    group: list[Published], variants: list[ResolvedVariant], capacity: Mapping[str, int]
) -> Iterator[Choice]:
    """Each form on the first engine that fits it. One that is not installed counts on a GPU."""
    is_made_here = group[0].source.endswith(f":{_USUAL}") and not group[0].quant
    for form in group:
        for variant in sorted(variants, key=lambda variant: bool(variant.missing_engine)):
            if (info := variant.info) is None or (info.converted and not is_made_here):
                continue
            info = _scaled(info, form.size_bytes / group[0].size_bytes)
            fit = replace(variant, info=info).fit(capacity)
            if isinstance(fit, Fit) and not (
                variant.missing_engine and fit.devices[0].kind is DeviceKind.CPU
            ):
                yield Choice(form, form.quant or info.precision, variant, fit)
                break


def _scaled(info: ModelInfo, factor: float) -> ModelInfo:
    layers = tuple(
        replace(
            layer,
            weights_bytes=int(layer.weights_bytes * factor),
            expert_bytes=int(layer.expert_bytes * factor),
        )
        for layer in info.layers
    )
    return replace(
        info,
        layers=layers,
        weights_bytes=int(info.weights_bytes * factor),
        embedding_bytes=int(info.embedding_bytes * factor),
    )


def _table(choices: list[Choice]) -> Table:
    table = new_table(["#", "FORM", "ENGINE", "PUBLISHER", "WEIGHTS"], ["SIZE", "CONTEXT"])
    for number, choice in enumerate(choices, 1):
        form, fit = choice.form, choice.fit
        engine = choice.variant.spec.engine
        engine += " (not installed)" if choice.variant.missing_engine else ""
        engine += " (partly in RAM)" if fit.spilled_bytes else ""
        table.add_row(
            *map(cell, (str(number), choice.precision, engine, form.publisher, form.source)),
            format_bytes(form.size_bytes),
            f"{fit.context:,}" if fit.context else "-",
        )
    return table


def _ask(count: int) -> list[int]:
    while True:
        print("Numbers to pull, such as `1 3`, or nothing: ", end="", file=sys.stderr, flush=True)
        words = re.findall(r"[^\s,]+", sys.stdin.readline())
        if not sys.stdin.isatty():
            print(file=sys.stderr)
        wrong = [word for word in words if word not in map(str, range(1, count + 1))]
        if not wrong:
            return list(dict.fromkeys(map(int, words)))
        problem = f"`{wrong[0][:20]}` is not a number from 1 to {count}."
        if not sys.stdin.isatty():
            raise ConfigError(problem)
        print_notes([problem])
