"""llama.cpp, through llama-cpp-python's bindings to its C API.

The `Llama` class does not suit a shared process: it redirects standard error while it loads,
cannot be interrupted in a prompt, and returns log probabilities only by keeping every logit.
"""

import ctypes
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np
from llguidance.llamacpp import lltokenizer_from_vocab

from engines.errors import StartFailed
from engines.worker.driver import GenerationJob, Step, Token, Vocabulary
from engines.worker.logits import forbidden, scored
from engines.worker.ngrams import Ngrams

_SEQUENCE = 0
_DEBUG_LEVEL = 1  # in ggml.h

# llama.cpp has one log for the process, and each model writes to it from its own thread.
_thread = threading.local()


def _log(level: int, text: bytes, _: object) -> None:
    if level != _DEBUG_LEVEL and (write := getattr(_thread, "write", None)):
        write(text)


_log_callback = llama.llama_log_callback(_log)
llama.llama_log_set(_log_callback, None)
llama.llama_backend_init()


@dataclass(frozen=True, kw_only=True)
class Settings:
    weights: Path
    context: int
    batch_tokens: int
    kv_cache: str
    threads: int
    gpu_layers: int
    gpu_shares: Mapping[int, float]
    """By the index of each GPU to use."""
    draft_tokens: int
    """The most to draft from n-grams at a step."""


class LlamaCppDriver:
    slots = 1

    def __init__(
        self, settings: Settings, log: Callable[[bytes], None], stopping: threading.Event
    ) -> None:
        _thread.write = log
        self.context = self.cache_tokens = settings.context
        self.warnings: tuple[str, ...] = ()
        if settings.gpu_layers and not llama.llama_supports_gpu_offload():
            self.warnings = (
                "llama-cpp-python found no GPU, and runs wholly on the CPU. Check the driver, and "
                "that it was built for the GPU, as with CMAKE_ARGS=-DGGML_CUDA=on.",
            )
        self._batch_tokens = settings.batch_tokens
        self._cached: list[int] = []
        self._steps: Iterator[Step] | None = None
        self._job_resources = ExitStack()
        with ExitStack() as resources:
            model = _load_model(settings, stopping)
            resources.callback(llama.llama_model_free, model)
            self._context = _new_context(model, settings)
            resources.callback(llama.llama_free, self._context)
            self._memory = llama.llama_get_memory(self._context)
            self._window_tokens = llama.llama_model_n_swa(model)
            self.vocabulary = _vocabulary(llama.llama_model_get_vocab(model))
            self._batch = llama.llama_batch_init(1 + settings.draft_tokens, 0, 1)
            resources.callback(llama.llama_batch_free, self._batch)
            can_draft = settings.draft_tokens and self._can_undo()
            self._draft_tokens = settings.draft_tokens if can_draft else 0
            self._resources = resources.pop_all()

    def add(self, job: GenerationJob) -> None:
        sampler = _sampler(job, len(self.vocabulary), self.context)
        self._job_resources.callback(llama.llama_sampler_free, sampler)
        self._steps = self._generate(job, sampler)

    def step(self) -> list[Step]:
        assert self._steps is not None
        return [next(self._steps)]

    def remove(self, job: GenerationJob) -> None:
        self._forget_job()

    def reset(self) -> None:
        self._forget_job()
        self._keep(0)

    def close(self) -> None:
        self._forget_job()
        self._resources.close()

    def _forget_job(self) -> None:
        self._steps = None
        self._job_resources.close()

    def _generate(self, job: GenerationJob, sampler: Any) -> Iterator[Step]:
        # The last token is always read afresh, for its logits.
        pairs = enumerate(zip(self._cached, job.prompt[:-1], strict=False))
        shared = min(len(self._cached), len(job.prompt) - 1)
        reused = self._keep(next((i for i, (old, new) in pairs if old != new), shared))
        for start in range(reused, len(job.prompt), self._batch_tokens):
            yield Step(job=job)
            self._read(job.prompt[start : start + self._batch_tokens])
        ngrams, tokens = Ngrams(job.prompt), [self._sample(job, sampler, -1)]
        while True:
            yield Step(job=job, tokens=tokens, cached_tokens=reused)
            ngrams.extend(token.id for token in tokens)
            left = len(job.prompt) + job.max_tokens - len(ngrams)
            most = min(self._draft_tokens, left - 1)
            tokens = self._verify(job, sampler, tokens[-1].id, ngrams.draft(most) if most else [])

    def _verify(self, job: GenerationJob, sampler: Any, last: int, draft: list[int]) -> list[Token]:
        """Read a token and a draft of the next ones, and sample for as long as the draft holds.

        Each token is sampled as it would be with no draft, so the distribution is the same.
        """
        batch, start = self._batch, len(self._cached)
        batch.n_tokens = 1 + len(draft)
        for i, token in enumerate([last, *draft]):
            batch.token[i], batch.pos[i], batch.logits[i] = token, start + i, True
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, _SEQUENCE
        self._decode(batch)
        tokens = [self._sample(job, sampler, 0)]
        for guess in draft:
            if guess != tokens[-1].id or guess in job.end_tokens:
                break
            tokens.append(self._sample(job, sampler, len(tokens)))
        self._cached += [last, *draft][: len(tokens)]
        if len(tokens) <= len(draft) and not self._cut(len(self._cached)):
            raise RuntimeError("llama.cpp could not undo a draft")
        return tokens

    def _can_undo(self) -> bool:
        """Whether tokens can be taken back out of the cache. A recurrent state forbids it."""
        self._read([0, 0])
        undone = self._cut(1)
        self._keep(0)
        return undone

    def _cut(self, count: int) -> bool:
        return bool(llama.llama_memory_seq_rm(self._memory, _SEQUENCE, count, -1))

    def _keep(self, count: int) -> int:
        """Cut the cache to `count` tokens if it can be, else to none. Returns how many are left."""
        # A sliding window has dropped old tokens, and a recurrent state cannot be wound back.
        oldest = llama.llama_memory_seq_pos_min(self._memory, _SEQUENCE)
        slid = self._window_tokens and oldest > max(0, count - self._window_tokens)
        if slid or not count or not self._cut(count):
            llama.llama_memory_clear(self._memory, False)
            count = 0
        del self._cached[count:]
        return count

    def _read(self, tokens: list[int]) -> None:
        array = (llama.llama_token * len(tokens))(*tokens)
        self._decode(llama.llama_batch_get_one(array, len(tokens)))
        self._cached += tokens

    def _decode(self, batch: Any) -> None:
        if status := llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")

    def _sample(self, job: GenerationJob, sampler: Any, place: int) -> Token:
        width = len(self.vocabulary)
        logits = np.ctypeslib.as_array(llama.llama_get_logits_ith(self._context, place), (width,))
        original = logits.copy() if job.top_logprobs is not None else logits
        # The sampler reads llama.cpp's own buffer, so these changes are made in place.
        for biased, bias in job.sampling.logit_bias.items():
            logits[biased] += bias
        if job.constraint:
            logits[forbidden(job.constraint, width)] = -np.inf
        token = llama.llama_sampler_sample(sampler, self._context, place)
        if job.constraint:
            job.constraint.accept(token)
        if job.top_logprobs is None:
            return Token(token)
        return scored(token, original, job.top_logprobs)


