"""Should a conversation stay where its prompt is cached? While that saves more than it loses."""

from collections import OrderedDict

from msgspec import Struct

from gateway.scheduling.formula import Work
from gateway.scheduling.runner import Runner

# More conversations than any engine's cache holds, in about a megabyte.
REMEMBERED = 4096


class Home(Struct):
    runner: Runner
    ready_at: float
    """Tells this run of the engine from a later one, whose cache is empty."""
    tokens: int
    lost_seconds: float = 0.0
    """What staying has cost so far. Without it, a long prompt would pin a chat for good."""


class Affinity:
    def __init__(self) -> None:
        self._homes: OrderedDict[int, Home] = OrderedDict()

    def home(self, conversation: int) -> Home | None:
        home = self._homes.get(conversation)
        return home if home and home.ready_at == home.runner.ready_at else None

    def remember(self, conversation: int, runner: Runner, tokens: int) -> None:
        home = self.home(conversation)
        if home and home.runner is runner:
            home.tokens = tokens
        else:
            self._homes[conversation] = Home(runner, runner.ready_at, tokens)
        self._homes.move_to_end(conversation)
        if len(self._homes) > REMEMBERED:
            self._homes.popitem(last=False)


def worth_staying(home: Home, gear: Runner, work: Work, level: int) -> bool:
    """Rent or buy: moving costs one prefill, and staying costs a little on every turn."""
    cached = min(home.tokens, work.prompt)
    warm = Work(work.prompt, work.output, cached)
    here = home.runner.occupancy.running + 1
    staying = home.runner.forecast.seconds(warm, here)
    if home.runner.devices & gear.devices:
        # Time on a shared device is taken from everyone on it, so compare device time.
        there = gear.forecast.admitted(level)
        lost = staying / here - gear.forecast.seconds(warm, there) / there
    else:
        lost = staying - gear.forecast.seconds(warm, gear.occupancy.running + 1)
    saved = gear.forecast.first_token_seconds(work) - gear.forecast.first_token_seconds(warm)
    home.lost_seconds = max(0.0, home.lost_seconds + lost)
    return home.lost_seconds < saved
