"""Arithmetic on one position's logits."""

import numpy as np
from numpy.typing import NDArray

from engines.worker.driver import GrammarMatcher, Token


def scored(token: int, logits: NDArray[np.float32], alternatives: int) -> Token:
    """A token with its log probability before temperature and truncation, as OpenAI's has."""
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    best = np.argpartition(-logprobs, alternatives)[:alternatives]
    ranked = sorted(((int(i), float(logprobs[i])) for i in best), key=lambda pair: -pair[1])
    return Token(token, float(logprobs[token]), ranked)


def forbidden(constraint: GrammarMatcher, width: int) -> NDArray[np.bool_]:
    """Which of `width` logits the constraint rules out, padding included."""
    bits = np.frombuffer(constraint.bitmask(), np.uint8)
    return np.logical_not(np.unpackbits(bits, count=width, bitorder="little"))
