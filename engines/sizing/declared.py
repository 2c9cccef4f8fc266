"""Sizing for servers whose insides are unknown: `command` and `openai`. It sets no options."""

from engines.fit import Budget, Fit, NoFit
from engines.model_info import ModelInfo
from engines.sizing import format_bytes, names, on_offer
from engines.spec import Spec

DEFAULT_SLOTS = 16


def fit(spec: Spec, info: ModelInfo | None, budget: Budget) -> Fit | NoFit:
    need = spec.memory_bytes or 0
    if need and any(room.free_bytes < need for room in budget.compute):
        return NoFit(
            f"It needs {format_bytes(need)} by its `memory` setting, and "
            f"{on_offer(*budget.compute)}."
        )
    if not budget.compute:
        reason = "It runs elsewhere, and takes no memory here."
    elif spec.memory_bytes is None:
        reason = f"Runs on {names(budget.compute)}. Set `memory` to reserve room for it."
    else:
        reason = f"Fits on {names(budget.compute)}, by its `memory` setting."
    return Fit(
        devices=tuple(room.device for room in budget.compute),
        footprint={room.device.name: need for room in budget.compute},
        context=spec.context,
        slots=spec.slots or DEFAULT_SLOTS,
        reason=reason,
    )