def _load_model(settings: Settings, stopping: threading.Event) -> Any:
    params = llama.llama_model_default_params()
    params.n_gpu_layers = settings.gpu_layers
    params.progress_callback = llama.llama_progress_callback(lambda *_: not stopping.is_set())
    no_devices = (ctypes.c_void_p * 1)()
    if not settings.gpu_layers:
        params.devices = ctypes.addressof(no_devices)  # Else a GPU would still read the prompts.
    elif len(settings.gpu_shares) == 1:
        params.split_mode = llama.LLAMA_SPLIT_MODE_NONE
        (params.main_gpu,) = settings.gpu_shares
    else:
        shares = [settings.gpu_shares.get(gpu, 0) for gpu in range(llama.llama_max_devices())]
        params.tensor_split = (ctypes.c_float * len(shares))(*shares)
    if not (model := llama.llama_model_load_from_file(bytes(settings.weights), params)):
        raise StartFailed(f"llama.cpp could not load {settings.weights}")
    return model


def _new_context(model: Any, settings: Settings) -> Any:
    params = llama.llama_context_default_params()
    params.n_ctx = settings.context
    params.n_batch = params.n_ubatch = settings.batch_tokens
    params.n_threads = params.n_threads_batch = settings.threads
    params.type_k = params.type_v = getattr(llama, f"GGML_TYPE_{settings.kv_cache.upper()}")
    params.swa_full = False  # As in llama-server, and as the estimate assumes.
    if not (context := llama.llama_init_from_model(model, params)):
        raise StartFailed(f"llama.cpp could not make a context of {settings.context:,} tokens")
    return context


def _vocabulary(vocab: Any) -> Vocabulary:
    def encode(text: str) -> list[int]:
        data = text.encode()
        # A token is a byte at least, and SentencePiece may put a space before any run of text.
        tokens = (llama.llama_token * (2 * len(data) + 4))()
        count = llama.llama_tokenize(vocab, data, len(data), tokens, len(tokens), False, True)
        return list(tokens[:count])

    every = range(llama.llama_vocab_n_tokens(vocab))
    end = [token for token in every if llama.llama_vocab_is_eog(vocab, token)]
    bos, eos = llama.llama_vocab_bos(vocab), llama.llama_vocab_eos(vocab)
    # llguidance calls this by its old name, once for each token.
    warnings.filterwarnings("ignore", "llama_token_get_attr", DeprecationWarning)
    return Vocabulary(
        encode=encode,
        pieces=lltokenizer_from_vocab(vocab, eos_token=end),
        control=frozenset(token for token in every if llama.llama_vocab_is_control(vocab, token)),
        end=frozenset(end),
        bos=bos if bos in every else None,
        eos=eos if eos in every else None,
        adds_bos=llama.llama_vocab_get_add_bos(vocab),
    )


def _sampler(job: GenerationJob, width: int, context: int) -> Any:
    """As in vLLM: only one penalty counts the prompt, and temperature comes before truncation."""
    sampling, penalties = job.sampling, partial(llama.llama_sampler_init_penalties, width, context)
    repetition = penalties(sampling.repetition_penalty, 0, 0)
    for token in set(job.prompt) if sampling.repetition_penalty != 1 else ():
        llama.llama_sampler_accept(repetition, token)
    stages = [repetition, penalties(1, sampling.frequency_penalty, sampling.presence_penalty)]
    if sampling.temperature:
        seed = llama.LLAMA_DEFAULT_SEED if sampling.seed is None else sampling.seed % 2**32
        stages += [
            llama.llama_sampler_init_temp(sampling.temperature),
            llama.llama_sampler_init_top_k(sampling.top_k),
            llama.llama_sampler_init_top_p(sampling.top_p, 1),
            llama.llama_sampler_init_min_p(sampling.min_p, 1),
            llama.llama_sampler_init_dist(seed),
        ]
    else:
        stages.append(llama.llama_sampler_init_greedy())
    chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
    for stage in stages:
        llama.llama_sampler_chain_add(chain, stage)
    return chain
