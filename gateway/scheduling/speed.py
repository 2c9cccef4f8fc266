"""How long will a request take on this variant? A prior, corrected by what has been measured."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import islice
from operator import mul
from typing import Any, NamedTuple

from gateway.scheduling.formula import FIRST_GUESS, Work, guess_terms
from gateway.scheduling.regression import TERMS, Regression
from gateway.scheduling.slowdown import along_a_line, band_of, expected_steps, measurement
from gateway.scheduling.smoothing import Curve, smooth
from gateway.scheduling.types import Prior, Sample
from gateway.scheduling.variation import Variation

# An answer this many times off its prediction shows that the engine or its work has changed, so
# that bands measured before it cannot be compared with those measured after.
SURPRISE = 3.0
# Errors are relative to the expected time, kept within this factor of the real one. Relative to
# the real one, lucky answers would count for more, and flatter the engine with the most noise.
SCALE_RANGE = 1.5
# Both of those factors widen by this many standard deviations of the variation with content.
DEVIATIONS = 3.0
# Until it has this many lone answers, an error is the prior's and says nothing of their content.
SETTLED = 2.0
# Up to this mean concurrency, a request's first token has hardly waited for anyone else.
ALONE = 1.02
# A few peers tell as much as all 64 replicas would.
MOST_PEERS = 4
# A line is drawn only through bands with this much trust. Chosen in simulation.
CURVE_TRUST = 0.3


class Correction(NamedTuple):
    """How many times slower than its prior a variant is: for a typical request, and by term."""

    overall: float
    factors: Sequence[float]


class Speed:
    def __init__(self, prior: Prior) -> None:
        self.prior = prior
        self.samples = 0
        self.handicap = 1.0
        """The share of an unstated prior's speed to expect on this variant's devices."""
        self.peers: Sequence[Speed] = ()
        """The model's other variants. They show how this hardware compares with the priors'."""
        self.typical = FIRST_GUESS
        """The request by which it is compared with its prior."""
        self.variation = Variation()
        self._bands: dict[int, Regression] = {}
        self._corrections: dict[int, Correction] = {}
        self._measured: Curve = {}
        self._curve: Curve = {}
        self._last_samples: dict[int, int] = {}
        self._last_surprise = 0
        self._unsolved: set[int] = set()
        self._terms: dict[int, tuple[float, ...]] = {}

    def seconds(self, work: Work, concurrency: int) -> float:
        """From dispatch to the last token, with this many requests running."""
        total: float = sum(map(mul, self.terms(concurrency), work.amounts()))
        return concurrency * total

    def first_token_seconds(self, work: Work, concurrency: int) -> float:
        """A prompt is read at full speed, and then waits for one step of the whole batch."""
        reading = self.seconds(Work(work.prompt, 0, work.cached), 1)
        return reading + concurrency / self.tokens_per_second(concurrency, work.prompt)

    def tokens_per_second(self, concurrency: int, context: float = 256) -> float:
        terms = self.terms(concurrency)
        return 1 / ((terms[3] + terms[4] * context) or self._guess(concurrency)[3])

    def terms(self, concurrency: int) -> tuple[float, ...]:
        if (terms := self._terms.get(concurrency)) is None:
            factors = self._factors(band_of(concurrency))
            terms = self._terms[concurrency] = tuple(map(mul, self._guess(concurrency), factors))
        return terms

    def doubt(self, concurrency: int) -> float:
        """The standard deviation of a prediction at this concurrency, as a share of it."""
        return math.sqrt(self._slowdown()[band_of(concurrency)].variance)

    def evidence(self, concurrency: int) -> float:
        """The weight of recent samples in this band."""
        fit = self._bands.get(band_of(concurrency))
        return fit.weight if fit else 0.0

    def samples_since(self, concurrency: int) -> float:
        """How many have been taken since the last in this band; endless, if a surprise has."""
        last = self._last_samples.get(band_of(concurrency), 0)
        return self.samples - last if last >= self._last_surprise else math.inf

    @property
    def unknown(self) -> bool:
        return not self.prior.speed and not self._bands

    @property
    def largest_crowd(self) -> int:
        """The highest concurrency at which it has been measured."""
        return max((b for b in self._corrections if self._trust(b) >= CURVE_TRUST), default=1)

    def learn(
        self,
        sample: Sample,
        concurrency: float,
        weight: float,
        pace: float = 1.0,
        prompts: float = 1.0,
    ) -> None:
        """Takes effect at `refresh`.

        `pace` is the share of its full speed that the engine had. `prompts` is how much reading
        fell to this request, as a multiple of its own prompt.
        """
        band = band_of(concurrency)
        cached = min(sample.cached_tokens, sample.prompt_tokens)
        own = Work(sample.prompt_tokens, sample.output_tokens, cached).amounts()
        amounts = own[0], own[1] * prompts, own[2] * prompts, own[3], own[4]
        # The prior's slope carries the sample from where it was taken to the middle of its band.
        here, there = (sum(map(mul, self._guess(n), amounts)) for n in (concurrency, band))
        seconds = sample.total_seconds * pace / concurrency * there / here
        expected = sum(map(mul, self.terms(band), amounts)) if self._corrections else seconds
        # Dividing by a time makes errors relative, so long answers do not drown out short ones.
        leeway = math.exp(DEVIATIONS * self.variation.spread)
        scale = min(max(expected, seconds / SCALE_RANGE / leeway), seconds * SCALE_RANGE * leeway)
        relative, total = [amount / scale for amount in amounts], seconds / scale
        rows = [(relative, total)]
        if concurrency < ALONE and sample.first_token_seconds > 0 and sample.output_tokens > 0:
            # Alone, the first token tells reading from writing. In a crowd it waits on others.
            reading = [amount / scale for amount in own[:3]]
            first = [*reading, *(amount / sample.output_tokens for amount in relative[3:])]
            rows.append((first, total * sample.first_token_seconds / sample.total_seconds))
        if concurrency < ALONE and weight == 1 and expected and self.evidence(1) >= SETTLED:
            self.variation.observe(seconds / expected)
        self._bands.setdefault(band, Regression()).observe(rows, weight)
        self._unsolved.add(band)
        self.samples = self._last_samples[band] = self.samples + 1
        if not expected / SURPRISE / leeway < seconds < expected * SURPRISE * leeway:
            self._last_surprise = self.samples

    def refresh(self) -> None:
        """Take in what it has learned. Refresh its peers too, as their predictions rest on it."""
        while self._unsolved:
            band = self._unsolved.pop()
            self._corrections[band] = self._solve(band, self._bands[band])
        spread = self.variation.spread
        self._measured = {
            band: measurement(band, correction.overall, self._bands[band].weight, spread)
            for band, correction in self._corrections.items()
        }
        self._curve = {}
        self._terms.clear()

    def expect(self, handicap: float) -> None:
        if not self.prior.stated and handicap != self.handicap:
            self.handicap = handicap
            self._unsolved.update(self._bands)
            self.refresh()

    def store(self) -> dict[str, Any]:
        """In seconds and not in corrections, so that it still holds if the prior changes."""
        bands = {str(band): asdict(fit) for band, fit in self._bands.items()}
        return {"samples": self.samples, "bands": bands, "variation": asdict(self.variation)}

    def restore(self, stored: Mapping[str, Any]) -> None:
        bands = {band_of(int(n)): Regression.restore(fit) for n, fit in stored["bands"].items()}
        corrections = {n: self._solve(n, fit) for n, fit in bands.items()}
        self.variation = Variation.restore(stored.get("variation", {}))
        self.samples, self._bands, self._corrections = int(stored["samples"]), bands, corrections
        self.refresh()

    def _solve(self, band: int, fit: Regression) -> Correction:
        """The one factor that fits all samples best is no stand-in for a typical request's.

        It leans towards those that beat the guess, and would flatter every unmeasured peer.
        """
        guess = self._guess(band)
        common, factors = fit.solve(guess)
        parts = list(map(mul, guess, self.typical.amounts()))
        return Correction(sum(map(mul, parts, factors)) / sum(parts) or common, factors)

    def _guess(self, concurrency: float) -> list[float]:
        return [term / self.handicap for term in guess_terms(self.prior, concurrency)]

    def _factors(self, band: int) -> Sequence[float]:
        """Their size is from the whole curve, and their proportions from the nearest bands."""
        slowdown = math.exp(self._slowdown()[band].mean)
        if not self._corrections:
            return [slowdown] * TERMS
        overall, factors = self._corrections[band] if self._trust(band) == 1 else self._nearby(band)
        return [factor * slowdown / overall for factor in factors]

    def _slowdown(self) -> Curve:
        if self._curve:
            return self._curve
        stated = self.prior.stated
        alike = (p for p in self.peers if p._measured and p.prior.stated == stated)
        peers = islice((peer._measured for peer in alike if peer is not self), MOST_PEERS)
        steps = expected_steps(self.prior, self._measured, list(peers), on_gpu=self.handicap == 1)
        known = {b: m for b, m in self._measured.items() if self._trust(b) >= CURVE_TRUST}
        if not self.prior.speed and len(known) > 1:
            # The guessed curve is nobody's, and would hide how well this engine batches.
            steps = along_a_line(steps, known, self._guessed_seconds)
        self._curve = smooth(steps, [self._measured])
        return self._curve

    def _guessed_seconds(self, concurrency: int) -> float:
        total: float = sum(map(mul, self._guess(concurrency), self.typical.amounts()))
        return concurrency * total

    def _trust(self, band: int) -> float:
        """In a band's proportions. A larger crowd takes more samples to tell the terms apart."""
        if band not in self._corrections:
            return 0.0
        return min(1.0, self._bands[band].weight / math.sqrt(band))

    def _nearby(self, band: int) -> Correction:
        """The measured corrections, averaged by inverse distance.

        In a crowd each request waits on the others' prompts, which blurs the terms. So from a
        larger crowd only the overall factor is taken.
        """
        weights = [self._trust(b) ** 2 / (0.1 + _octaves(b, band) ** 2) for b in self._corrections]
        rows = [
            (overall, *(factors if measured <= band else [overall] * TERMS))
            for measured, (overall, factors) in self._corrections.items()
        ]
        total = sum(weights)
        overall, *factors = (sum(map(mul, weights, c)) / total for c in zip(*rows, strict=True))
        return Correction(overall, factors)


def _octaves(one: float, other: float) -> float:
    return abs(math.log2(one / other))
