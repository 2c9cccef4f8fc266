"""/api/tags, /api/ps and /api/show: the models, described in Ollama's terms."""

import asyncio
import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import asdict

from engines.errors import BadWeights
from engines.model_info import Format, ModelInfo
from engines.spec import Feature, Task
from engines.templates.analysis import markup_of
from gateway.api.models import STARTED, meant_name
from gateway.api.ollama.request import Options
from gateway.errors import GatewayError
from gateway.runtime.request import Model
from gateway.runtime.runtime import Runtime
from gateway.runtime.status import ModelStatus
from gateway.runtime.tasks import in_thread
from gateway.scheduling.types import State

_READING_SECONDS = 2.0  # Enough for a large library, and well within any client's timeout.
_LOADED = (State.READY, State.DRAINING)
_FOR_EVER_SECONDS = 2**63 / 1e9  # Go's longest duration, which `ollama ps` shows as "Forever".
_CAPABILITIES = {Feature.TOOLS: "tools", Feature.VISION: "vision", Feature.INFILL: "insert"}
_TASKS = {Task.CHAT: "completion", Task.EMBEDDING: "embedding", Task.RERANK: "rerank"}
_OPTION_NAMES = {
    "max_tokens": "num_predict",
    "max_completion_tokens": "num_predict",
    "repetition_penalty": "repeat_penalty",
}
# Continue sends a suffix only to a model whose template names the variable that Ollama's would.
_INFILL_COMMENT = "{# This model fills in the middle, between .Prompt and .Suffix #}"


class OllamaDetails(Struct):
    parent_model: str = ""
    format: str = ""
    family: str = ""
    families: list[str] = []
    parameter_size: str = ""
    quantization_level: str = ""


class Summary(Struct, kw_only=True):
    name: str
    model: str
    digest: str
    details: OllamaDetails


class ListedModel(Summary, kw_only=True):
    modified_at: datetime
    size: int


class LoadedModel(Summary, kw_only=True):
    size: Annotated[int, Meta(description="Bytes of memory, of all its variants together.")]
    size_vram: int
    expires_at: datetime
    context_length: int


class ListedModels(Struct):
    models: list[ListedModel]


class LoadedModels(Struct):
    models: list[LoadedModel]


class ShownModel(Struct, kw_only=True, omit_defaults=True):
    modelfile: str
    parameters: str
    template: Annotated[str, Meta(description="In Jinja.")]
    system: str = ""
    details: OllamaDetails
    model_info: dict[str, str | int]
    capabilities: list[str]
    modified_at: datetime


async def until_read(runtime: Runtime) -> None:
    """Just after a start, a model has no size or digest until its headers have been read."""
    with suppress(TimeoutError, GatewayError):
        async with asyncio.timeout(_READING_SECONDS):
            for name in list(runtime.config.models):
                await runtime.model(name)


async def list_tags(runtime: Runtime, names: Mapping[str, str]) -> ListedModels:
    """`names` are those that the caller may use, each with its model. The newest come first."""
    statuses = {model.name: model for model in (await runtime.status_in_slices()).models}
    listed = [
        ListedModel(
            **asdict(_summary(runtime, name, statuses[model])),
            modified_at=_modified_at(statuses[model]),
            size=details.size_bytes if (details := statuses[model].details) else 0,
        )
        for name, model in names.items()
        if _tagged(name) == name or _tagged(name) not in names
    ]
    return ListedModels(sorted(listed, key=lambda each: each.modified_at, reverse=True))


async def list_loaded(runtime: Runtime, names: Mapping[str, str]) -> LoadedModels:
    """Each model once, under the first of its names that the caller may use."""
    first_names = {model: name for name, model in reversed(list(names.items()))}
    loaded = []
    for model in (await runtime.status_in_slices()).models:
        variants = [variant for variant in model.variants if variant.state in _LOADED]
        if not (variants and model.name in first_names):
            continue
        name = model.name if model.name in names else first_names[model.name]
        held = [entry for variant in variants for entry in variant.memory_bytes.items()]
        vram_bytes = sum(size for device, size in held if device.rpartition("/")[2] != "host")
        # `ollama ps` takes any difference for work on the CPU, which an engine's own RAM is not.
        on_gpus = vram_bytes + sum(variant.spilled_bytes for variant in variants)
        seconds = min(runtime.expires_in(model.name), _FOR_EVER_SECONDS)
        loaded.append(
            LoadedModel(
                **asdict(_summary(runtime, name, model)),
                size=on_gpus if vram_bytes else sum(size for _, size in held),
                size_vram=vram_bytes,
                expires_at=datetime.now(UTC) + timedelta(seconds=seconds),
                context_length=max(variant.context or 0 for variant in variants),
            )
        )
    return LoadedModels(loaded)


