import math

import numpy as np
import pytest

from engines.worker.driver import GrammarMatcher
from engines.worker.logits import forbidden, scored
from tests.support.scripted import byte_vocabulary


def test_scores_are_normalised_and_ranked_however_large_the_logits():
    logits = np.array([math.log(1), math.log(6), -np.inf, math.log(3)], np.float32) + 500
    token = scored(0, logits, 2)
    assert math.exp(token.logprob) == pytest.approx(0.1, rel=1e-3)
    assert [(other, round(math.exp(score), 2)) for other, score in token.alternatives] == [
        (1, 0.6),
        (3, 0.3),
    ]
    assert scored(0, logits, 0).alternatives == []


def test_logits_past_the_vocabulary_are_forbidden():
    mask = forbidden(GrammarMatcher(byte_vocabulary(), "start: /[ab]/"), 1024)
    assert np.flatnonzero(~mask).tolist() == [ord("a"), ord("b")]
