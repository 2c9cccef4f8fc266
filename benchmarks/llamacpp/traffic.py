"""Requests made of text that comes with Python, timed as a client sees them."""

import inspect
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics
from statistics import median
from typing import NamedTuple

import httpx

_WORDS = topics["execmodel"].split() + topics["types"].split()
_SUBJECTS = ("a lighthouse", "a night train", "an old orchard", "a flooded town", "a chess club")


class Timed(NamedTuple):
    text: str
    prompt_tokens: int
    output_tokens: int
    first_token_seconds: float
    seconds: float

    @property
    def reading(self):
        return self.prompt_tokens / self.first_token_seconds

    @property
    def writing(self):
        return (self.output_tokens - 1) / (self.seconds - self.first_token_seconds)


def story(number, words=0):
    """Each number gives another prompt, which no cache has seen."""
    passage = " ".join(_WORDS[number * 97 :][:words])
    subject = _SUBJECTS[number % len(_SUBJECTS)]
    return f"{number}. {passage}\n\nNow, on another subject: write a long story about {subject}."


def rewrite(function, old, new):
    source = inspect.getsource(function)
    return f"```python\n{source}```\n\nRename `{old}` to `{new}`. Reply with the whole file."


def ask(client, url, prompt, max_tokens, **sampling):
    body = {"model": "m", "messages": [{"role": "user", "content": prompt}], "seed": 1}
    body |= {"max_tokens": max_tokens, "stream": True, "stream_options": {"include_usage": True}}
    pieces, first, began = [], None, time.monotonic()
    with client.stream("POST", f"{url}/v1/chat/completions", json=body | sampling) as reply:
        for line in reply.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line[6:])
                if chunk["choices"] and (piece := chunk["choices"][0]["delta"].get("content")):
                    first = first or time.monotonic()
                    pieces.append(piece)
    counts = chunk["usage"]["prompt_tokens"], chunk["usage"]["completion_tokens"]
    return Timed("".join(pieces), *counts, first - began, time.monotonic() - began)


def crowd(client, url, prompts, max_tokens, **sampling):
    """Tokens a second in all, for prompts that are sent together."""
    began = time.monotonic()
    with ThreadPoolExecutor(len(prompts)) as users:
        answers = users.map(lambda each: ask(client, url, each, max_tokens, **sampling), prompts)
        return sum(answer.output_tokens for answer in answers) / (time.monotonic() - began)


def in_turns(urls, rounds, measure):
    """`measure(client, url, round)` by server, in an order that changes with each round."""
    names, found = list(urls), {name: [] for name in urls}
    with httpx.Client(timeout=600, trust_env=False) as client:
        for url in urls.values():
            ask(client, url, "Hi", 2)
        for number in range(rounds):
            for name in names[number % len(names) :] + names[: number % len(names)]:
                found[name].append(measure(client, urls[name], number))
    return found


def ratio(ours, theirs):
    """The median over rounds, since a shared machine's speed drifts from one to the next."""
    return median(one / other for one, other in zip(ours, theirs, strict=True))
