"""Non-negative least squares over a stream of observations, leaning on a guess while few."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

TERMS = 5

# Enough observations to average out noise, and few enough to follow a change within a minute or so.
MEMORY = 32.0
# How hard the guess's proportions pull on one observation: the variance of a timing (about 15%,
# squared) over that of a guessed term (about 100%). It fades as observations come.
PULL = 0.02


@dataclass
class Regression:
    """Holds the normal equations, so its size does not depend on how much it has seen."""

    gram: list[list[float]] = field(default_factory=lambda: [[0.0] * TERMS for _ in range(TERMS)])
    moments: list[float] = field(default_factory=lambda: [0.0] * TERMS)
    weight: float = 0.0

    def observe(self, rows: Sequence[tuple[Sequence[float], float]], weight: float) -> None:
        """Each row is the amount of every term, and the total that they came to."""
        keep = 1 - weight / MEMORY
        self.weight = self.weight * keep + weight
        for amounts, total in rows:
            for i, amount in enumerate(amounts):
                weighted = weight * amount
                self.moments[i] = self.moments[i] * keep + weighted * total
                self.gram[i] = [
                    old * keep + weighted * other
                    for old, other in zip(self.gram[i], amounts, strict=True)
                ]
            keep = 1.0

    def solve(self, guess: Sequence[float]) -> tuple[float, list[float]]:
        """How wrong the guess is: as one factor for all its terms, and as a factor for each."""
        gram = [
            [cell * g * h for cell, h in zip(row, guess, strict=True)]
            for row, g in zip(self.gram, guess, strict=True)
        ]
        moments = [moment * g for moment, g in zip(self.moments, guess, strict=True)]
        common = sum(moments) / sum(map(sum, gram))
        pull = PULL * min(self.weight, self.weight**-1.5) / common**2
        for i in range(TERMS):
            gram[i][i] += pull
            moments[i] += pull * common

        free = list(range(TERMS))
        while True:
            solution = _eliminate([[*(gram[i][j] for j in free), moments[i]] for i in free])
            if min(solution) >= 0:
                factors = dict(zip(free, solution, strict=True))
                return common, [factors.get(i, 0.0) for i in range(TERMS)]
            del free[solution.index(min(solution))]

    @classmethod
    def restore(cls, stored: Mapping[str, Any]) -> Self:
        """The inverse of `asdict`. Raises for anything that `observe` could not have made."""
        gram = [[float(cell) for cell in row] for row in stored["gram"]]
        moments = [float(moment) for moment in stored["moments"]]
        weight = float(stored["weight"])
        rows = [*gram, moments]
        if len(gram) != TERMS or any(len(row) != TERMS for row in rows):
            raise ValueError("wrong number of terms")
        if not all(0 <= cell < math.inf for row in rows for cell in row):
            raise ValueError("a sum is out of range")
        if not (0 < weight <= MEMORY and gram[0][0] > 0 and moments[0] > 0):
            raise ValueError("no observations")
        return cls(gram, moments, weight)


def _eliminate(rows: list[list[float]]) -> list[float]:
    """Gauss-Jordan. The matrix is positive definite, so it needs no pivoting."""
    for i in range(len(rows)):
        pivot = rows[i] = [cell / rows[i][i] for cell in rows[i]]
        for j, row in enumerate(rows):
            if j != i:
                rows[j] = [cell - row[i] * other for cell, other in zip(row, pivot, strict=True)]
    return [row[-1] for row in rows]
