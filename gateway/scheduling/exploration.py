"""Optimism, which has a replica tried whenever it might be faster than it seems.

A replica is ranked as if it were some standard deviations faster than predicted. That number grows
while others serve a load, and falls as the replica serves it. So a close or uncertain rival is
tried soon, one far behind seldom, and none in a short session.
"""

import math
from collections.abc import Iterable
from weakref import WeakKeyDictionary

from gateway.scheduling.fitting import BANDS, band_of
from gateway.scheduling.latency_model import Forecast, Work
from gateway.scheduling.replica import ReplicaState

# Optimism begins after this many answers, and is one standard deviation after this many rounds of
# one request from each user. All of these constants were chosen in simulation.
GRACE_ANSWERS = 6.0
ROUNDS_PER_STDDEV = 24.0
# Those rounds halve this often in a round on the replica itself, so a trial is about one round.
HALVINGS_PER_ROUND = 4
# A measurement goes stale, however exact it was, and no guess is worth more than the upper bound.
MIN_STDDEV, MAX_STDDEV = 0.06, 0.9
# A few answers may all have been of a kind that it writes slowly, such as prose if it speculates.
ONE_ANSWER_STDDEV = 0.4
# The engine in use can be measured at a higher load without a shift, so it starts with this much.
INCUMBENT_STDDEVS = 0.4
# An engine with no prior starts with this much, so it takes a load until it proves slower there.
NO_PRIOR_STDDEVS = 0.9
# A measurement says something about concurrencies up to this many times as high.
MAX_EXTRAPOLATION = 2


class Optimism:
    def __init__(self) -> None:
        self._rounds: WeakKeyDictionary[ReplicaState, dict[int, float]] = WeakKeyDictionary()
        """By band: for how long each replica has gone unmeasured."""

    def answered(
        self, replica: ReplicaState, group: Iterable[ReplicaState], concurrency: float, load: int
    ) -> None:
        """The answer ran at this concurrency, while its device group had this load."""
        low, high = sorted((band_of(concurrency), band_of(load)))
        # A rival has no prompts cached, so trying it is dearer the more of them the gear has.
        forecast, typical = replica.forecast, replica.forecast.typical
        cold_seconds = forecast.seconds(Work(typical.prompt, typical.output), 1)
        weight = forecast.latency(1) / max(cold_seconds, forecast.latency(1))
        for other in group:
            rounds = self._rounds.setdefault(other, {})
            for band in BANDS[BANDS.index(low) : BANDS.index(high) + 1]:
                so_far = rounds.get(band, _first_rounds(other))
                if other is replica and band <= max(low, other.occupancy.limit):
                    rounds[band] = so_far * 0.5 ** (HALVINGS_PER_ROUND / (low + 1))
                else:
                    rounds[band] = so_far + weight / high

    def bias(self, replica: ReplicaState, running: int, *, incumbent: bool) -> float:
        """What multiplies its predicted time with this many requests running."""
        fitted, forecast = replica.latency_model, replica.forecast
        rounds = self._rounds.get(replica, {}).get(band_of(running), _first_rounds(replica))
        grace = GRACE_ANSWERS / running if replica.spec.prior.speed else 0.0
        stddevs = math.sqrt(max(0.0, rounds - grace) / ROUNDS_PER_STDDEV)
        luck = ONE_ANSWER_STDDEV * (1 - _reading_share(forecast, 1))
        floor = max(MIN_STDDEV, luck / math.sqrt(running + fitted.evidence(running)))
        gain = stddevs * min(MAX_STDDEV, max(floor, fitted.stddev(running)))
        known = fitted.max_concurrency
        if incumbent:
            gain = max(gain, INCUMBENT_STDDEVS * batching_stddev(replica, running))
        bias = math.exp(-gain)
        if running == 1:
            return bias
        untried = stddevs > NO_PRIOR_STDDEVS / 2 and running > MAX_EXTRAPOLATION * known
        if untried and not replica.spec.prior.speed:
            # The engines that batch best are often the slowest alone. This far above what has been
            # measured, assume that the further requests cost it nothing.
            bias = min(bias, forecast.latency(known) / forecast.latency(running))
        # However well it batches, each prompt must still be read.
        return max(bias, self.bias(replica, 1, incumbent=False) * _reading_share(forecast, running))


def batching_stddev(replica: ReplicaState, running: int) -> float:
    """How much less is known of its speed with this many requests than with one."""
    stddev = replica.latency_model.stddev
    return min(MAX_STDDEV / 2, math.sqrt(max(0.0, stddev(running) ** 2 - stddev(1) ** 2)))


def _reading_share(forecast: Forecast, running: int) -> float:
    prompt = Work(forecast.typical.prompt, 0, forecast.typical.cached)
    return min(1.0, running * forecast.seconds(prompt, 1) / forecast.latency(running))


def _first_rounds(replica: ReplicaState) -> float:
    return 0.0 if replica.spec.prior.speed else ROUNDS_PER_STDDEV * NO_PRIOR_STDDEVS**2
