"""A request as the runtime sees it: what it asks for, its attempts, and who answers it."""

import re
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from engines.spec import Feature, Task
from engines.transcript import Events, Transcript
from engines.truncation import Truncation
from gateway.errors import Code, GatewayError
from gateway.runtime.quota import Quota
from gateway.runtime.replica import EngineRun, Replica
from gateway.runtime.stalls import Watch
from gateway.scheduling.types import Dispatch, Priority, Reason

if TYPE_CHECKING:
    from gateway.runtime.pauses import PendingPause


class Model(Struct, frozen=True, kw_only=True):
    """What a model name in a request resolves to."""

    name: str
    """The configured model, even if the request named an alias, a preset or an adapter."""
    adapter: str | None
    task: Task
    defaults: Mapping[str, Any]
    """The preset's `defaults`, over the model's, over the weights' own generation settings."""
    system: str = ""
    """The system prompt of a chat that has none."""
    features: frozenset[Feature]
    """What at least one variant can do."""
    fallback_features: frozenset[Feature] = frozenset()
    """What only its fallbacks can do, if it has other variants too."""
    vocabulary: int = 0
    """How many token ids it has, or 0 if that is not known."""
    granted_as: str = ""
    """The name that the client used, if its key has that one and not the model's own."""

    @property
    def shown_name(self) -> str:
        """What errors call it."""
        return self.granted_as or self.name

    def concealed_in(self, error: GatewayError) -> GatewayError:
        """The error without the model's own name. It is a copy, since many requests may get one."""
        shown = copy(error)
        if error.code is Code.ENGINE_UNAVAILABLE:  # An engine's words and files name the model.
            shown.message = f"`{self.shown_name}` cannot answer now. The server's log says why."
        else:
            mention = re.compile(rf"(?<!variant )`{re.escape(self.name)}(?=[`/])")
            shown.message = mention.sub(lambda _: f"`{self.shown_name}", error.message)
        return shown


class Outline(Struct, frozen=True):
    """What was seen of a chat's messages as they were read, so that few need a second look."""

    plain: bool = True
    """After at most one system message, the user and the assistant speak in turn, the user last."""
    media: frozenset[str] = frozenset()
    """The kinds that it has: `image`, `audio` or `video`."""
    replaced: frozenset[str] = frozenset()
    """The kinds of item that have been repaired, or have a note in their place."""


class Job(Struct, frozen=True, kw_only=True):
    """Everything about a request except its content: who sent it, and how to route it."""

    id: str
    trace_id: str = ""
    model: Model
    size_bytes: int
    prompt_tokens: int
    """An estimate."""
    needs: frozenset[Feature] = frozenset()
    tools_optional: bool = False
    """Tools are offered but no call is required, so a variant without them may serve."""
    outline: Outline = Outline()
    truncation: Truncation | None = None
    """Set only if the client has asked for a long input to be cut."""
    pin: str | None = None
    seeded: bool = False
    """The client chose the seed, and so expects the same answer each time."""
    conversation: int | None = None
    prefixes: tuple[tuple[int, int], ...] = ()
    """Hashes of its prompt's long prefixes, each with its length in tokens."""
    side_task: bool = False
    priority: Priority = Priority.NORMAL
    client: str = ""
    """The name of the API key."""
    quota: Quota | None = None

    @property
    def wants(self) -> frozenset[Feature]:
        """What it can be served without: tools that are only offered, and sight of past media."""
        tools = frozenset([Feature.TOOLS] if self.tools_optional else [])
        only_past_media = self.outline.media and Feature.VISION not in self.needs
        return tools | {Feature.VISION} if only_past_media else tools

    @property
    def will_lack(self) -> frozenset[Feature]:
        """What it wants and, unless its usual variants fail, is sure not to get."""
        model = self.model
        return self.wants - (
            model.features if self.pin else model.features - model.fallback_features
        )


class Route(Struct, frozen=True):
    """Which variant answers, and why. It is emitted before that variant's first delta."""

    variant: str
    reason: Reason
    tools_dropped: bool = False
    replaced: frozenset[str] = frozenset()
    first_token_at: float = 0.0
    """When the request was first answered, by this variant or an earlier one. Monotonic."""
    prompt_seconds: float = 0.0
    """How long that engine had been at work on it by then."""


@dataclass(slots=True)
class Attempt:
    """One try at a request, holding a slot on one replica."""

    replica: Replica
    run: EngineRun
    dispatch: Dispatch
    watch: Watch
    began: float
    first_event: float | None = None
    """When the engine first answered."""
    events: Events | None = None
    """The engine's stream, while it is being relayed."""
    pause: "PendingPause | None" = None
    needs_attention: bool = True
    """At the first event, and while a pause is pending. It is all that a token has to test."""


@dataclass(slots=True)
class Answer:
    """One generation, across its attempts."""

    transcript: Transcript
    restartable: bool
    """Its client is sent nothing until it is whole."""
    seeded: bool
    continuable: bool
    """As far as is known, another attempt could go on from its transcript."""
    paused_on: Replica | None = None
    paused_at: float | None = None
    """Set from a pause until the next event."""
    longest_context: int = 0
    """Of the engines that it was paused on."""

    @property
    def begins_again(self) -> bool:
        """A pause would lose the work done so far."""
        return self.seeded or not self.continuable
