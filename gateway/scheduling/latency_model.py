"""Predicts how long a request takes on a replica: a prior, corrected by measurements.

The device time of one request has five terms:

    C + prompt * (p0 + pc * prompt / 2) + output * (g0 + gc * (prompt + output / 2))

That is a fixed cost, then for each prompt token and each output token a base cost and a cost that
grows with the tokens before it. With `n` requests at once, each lasts `n` times its device time.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from itertools import islice
from operator import mul
from typing import Any, NamedTuple

from msgspec import Struct

from engines.fit import DeviceKind, Fit
from gateway.scheduling.fitting import (
    TERMS,
    Curve,
    Regression,
    Variation,
    band_of,
    expected_steps,
    linear_steps,
    measurement,
    smooth,
)
from gateway.scheduling.types import Prior, Sample

# For an engine of which nothing is known: middling alone, and somewhat better with batching.
UNKNOWN_SPEED = {1: 100.0, 8: 200.0}
# Published figures for an RTX 4090 put prompt tokens at 22 times the speed of output tokens.
PROMPT_SPEEDUP = 22.0
# The contexts at which a token costs double, to the nearest power of two, in runtime-4090.csv.
PROMPT_DOUBLING_TOKENS = 16_384
OUTPUT_DOUBLING_TOKENS = 65_536

# Errors are relative to the expected time, kept within this factor of the real one. Relative to
# the real one, fast answers would count for more, and the noisiest engine would look too fast.
SCALE_RANGE = 1.5
# That factor widens by this many standard deviations of the variation with content.
DEVIATIONS = 3.0
# Until it has this many lone answers, an error is the prior's and says nothing of their content.
SETTLED = 2.0
# Up to this mean concurrency, a request's first token has hardly waited for anyone else.
ALONE = 1.02
# A few peers tell as much as all 64 replicas would.
MAX_PEERS = 4
# A line is drawn only through bands with this much trust. Chosen in simulation.
CURVE_TRUST = 0.3

# Published reports put weights in RAM at 10 to 30 times slower than on a GPU.
CPU_PACE = 0.05
# Avoids dividing by zero when a server reports no usage, which makes the typical request empty.
MIN_SECONDS = 1e-6


class Work(Struct, frozen=True):
    """The size of a request, in tokens."""

    prompt: float
    output: float
    cached: float = 0.0

    def amounts(self) -> tuple[float, ...]:
        """What multiplies each of C, p0, pc, g0 and gc."""
        prompt, output, cached = self.prompt, self.output, self.cached
        fresh = prompt - cached
        return 1.0, fresh, fresh * (cached + fresh / 2), output, output * (prompt + output / 2)


# The typical request is a chat turn, until real ones have been seen.
FIRST_GUESS = Work(prompt=256, output=256)


def guess_terms(prior: Prior, concurrency: float) -> tuple[float, ...]:
    speed = prior.speed or UNKNOWN_SPEED
    prompt = 1 / (prior.prompt_speed or PROMPT_SPEEDUP * total_speed(speed, 1))
    output = 1 / total_speed(speed, concurrency)
    return output, prompt, prompt / PROMPT_DOUBLING_TOKENS, output, output / OUTPUT_DOUBLING_TOKENS


def total_speed(points: Mapping[int, float], concurrency: float) -> float:
    """Tokens a second between the given points, and no better than the last beyond them."""
    known = sorted(points)
    if concurrency >= known[-1]:
        return points[known[-1]]
    if concurrency <= known[0]:
        return points[known[0]] * math.sqrt(concurrency / known[0])
    # A decoding step costs a fixed time plus a time for each request, so steps are what is linear.
    above = bisect_left(known, concurrency)
    low, high = known[above - 1], known[above]
    low_step, high_step = low / points[low], high / points[high]
    return concurrency / (low_step + (high_step - low_step) * (concurrency - low) / (high - low))


class Slowdown(NamedTuple):
    """How many times slower than its prior a variant is: for a typical request, and by term."""

    overall: float
    factors: Sequence[float]


class LatencyModel:
    def __init__(self, prior: Prior) -> None:
        self.prior = prior
        self.samples = 0
        self.prior_scale = 1.0
        """The share of a published prior's speed to expect on this variant's devices."""
        self.peers: Sequence[LatencyModel] = ()
        """The model's other variants. They show how this hardware compares with the priors'."""
        self.typical = FIRST_GUESS
        """The request by which it is compared with its prior."""
        self.variation = Variation()
        self._bands: dict[int, Regression] = {}
        self._slowdowns: dict[int, Slowdown] = {}
        self._measured: Curve = {}
        self._curve: Curve = {}
        self._unsolved: set[int] = set()
        self._terms: dict[int, tuple[float, ...]] = {}

    def seconds(self, work: Work, concurrency: int) -> float:
        """From dispatch to the last token, with this many requests running."""
        total: float = sum(map(mul, self.terms(concurrency), work.amounts()))
        return concurrency * total

    def first_token_seconds(self, work: Work, concurrency: int) -> float:
        """A prompt is read at full speed, and then waits for one step of the whole batch."""
        prefill = self.seconds(Work(work.prompt, 0, work.cached), 1)
        return prefill + concurrency / self.tokens_per_second(concurrency, work.prompt)

    def tokens_per_second(self, concurrency: int, context: float = 256) -> float:
        terms = self.terms(concurrency)
        return 1 / ((terms[3] + terms[4] * context) or self._guess(concurrency)[3])

    def terms(self, concurrency: int) -> tuple[float, ...]:
        if (terms := self._terms.get(concurrency)) is None:
            factors = self._factors(band_of(concurrency))
            terms = self._terms[concurrency] = tuple(map(mul, self._guess(concurrency), factors))
        return terms

    def stddev(self, concurrency: int) -> float:
        """The standard deviation of a prediction at this concurrency, as a share of it."""
        return math.sqrt(self._slowdown()[band_of(concurrency)].variance)

    def evidence(self, concurrency: int) -> float:
        """The weight of recent samples in this band."""
        fit = self._bands.get(band_of(concurrency))
        return fit.weight if fit else 0.0

    @property
    def unknown(self) -> bool:
        return not self.prior.speed and not self._bands

    @property
    def max_concurrency(self) -> int:
        """The highest concurrency at which it has been measured."""
        return max((b for b in self._slowdowns if self._trust(b) >= CURVE_TRUST), default=1)

    def learn(
        self,
        sample: Sample,
        concurrency: float,
        weight: float,
        pace: float = 1.0,
        prefill_ratio: float = 1.0,
    ) -> None:
        """Takes effect at `refresh`.

        `pace` is the share of its full speed that the engine had. `prefill_ratio` is this
        request's share of the prompts read meanwhile, as a multiple of its own prompt.
        """
        band = band_of(concurrency)
        cached = min(sample.cached_tokens, sample.prompt_tokens)
        own = Work(sample.prompt_tokens, sample.output_tokens, cached).amounts()
        amounts = own[0], own[1] * prefill_ratio, own[2] * prefill_ratio, own[3], own[4]
        # The prior's slope carries the sample from where it was taken to the middle of its band.
        here, there = (sum(map(mul, self._guess(n), amounts)) for n in (concurrency, band))
        seconds = sample.total_seconds * pace / concurrency * there / here
        expected = sum(map(mul, self.terms(band), amounts)) if self._slowdowns else seconds
        # Dividing by a time makes errors relative, so long answers do not drown out short ones.
        leeway = math.exp(DEVIATIONS * self.variation.spread)
        scale = min(max(expected, seconds / SCALE_RANGE / leeway), seconds * SCALE_RANGE * leeway)
        relative, total = [amount / scale for amount in amounts], seconds / scale
        rows = [(relative, total)]
        if concurrency < ALONE and sample.first_token_seconds > 0 and sample.output_tokens > 0:
            # A lone request's first token separates prefill from decode. In a batch it cannot.
            prefill = [amount / scale for amount in own[:3]]
            first = [*prefill, *(amount / sample.output_tokens for amount in relative[3:])]
            rows.append((first, total * sample.first_token_seconds / sample.total_seconds))
        if concurrency < ALONE and weight == 1 and expected and self.evidence(1) >= SETTLED:
            self.variation.observe(seconds / expected)
        self._bands.setdefault(band, Regression()).observe(rows, weight)
        self._unsolved.add(band)
        self.samples += 1

    def refresh(self) -> None:
        """Apply new samples. The caller must refresh the peers too, since they depend on it."""
        while self._unsolved:
            band = self._unsolved.pop()
            self._slowdowns[band] = self._solve(band, self._bands[band])
        spread = self.variation.spread
        self._measured = {
            band: measurement(band, slowdown.overall, self._bands[band].weight, spread)
            for band, slowdown in self._slowdowns.items()
        }
        self._curve = {}
        self._terms.clear()

    def scale_prior(self, scale: float) -> None:
        if not self.prior.stated and scale != self.prior_scale:
            self.prior_scale = scale
            self._unsolved.update(self._bands)
            self.refresh()

    def store(self) -> dict[str, Any]:
        """The sums are in seconds, not slowdowns, so they stay valid if the prior changes."""
        bands = {str(band): asdict(fit) for band, fit in self._bands.items()}
        return {"samples": self.samples, "bands": bands, "variation": asdict(self.variation)}

    def restore(self, stored: Mapping[str, Any]) -> None:
        bands = {band_of(int(n)): Regression.restore(fit) for n, fit in stored["bands"].items()}
        slowdowns = {n: self._solve(n, fit) for n, fit in bands.items()}
        self.variation = Variation.restore(stored.get("variation", {}))
        self.samples, self._bands, self._slowdowns = int(stored["samples"]), bands, slowdowns
        self.refresh()

    def _solve(self, band: int, fit: Regression) -> Slowdown:
        """The overall factor is that of a typical request, not the best fit to all samples.

        The best fit leans towards fast samples, and would make unmeasured peers look too fast.
        """
        guess = self._guess(band)
        common, factors = fit.solve(guess)
        parts = list(map(mul, guess, self.typical.amounts()))
        return Slowdown(sum(map(mul, parts, factors)) / sum(parts) or common, factors)

    def _guess(self, concurrency: float) -> list[float]:
        return [term / self.prior_scale for term in guess_terms(self.prior, concurrency)]

    def _factors(self, band: int) -> Sequence[float]:
        """A factor for each term: scaled by the whole curve, in the nearest bands' proportions."""
        slowdown = math.exp(self._slowdown()[band].mean)
        if not self._slowdowns:
            return [slowdown] * TERMS
        overall, factors = self._slowdowns[band] if self._trust(band) == 1 else self._nearby(band)
        return [factor * slowdown / overall for factor in factors]

    def _slowdown(self) -> Curve:
        if self._curve:
            return self._curve
        stated = self.prior.stated
        alike = (p for p in self.peers if p._measured and p.prior.stated == stated)
        peers = islice((peer._measured for peer in alike if peer is not self), MAX_PEERS)
        on_gpu = self.prior_scale == 1
        steps = expected_steps(self.prior, self._measured, list(peers), on_gpu=on_gpu)
        known = {b: m for b, m in self._measured.items() if self._trust(b) >= CURVE_TRUST}
        if not self.prior.speed and len(known) > 1:
            # The default curve describes no real engine, and would hide how well this one batches.
            steps = linear_steps(steps, known, self._guessed_seconds)
        self._curve = smooth(steps, [self._measured])
        return self._curve

    def _guessed_seconds(self, concurrency: int) -> float:
        total: float = sum(map(mul, self._guess(concurrency), self.typical.amounts()))
        return concurrency * total

    def _trust(self, band: int) -> float:
        """How well a band's terms are known, from 0 to 1. A larger batch needs more samples."""
        if band not in self._slowdowns:
            return 0.0
        return min(1.0, self._bands[band].weight / math.sqrt(band))

    def _nearby(self, band: int) -> Slowdown:
        """The measured slowdowns, averaged by inverse distance.

        In a batch each request waits on the others' prompts, which blurs the terms. So only the
        overall factor is taken from a band above this one.
        """
        weights = [self._trust(b) ** 2 / (0.1 + math.log2(b / band) ** 2) for b in self._slowdowns]
        rows = [
            (overall, *(factors if measured <= band else [overall] * TERMS))
            for measured, (overall, factors) in self._slowdowns.items()
        ]
        total = sum(weights)
        overall, *factors = (sum(map(mul, weights, c)) / total for c in zip(*rows, strict=True))
        return Slowdown(overall, factors)


