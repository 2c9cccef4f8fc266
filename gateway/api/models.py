"""The names that clients may ask for. Answered from the status snapshot, so never slow."""

import time
from collections.abc import Collection
from datetime import UTC, datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct

from engines.spec import Feature, Task
from gateway.errors import Code, GatewayError, suggest
from gateway.runtime.status import ModelStatus, Status
from gateway.scheduling.types import State

_SOONEST_FIRST = (
    State.READY,
    State.WAKING,
    State.ASLEEP,
    State.FALLING_ASLEEP,
    State.STARTING,
    State.PREPARING,
    State.DRAINING,
    State.STOPPING,
    State.STOPPED,
    State.FAILED,
    State.UNAVAILABLE,
)
_LONGEST_NAME = 500
STARTED = int(time.time())


class VariantCard(Struct):
    name: str
    engine: str
    state: State
    context_length: int | None


class ModelCard(Struct, kw_only=True, tag_field="object", tag="model"):
    """OpenAI's fields, Gearshift's own, and then those that Anthropic's SDK requires."""

    id: str
    created: int = STARTED
    owned_by: str = "gearshift"
    root: Annotated[str, Meta(description="The model behind an alias, preset or adapter.")]
    task: Task
    context_length: Annotated[int | None, Meta(description="The longest of any variant.")]
    features: list[Feature]
    state: Annotated[State, Meta(description="That of the variant that could answer soonest.")]
    variants: list[VariantCard]
    type: Literal["model"] = "model"
    display_name: str
    created_at: datetime = datetime.fromtimestamp(STARTED, UTC)
    lifecycle: Literal["active"] = "active"
    max_input_tokens: int | None


class ModelList(Struct, tag_field="object", tag="list"):
    data: list[ModelCard]
    has_more: bool = False


def list_models(status: Status, names: Collection[str]) -> ModelList:
    """`names` are those that the caller may use."""
    return ModelList(
        [
            _card(name, model.name if model.name in names else name, model)
            for model in status.models
            for name in (model.name, *model.aliases, *model.presets, *model.adapters)
            if name in names
        ]
    )


def find_model(status: Status, name: str, names: Collection[str]) -> ModelCard:
    cards = {card.id: card for card in list_models(status, names).data}
    return cards[name if name in cards else meant_name(name, cards)]


def meant_name(name: str, known: Collection[str]) -> str:
    """The one known name that this is another spelling of, or else a 404.

    It may differ in case and `:latest`, and have a provider before it or lack the owner. Two
    different owners, or two tags, are two models.
    """
    if (untagged := name.removesuffix(":latest")) in known:  # Every request of Ollama's clients.
        return untagged
    parts = _parts(name[:_LONGEST_NAME])
    names = {each: _parts(each) for each in known}
    readings = [[each for each in known if names[each] == parts[i:]] for i in range(len(parts))]
    readings.append([each for each in known if names[each][-1:] == parts])
    found = next(filter(None, readings), [])
    if len(found) == 1:
        return found[0]
    hint = f"it could be {' or '.join(found)}." if found else suggest(name, known)
    message = f"There is no model `{name[:200]}`; {hint}"
    raise GatewayError(Code.MODEL_NOT_FOUND, message, param="model")


def _parts(name: str) -> list[str]:
    return [part for part in name.strip().lower().removesuffix(":latest").split("/") if part]


def _card(name: str, root: str, model: ModelStatus) -> ModelCard:
    states = [variant.state for variant in model.variants]
    return ModelCard(
        id=name,
        root=root,
        task=model.task,
        context_length=model.context,
        features=model.features,
        state=min(states, key=_SOONEST_FIRST.index, default=State.PREPARING),
        variants=[
            VariantCard(variant.name, variant.engine, variant.state, variant.context)
            for variant in model.variants
        ],
        display_name=name,
        max_input_tokens=model.context,
    )