async def show(runtime: Runtime, asked: str, names: Collection[str]) -> ShownModel:
    name = asked if asked in names else meant_name(asked, names)
    model = await runtime.model(name)
    [status] = [
        each for each in (await runtime.status_in_slices()).models if each.name == model.name
    ]
    info = runtime.model_info(model.name)
    template = (info and info.chat_template) or ""
    capabilities = [_TASKS[model.task]]
    if model.task is Task.CHAT:
        capabilities += [word for each, word in _CAPABILITIES.items() if each in model.features]
        if await in_thread(_reasons, template):
            capabilities.append("thinking")
    parameters = list(_parameters(model, status.context))
    return ShownModel(
        modelfile=_modelfile(name, model.system, parameters),
        parameters="\n".join(f"{key:<30} {value}" for key, value in parameters),
        template=template + (_INFILL_COMMENT if "insert" in capabilities else ""),
        system=model.system,
        details=_details(info),
        model_info=_metadata(name, info, status.context),
        capabilities=capabilities,
        modified_at=_modified_at(status),
    )


def _tagged(name: str) -> str:
    """Clients add `:latest` to a name that has no tag, and then look for it in the list."""
    return name if ":" in name else f"{name}:latest"


def _summary(runtime: Runtime, name: str, model: ModelStatus) -> Summary:
    return Summary(
        name=_tagged(name),
        model=_tagged(name),
        digest=model.details.digest if model.details else "0" * 64,
        details=_details(runtime.model_info(model.name)),
    )


def _modified_at(model: ModelStatus) -> datetime:
    return datetime.fromtimestamp((model.details and model.details.modified_at) or STARTED, UTC)


def _details(info: ModelInfo | None) -> OllamaDetails:
    if info is None:
        return OllamaDetails()
    count = info.parameters
    return OllamaDetails(
        format=Format.GGUF if info.format is Format.GGUF else Format.SAFETENSORS,
        family=info.architecture,
        families=[info.architecture],
        parameter_size=f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
        quantization_level=info.precision,
    )


def _metadata(name: str, info: ModelInfo | None, context: int | None) -> dict[str, str | int]:
    """Under GGUF's keys. Clients size prompts by the context, so it is the one that is served."""
    architecture = (info and info.architecture) or "unknown"
    general: dict[str, str | int] = {"architecture": architecture, "basename": name}
    sizes = {"context_length": context or (info.trained_context if info else 0)}
    if info:
        general["parameter_count"] = info.parameters
        sizes |= {
            "block_count": len(info.layers),
            "embedding_length": info.width,
            "feed_forward_length": info.feed_forward,
            "attention.head_count": info.heads,
            "vocab_size": info.vocabulary,
        }
    return {f"general.{key}": value for key, value in general.items()} | {
        f"{architecture}.{key}": size for key, size in sizes.items() if size
    }


def _parameters(model: Model, context: int | None) -> Iterator[tuple[str, str]]:
    """The model's defaults that Ollama has an option for, with their values as it writes them."""
    if context:
        yield "num_ctx", str(context)
    for field, value in model.defaults.items():
        if (option := _OPTION_NAMES.get(field, field)) in Options.__struct_fields__:
            for each in value if isinstance(value, list) else [] if value is None else [value]:
                yield option, json.dumps(each, ensure_ascii=False)


def _modelfile(name: str, system: str, parameters: list[tuple[str, str]]) -> str:
    lines = [f"FROM {_tagged(name)}", *([f'SYSTEM """{system}"""'] if system else [])]
    return "\n".join([*lines, *(f"PARAMETER {key} {value}" for key, value in parameters), ""])


def _reasons(template: str) -> bool:
    with suppress(BadWeights):
        return markup_of(template).reasons
    return False
