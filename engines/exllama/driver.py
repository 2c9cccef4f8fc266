"""What ExLlamaV2 and V3 have in common: a generator that batches jobs over a paged cache."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from llguidance import LLTokenizer

from engines.errors import StartFailed
from engines.exllama.folder import special_tokens
from engines.exllama.options import WorkerOptions
from engines.worker.driver import GenerationJob, Step, Token, Vocabulary
from engines.worker.logits import scored
from engines.worker.request import SamplingParams

PAGE_TOKENS = 256
GIB = 1024**3
_LEAST_RESERVE_BYTES = 192 * 1024**2  # ExLlamaV2's own default


class ExLlamaDriver(ABC):
    """It uses the synchronous generator: the asynchronous one hangs every job after one fails."""

    vocabulary: Vocabulary
    _generator: Any

    def __init__(self, options: WorkerOptions) -> None:
        if not torch.cuda.is_available():
            raise StartFailed(
                f"torch {torch.__version__} finds no GPU. Check the driver with nvidia-smi, and "
                "that this is a CUDA build of torch"
            )
        self.context = options.context
        self.slots = options.slots
        self.warnings: tuple[str, ...] = ()
        self._span_tokens = -(-options.context // PAGE_TOKENS) * PAGE_TOKENS
        self._draft_tokens = options.draft_tokens if options.draft or options.speculation else 0
        # Both libraries work a few tokens past a job's end, which for a prompt that all but fills
        # the context is on one more page. With drafts, that is so of any job that could fill it.
        spare_pages = options.slots if self._draft_tokens else 1
        self.cache_tokens = options.cache_tokens + spare_pages * PAGE_TOKENS
        self._jobs: dict[GenerationJob, Any] = {}

    @abstractmethod
    def _new_generator(self) -> Any: ...

    @abstractmethod
    def _new_job(self, job: GenerationJob, **common: Any) -> Any: ...

    def add(self, job: GenerationJob) -> None:
        queued = self._new_job(
            job,
            input_ids=torch.tensor([job.prompt], dtype=torch.long),
            seed=job.sampling.seed,
            stop_conditions=sorted(job.end_tokens),  # No end token is implied.
            # V2's own probabilities are those after sampling: at temperature 0, all 1.
            return_logits=job.top_logprobs is not None,
            identifier=job,
        )
        self._generator.enqueue(queued)
        self._jobs[job] = queued

    def step(self) -> list[Step]:
        steps = []
        for result in self._generator.iterate():
            queued = result["job"]
            job: GenerationJob = queued.identifier
            if result["stage"] == "error":
                steps.append(Step(job=job, error=repr(result["error"])))
            elif result["stage"] == "streaming":
                # An end token is never streamed: it comes among those that were held back.
                tokens = [*_tokens(result, job), *_tokens(result.get("held", {}), job)]
                cached = queued.cached_pages * PAGE_TOKENS + queued.cached_tokens
                steps.append(
                    Step(job=job, tokens=tokens, cached_tokens=cached, ended=result["eos"])
                )
        return steps

    def remove(self, job: GenerationJob) -> None:
        self._generator.cancel(self._jobs.pop(job))

    def reset(self) -> None:
        self._jobs.clear()
        for device in range(torch.cuda.device_count()):
            torch.cuda.synchronize(device)  # Raises if CUDA is broken for the life of the process.
        self._generator = self._new_generator()

    def close(self) -> None:  # noqa: B027
        """Nothing to do: the memory goes with the process."""

    def _warm_up(self) -> None:
        """Generate a little, so that kernels are tuned and compiled before anyone waits on them."""
        self._generator = self._new_generator()
        prompt = self.vocabulary.encode("Once upon a time")
        sampling = SamplingParams(seed=1)
        job = GenerationJob(prompt=prompt, max_tokens=8, end_tokens=frozenset(), sampling=sampling)
        self.add(job)
        while self._generator.num_remaining_jobs():
            for step in self.step():
                if step.error is not None:
                    raise StartFailed(f"The model loaded, but cannot generate: {step.error}")
        self.remove(job)

    def _max_new_tokens(self, job: GenerationJob, overrun_tokens: int = 0) -> int:
        """The most tokens that fit a slot's pages, so that no job waits for another's."""
        return max(1, min(job.max_tokens, self._span_tokens - len(job.prompt) - overrun_tokens))


def reserves_bytes(options: WorkerOptions) -> list[int]:
    """What to leave free on each GPU, so that filling them in turn gives each its share."""
    shares = (options.gpu_split or [])[:-1]
    beyond = [torch.cuda.mem_get_info(i)[0] - int(share * GIB) for i, share in enumerate(shares)]
    beyond += [0] * (torch.cuda.device_count() - len(beyond))
    return [max(size, _LEAST_RESERVE_BYTES) for size in beyond]


def vocabulary_of(folder: Path, inner: Any) -> Vocabulary:
    """`inner` is the Hugging Face tokenizer in ExLlama's, which tokenises as other engines do."""
    inner.no_truncation()  # tokenizer.json can ask for either
    inner.no_padding()
    special = special_tokens(folder, inner.token_to_id)
    ends = sorted(token for token in special.end if token < inner.get_vocab_size())
    pieces = LLTokenizer(inner.to_str(), eos_token=ends or None)
    added = inner.get_added_tokens_decoder()
    return Vocabulary(
        encode=lambda text: inner.encode_batch([text], add_special_tokens=False)[0].ids,
        pieces=pieces,
        control=frozenset(token for token, entry in added.items() if entry.special),
        end=frozenset(pieces.eos_tokens),
        bos=special.bos,
        eos=special.eos,
        adds_bos=inner.encode("").ids[:1] == [special.bos],
    )


def _tokens(result: Mapping[str, Any], job: GenerationJob) -> Iterator[Token]:
    for place, token in enumerate(result["token_ids"][0].tolist() if "token_ids" in result else ()):
        if job.top_logprobs is None:
            yield Token(token)
        else:
            yield scored(token, result["logits"][0, place].numpy(), job.top_logprobs)
