"""Requests to a running gateway, from one user or many."""

import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from gpu_kit.results import StageFailed

# Each is one token.
_WORDS = "the of and to in is was for on with as by at from that it time year day way man"
_random = random.Random(0)


@dataclass(frozen=True)
class Answer:
    variant: str
    prompt_tokens: int
    tokens: int


def prompt(tokens: int) -> str:
    """No two begin alike, so none is found in a cache."""
    return " ".join(_random.choices(_WORDS.split(), k=tokens))


def load(gateway: Any, variant: str) -> None:
    reply = gateway.http.post("/admin/load", json={"model": "m", "variant": variant})
    if not reply.is_success:
        raise StageFailed(f"{variant} did not load: {reply.text}")


def ask(gateway: Any, text: str, tokens: int, **fields: Any) -> Answer:
    """Anything but a whole answer fails the stage."""
    fields = {"temperature": 0, "ignore_eos": True, **fields}
    reply = gateway.chat(text, max_tokens=tokens, **fields)
    if not reply.is_success:
        raise StageFailed(f"A request got {reply.status_code}: {reply.text}")
    usage, variant = reply.json()["usage"], reply.headers["x-gearshift-variant"]
    if usage["completion_tokens"] != tokens:
        raise StageFailed(f"{variant} wrote {usage['completion_tokens']} tokens of {tokens}.")
    return Answer(variant, usage["prompt_tokens"], tokens)


def crowd(
    gateway: Any, users: int, prompts: Sequence[str], tokens: int, **fields: Any
) -> list[Answer]:
    """Each user sends the next prompt as soon as its last is answered."""
    with ThreadPoolExecutor(users) as pool:
        return list(pool.map(lambda text: ask(gateway, text, tokens, **fields), prompts))
