"""Which replicas have which prompts cached, and when that is worth going to them for."""

from collections import OrderedDict

from msgspec import Struct

from gateway.scheduling.latency_model import Work
from gateway.scheduling.replica import ReplicaState
from gateway.scheduling.types import Request

# More prompts than any engine's cache holds, in a few megabytes.
MAX_PROMPTS = 4096


class CachedPrompt(Struct):
    ready_at: float
    """Identifies the run of the engine, since a later run may have an empty cache."""
    tokens: int
    lost_seconds: float = 0.0
    """What staying has cost so far. Without it, a long prompt would pin a chat for good."""


class Affinity:
    """A prompt is known by its conversation, and by each of its long prefixes."""

    def __init__(self) -> None:
        self._prompts: OrderedDict[int, dict[ReplicaState, CachedPrompt]] = OrderedDict()

    def find(self, request: Request) -> dict[ReplicaState, CachedPrompt]:
        """The most that each replica has of it."""
        found: dict[ReplicaState, CachedPrompt] = {}
        for key in _keys(request):
            for replica, cached in self._prompts.get(key, {}).items():
                longest = found.get(replica)
                if _is_held(replica, cached) and (not longest or cached.tokens > longest.tokens):
                    found[replica] = cached
        return found

    def missed_tokens(self, request: Request, replica: ReplicaState) -> int:
        """The most of it that any replica has had, if that is more than this one has. Else 0."""
        holders = (self._prompts.get(key, {}).values() for key in _keys(request))
        most = max((cached.tokens for each in holders for cached in each), default=0)
        own = self.find(request).get(replica) if most else None
        return 0 if own and own.tokens == most else most

    def remember(self, request: Request, replica: ReplicaState, tokens: int) -> None:
        lengths = dict(request.prefixes)
        for key in _keys(request):
            holders = self._prompts.setdefault(key, {})
            lost_seconds = holders[replica].lost_seconds if replica in holders else 0.0
            length = lengths.get(key, tokens)
            holders[replica] = CachedPrompt(replica.ready_at, length, lost_seconds)
            self._prompts.move_to_end(key)
            if len(self._prompts) > MAX_PROMPTS:
                self._prompts.popitem(last=False)

    def forget(self, replica: ReplicaState) -> None:
        for holders in self._prompts.values():
            holders.pop(replica, None)


def _keys(request: Request) -> list[int]:
    keys = [key for key, _ in request.prefixes]
    return keys if request.conversation is None else [*keys, request.conversation]


def _is_held(replica: ReplicaState, cached: CachedPrompt) -> bool:
    return cached.ready_at == replica.ready_at or replica.spec.saves_prompts


def worth_staying(
    cached: CachedPrompt, holder: ReplicaState, gear: ReplicaState, work: Work, load: int
) -> bool:
    """Rent or buy: moving costs one prefill, and staying costs a little on every turn.

    `work` is the request as the gear would see it.
    """
    warm = Work(work.prompt, work.output, min(cached.tokens, work.prompt))
    here = holder.occupancy.running + 1
    staying = holder.forecast.seconds(warm, here)
    if holder.devices & gear.devices:
        # Time on a shared device is taken from everyone on it, so compare device time.
        there = min(load, gear.forecast.slots)
        lost = staying / here - gear.forecast.seconds(warm, there) / there
    else:
        lost = staying - gear.forecast.seconds(warm, gear.occupancy.running + 1)
    saved = gear.forecast.first_token_seconds(work) - gear.forecast.first_token_seconds(warm)
    cached.lost_seconds = max(0.0, cached.lost_seconds + lost)
    return cached.lost_seconds < saved
