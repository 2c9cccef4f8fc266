"""How long will a request take on this variant? A prior, corrected by what has been measured."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import islice, pairwise
from operator import mul
from typing import Any, NamedTuple

from gateway.scheduling.formula import FIRST_GUESS, Work, guess_terms
from gateway.scheduling.inputs import Prior, Sample
from gateway.scheduling.regression import TERMS, Regression

# The concurrencies at which the formula is fitted, about half an octave apart.
BANDS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_EDGES = [math.sqrt(low * high) for low, high in pairwise(BANDS)]
# Stated speeds leave out the same things, such as long contexts and the relay, up to about this
# factor. A larger error in one says nothing of the others.
SHARED_ERROR = 1.25
# An answer this many times off its prediction shows that the engine or its work has changed, so
# that bands measured before it cannot be compared with those measured after.
SURPRISE = 3.0
# A band with this much trust is a better point on an engine's curve than a guess is. Chosen in
# simulation.
CURVE_TRUST = 0.25


def band_of(concurrency: float) -> int:
    return BANDS[bisect_left(_EDGES, concurrency)]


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
        self._bands: dict[int, Regression] = {}
        self._corrections: dict[int, Correction] = {}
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

    def evidence(self, concurrency: int, within: float = 1.0) -> float:
        """The weight of recent samples in this band, and in those within this ratio of it."""
        band = band_of(concurrency)
        low, high = band / within, band * within
        return sum(fit.weight for other, fit in self._bands.items() if low <= other <= high)

    def samples_since(self, concurrency: int) -> float:
        """How many have been taken since the last in this band; endless, if a surprise has."""
        last = self._last_samples.get(band_of(concurrency), 0)
        return self.samples - last if last >= self._last_surprise else math.inf

    @property
    def unknown(self) -> bool:
        return not self.prior.speed and not self._bands

    def learn(self, sample: Sample, concurrency: float, weight: float, pace: float = 1.0) -> None:
        """`pace` is the share of its full speed that it had. Takes effect at `refresh`."""
        band = band_of(concurrency)
        cached = min(sample.cached_tokens, sample.prompt_tokens)
        amounts = Work(sample.prompt_tokens, sample.output_tokens, cached).amounts()
        # The prior's slope carries the sample from where it was taken to the middle of its band.
        here, there = (sum(map(mul, self._guess(n), amounts)) for n in (concurrency, band))
        seconds = sample.total_seconds * pace / concurrency * there / here
        # Dividing by the time makes errors relative, so long answers do not drown out short ones.
        relative = [amount / seconds for amount in amounts]
        rows = [(relative, 1.0)]
        if band == 1 and sample.first_token_seconds > 0 and sample.output_tokens > 0:
            # Alone, the first token tells reading from writing. In a crowd it waits on others.
            first = [*relative[:3], *(amount / sample.output_tokens for amount in relative[3:])]
            rows.append((first, sample.first_token_seconds / sample.total_seconds))
        self._bands.setdefault(band, Regression()).observe(rows, weight)
        self._unsolved.add(band)
        self.samples = self._last_samples[band] = self.samples + 1
        expected = sum(map(mul, self.terms(band), amounts))
        if self._corrections and not expected / SURPRISE < seconds < expected * SURPRISE:
            self._last_surprise = self.samples

    def refresh(self) -> None:
        """Take in what it has learned. Refresh its peers too, as their predictions rest on it."""
        while self._unsolved:
            band = self._unsolved.pop()
            self._corrections[band] = self._solve(band, self._bands[band])
        self._terms.clear()

    def expect(self, handicap: float) -> None:
        if not self.prior.stated and handicap != self.handicap:
            self.handicap = handicap
            self._unsolved.update(self._bands)
            self.refresh()

    def store(self) -> dict[str, Any]:
        """In seconds and not in corrections, so that it still holds if the prior changes."""
        bands = {str(band): asdict(fit) for band, fit in self._bands.items()}
        return {"samples": self.samples, "bands": bands}

    def restore(self, stored: Mapping[str, Any]) -> None:
        bands = {band_of(int(n)): Regression.restore(fit) for n, fit in stored["bands"].items()}
        corrections = {n: self._solve(n, fit) for n, fit in bands.items()}
        self.samples, self._bands, self._corrections = int(stored["samples"]), bands, corrections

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

    def _trust(self, band: int) -> float:
        """One request in a crowd is at the mercy of the others, so it takes more to be sure."""
        if band not in self._corrections:
            return 0.0
        return min(1.0, self._bands[band].weight / math.sqrt(band))

    def _factors(self, band: int) -> Sequence[float]:
        trust = self._trust(band)
        if trust == 1:
            return self._corrections[band].factors
        inferred = self._infer(band)
        if trust == 0:
            return inferred
        measured = self._corrections[band].factors
        return [trust * a + (1 - trust) * b for a, b in zip(measured, inferred, strict=True)]

    def _infer(self, band: int) -> Sequence[float]:
        """For a band with too few samples of its own."""
        if not self.prior.speed and (factors := self._extrapolate(band)):
            return factors
        hardware = self._hardware(band)
        if not self._corrections:
            return [hardware or 1.0] * TERMS
        own = self._nearby(band)
        if hardware is None:
            return own.factors
        # Far from its own samples the priors' ranking counts again, but one way only. Upwards an
        # engine gets the benefit of the doubt, as a crowd soon corrects a mistake. Downwards it
        # does not: doing well in a crowd says little about serving one user.
        flatters = hardware < own.overall
        belief = sum(
            self._trust(b) * (0.5 ** _octaves(b, band) if flatters == (band > b) else 1.0)
            for b in self._corrections
        )
        return [factor * (hardware / own.overall) ** max(0.0, 1 - belief) for factor in own.factors]

    def _extrapolate(self, band: int) -> Sequence[float] | None:
        """Above its measured loads, each further request adds to an answer what the others did.

        With no prior the guessed curve is nobody's, and would hide how well this engine batches.
        """
        below = [b for b in self._corrections if b < band and self._trust(b) >= CURVE_TRUST]
        if len(below) < 2 or any(b > band and self._trust(b) == 1 for b in self._corrections):
            return None
        low, high, amounts = min(below), max(below), self.typical.amounts()
        guessed = {n: n * sum(map(mul, self._guess(n), amounts)) for n in (low, high, band)}
        few, many = (guessed[n] * self._corrections[n].overall for n in (low, high))
        seconds = many + max(0.0, many - few) * (band - high) / (high - low)
        return [seconds / guessed[band]] * TERMS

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

    def _hardware(self, band: int) -> float | None:
        """How many times slower than their priors its peers have been."""
        stated = self.prior.stated
        alike = (p for p in self.peers if p._corrections and p.prior.stated == stated)
        # A few tell as much as all 64 replicas would.
        peers = list(islice((peer for peer in alike if peer is not self), 4))
        if not peers:
            return 1.0 if stated else None
        slowdown = math.exp(sum(math.log(p._nearby(band).overall) for p in peers) / len(peers))
        return min(max(slowdown, 1 / SHARED_ERROR), SHARED_ERROR) if stated else slowdown


def _octaves(one: float, other: float) -> float:
    return abs(math.log2(one / other))