def pace_of(fit: Fit) -> float:
    """Expected speed, as a share of what a GPU with room for everything would give."""
    on_cpu = bool(fit.devices) and fit.devices[0].kind is DeviceKind.CPU
    return max(fit.pace, 1e-3) * (CPU_PACE if on_cpu else 1.0)


class Forecast:
    """A latency model applied to one choice of settings and to the model's typical request.

    It caches its results, so make a new one when any of those changes.
    """

    def __init__(self, fitted: LatencyModel, typical: Work, slots: int, pace: float) -> None:
        self._fitted, self.typical, self.slots, self.pace = fitted, typical, slots, pace
        self._latencies: dict[int, float] = {}

    def seconds(self, work: Work, concurrency: int) -> float:
        return self._fitted.seconds(work, concurrency) / self.pace

    def first_token_seconds(self, work: Work) -> float:
        return self._fitted.first_token_seconds(work, 1) / self.pace

    @cached_property
    def prefill_speed(self) -> float:
        """Prompt tokens a second."""
        _, base, growth, *_ = self._fitted.terms(1)
        seconds_each = base + growth * self.typical.prompt / 2
        return self.pace / seconds_each if seconds_each else math.inf

    def latency(self, concurrency: int) -> float:
        """Seconds for a typical request, with this many running."""
        if (seconds := self._latencies.get(concurrency)) is None:
            seconds = max(MIN_SECONDS, self.seconds(self.typical, concurrency))
            self._latencies[concurrency] = seconds
        return seconds

    def delay(self, load: int) -> float:
        """Seconds for a typical request, waiting included, with this many running or waiting."""
        running = min(load, self.slots)
        return self.latency(running) * load / running

    def terms(self, concurrency: int) -> list[float]:
        return [term / self.pace for term in self._fitted.terms(concurrency)]

    def slower(self, factor: float) -> "Forecast":
        return Forecast(self._fitted, self.typical, self.slots, self.pace / factor)
