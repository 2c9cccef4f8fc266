"""A client's request as the runtime takes it, and what the runtime says about its route."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from engines.spec import Feature, Task
from gateway.scheduling.types import Priority, Reason


class Model(Struct, frozen=True, kw_only=True):
    """What a name that clients may ask for stands for."""

    name: str
    """The configured model, to which an alias or an adapter's name leads."""
    adapter: str | None
    task: Task
    defaults: Mapping[str, Any]
    """The model's `defaults`, over the weights' own generation settings."""
    features: frozenset[Feature]
    """What at least one variant can do."""


class Job(Struct, frozen=True, kw_only=True):
    """Who is asking and how to route it: all of a request but its content."""

    id: str
    model: Model
    size_bytes: int
    prompt_tokens: int
    """An estimate."""
    needs: frozenset[Feature] = frozenset()
    tools_optional: bool = False
    """Tools are offered but no call is required, so they are dropped if no variant has them."""
    pin: str | None = None
    conversation: int | None = None
    side_task: bool = False
    priority: Priority = Priority.NORMAL
    client: str = ""
    """The name of the API key."""


class Route(Struct, frozen=True):
    """Which variant answers, and why. It precedes that variant's first event."""

    variant: str
    reason: Reason
    tools_dropped: bool = False
