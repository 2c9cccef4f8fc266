"""A driver for the worker that writes what it is told to, a byte a token."""

import re
import threading
from functools import cache
from types import SimpleNamespace

from llguidance import LLTokenizer, TokenizerWrapper

from engines.messages import Delta, Generation
from engines.worker.driver import Step, Token, Vocabulary

SPECIALS = ["<s>", "</s>", "<|im_end|>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "<|pad|>"]
BOS, EOS = 256, 257


@cache
def byte_vocabulary(*more_specials):
    specials = list(dict.fromkeys([*SPECIALS, *more_specials]))
    longest_first = sorted(specials, key=len, reverse=True)
    pattern = re.compile("|".join([*map(re.escape, longest_first), "."]).encode(), re.S)
    pieces = [bytes([byte]) for byte in range(256)] + [text.encode() for text in specials]
    ids = {piece: token for token, piece in enumerate(pieces)}

    class Tokenizer(SimpleNamespace):
        def __call__(self, data):
            return list(data)

    tokenizer = Tokenizer(
        tokens=pieces,
        bos_token_id=BOS,
        eos_token_id=EOS,
        special_token_ids=list(range(256, len(pieces))),
    )
    return Vocabulary(
        encode=lambda text: [ids[piece] for piece in pattern.findall(text.encode())],
        pieces=LLTokenizer(TokenizerWrapper(tokenizer)),
        control=frozenset(range(256, len(pieces))),
        end=frozenset({EOS}),
        bos=BOS,
        eos=EOS,
        adds_bos=True,
    )


class ScriptedDriver:
    """A script is text, which ends with an end token, or a function of the job that yields tokens.

    While `gate` is clear, a step blocks.
    """

    warnings = ()

    def __init__(self, *scripts, slots=2, context=4096):
        self.vocabulary = byte_vocabulary()
        self.slots, self.context, self.cache_tokens = slots, context, slots * context
        self.scripts, self.jobs, self.running = list(scripts), [], {}
        self.gate = threading.Event()
        self.gate.set()
        self.threads, self.closed = set(), False

    def add(self, job):
        script = self.scripts.pop(0)
        tokens = script(job) if callable(script) else [*self.vocabulary.encode(script), EOS]
        self.jobs.append(job)
        self.running[job] = iter(tokens)

    def step(self):
        self.gate.wait()
        self.threads.add(threading.current_thread())
        assert len(self.running) <= self.slots
        return [self._advance(job, next(tokens)) for job, tokens in self.running.items()]

    def remove(self, job):
        del self.running[job]

    def reset(self):
        self.running.clear()

    def close(self):
        self.threads.add(threading.current_thread())
        self.closed = True

    def prompt(self):
        return b"".join(map(self.vocabulary.bytes_of, self.jobs[-1].prompt)).decode()

    def _advance(self, job, token):
        if isinstance(token, Step):
            return token
        if job.top_logprobs is None:
            return Step(job=job, tokens=[Token(token)])
        others = [(token, -0.5), (ord("?"), -float("inf"))][: job.top_logprobs]
        return Step(job=job, tokens=[Token(token, -0.5, others)])


def slowly_forever(job):
    while True:
        threading.Event().wait(0.005)
        yield ord(".")


def chat(text="Hi", *, prefix="", constraint=None, **body):
    body = {"messages": [{"role": "user", "content": text}], **body}
    return Generation("chat", body, prefix, constraint=constraint)


def gathered(events):
    """Deltas joined into text, reasoning, logprobs and calls as [name, arguments]."""
    whole = SimpleNamespace(text="", reasoning="", calls=[], logprobs=[], finish=None)
    for event in filter(None, events):
        assert whole.finish is None
        if not isinstance(event, Delta):
            whole.finish = event
            continue
        assert event.text or event.reasoning or event.tool_calls or event.logprobs
        whole.text += event.text
        whole.reasoning += event.reasoning
        whole.logprobs += event.logprobs
        for piece in event.tool_calls:
            is_new = piece.index == len(whole.calls)
            assert (bool(piece.id), bool(piece.name)) == (is_new, is_new)
            if is_new:
                whole.calls.append([piece.name, ""])
            assert piece.index == len(whole.calls) - 1
            whole.calls[-1][1] += piece.arguments
    return whole


async def answer(instance, request):
    return gathered([event async for event in instance.generate(request)])
