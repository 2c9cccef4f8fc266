"""One engine to hold to the contract. Each `cases_*.py` beside this file lists some as `CASES`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import pytest

from engines.base import Instance, Launch
from engines.registry import engine_named
from engines.spec import Feature

CONTEXT = 512
"""Tokens per request that every case must be set to: small, so that filling it is quick."""


@dataclass(frozen=True)
class Case:
    name: str
    variant: Callable[[Path], dict | AbstractContextManager[dict]]
    """From a scratch folder to a variant's configuration, or to a context that yields one.

    Use SmolLM2-135M with `real.tool_template()`, and `CONTEXT`.
    """
    marks: Sequence = ()
    lacks: frozenset[str] = frozenset()
    """What it cannot do, though no `Feature` says so. See the `needs` calls in the tests.

    "sense" is for a model with random weights, whose answers mean nothing.
    """
    gpus: int = 0


@dataclass(frozen=True)
class Subject:
    case: Case
    launch: Launch
    instance: Instance

    def can(self, ability):
        if ability in self.case.lacks:
            return False
        spec, info = self.launch.spec, self.launch.info
        features = engine_named(spec.engine).features(spec, info)
        return not isinstance(ability, Feature) or ability in features

    def needs(self, *abilities):
        if missing := [ability for ability in abilities if not self.can(ability)]:
            pytest.skip(f"{self.case.name} has no {missing[0]}")
