"""The accounts behind a switch, in request-seconds: what staying costs, and what switching did."""

from dataclasses import dataclass

# A smaller gain could be an error of prediction, and would never repay a start.
LEAST_GAIN = 0.05
# While a model is idle its regrets halve this often, so bursts hours apart do not add up.
HALF_LIFE_SECONDS = 60.0
# The range of `Regret.patience`, from the simulator's mixed day.
LEAST_PATIENCE, MOST_PATIENCE = 0.25, 8.0
# However well switches have paid, a crowd must lose this long each before one is made for it: more
# than a burst of a few seconds and its tail.
BURST_SECONDS = 10.0


@dataclass
class Regret:
    """What not running one variant has cost."""

    request_seconds: float = 0.0
    peak_load: int = 1
    patience: float = 1.0
    """The share of a switch's cost to wait for. It falls while switches to this variant pay."""

    def add(self, gain: float, load: int, seconds: float, idle_seconds: float) -> None:
        """`gain` is the share of the time that it would have saved; negative if it is slower."""
        lost = load * seconds * (gain if gain >= LEAST_GAIN else gain - LEAST_GAIN)
        faded = self.request_seconds * 0.5 ** (idle_seconds / HALF_LIFE_SECONDS)
        self.request_seconds = max(0.0, faded + lost)
        self.peak_load = max(self.peak_load, load) if self.request_seconds else 1

    def outweighs(self, cost: float) -> bool:
        least = min(cost, self.peak_load * BURST_SECONDS)
        return self.request_seconds >= max(least, cost * self.patience)

    def clear(self) -> None:
        self.request_seconds, self.peak_load = 0.0, 1


@dataclass
class Purchase:
    """The last switch, kept until the next shows whether it was worth making.

    It is judged in answers gained and lost, which compare fairly between one user and a crowd.
    """

    regret: Regret
    replaced: str
    answers_lost: float
    answers_gained: float = 0.0

    def add(self, gain: float, answers: float) -> None:
        """`gain` is what the variant that it replaced would have saved on these answers."""
        self.answers_gained += answers * max(0.0, -gain / (1 - gain))

    def judge(self, successor: "Purchase", name: str) -> None:
        """If `name` is what it replaced, then having to switch back is part of its cost."""
        lost = self.answers_lost + (successor.answers_lost if name == self.replaced else 0.0)
        patience = self.regret.patience * (0.5 if self.answers_gained > lost else 2.0)
        self.regret.patience = min(MOST_PATIENCE, max(LEAST_PATIENCE, patience))
