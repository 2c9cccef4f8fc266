"""ExLlamaV3, for EXL3 weights."""

from typing import Any

import exllamav3 as library
import torch

from engines.exllama.driver import GIB, ExLlamaDriver, reserves_bytes, vocabulary_of
from engines.exllama.options import WorkerOptions
from engines.worker.driver import GenerationJob, GrammarMatcher
from engines.worker.ngrams import MATCH_TOKENS

_KEY_AND_VALUE_BITS = {"q8": (8, 8), "q6": (8, 4), "q4": (4, 4)}  # as in ExLlamaV2
# An MTP head drafts at every step, so its drafts shorten as the batch grows, to keep a pass within
# this many positions: 4 tokens for one job, 3 for two, 1 for three or four, and none for more.
_MTP_POSITIONS = 8


class ExLlamaV3Driver(ExLlamaDriver):
    def __init__(self, options: WorkerOptions) -> None:
        super().__init__(options)
        self._checkpoint_bytes = options.checkpoint_mib * 2**20
        config = library.Config.from_directory(str(options.weights))
        config.override_dynamic_seq_len(self.context)
        self._model = library.Model.from_config(config)
        self._cache = self._new_cache(self._model, options.kv_cache)
        self._tokenizer = library.Tokenizer.from_config(config)
        self.vocabulary = vocabulary_of(options.weights, self._tokenizer.tokenizer)
        reserves = [size / GIB for size in reserves_bytes(options)]
        self._draft, self._draft_cache = self._drafter(config, options), None
        self._by_mtp = self._draft is not None and not options.draft
        if self._draft is not None:
            self._draft_cache = self._new_cache(self._draft, options.kv_cache)
            self._draft.load(reserve_per_device=list(reserves), max_batch_size=self.slots)
        shared = options.tensor_parallel and options.gpu_split
        self._model.load(
            use_per_device=options.gpu_split if shared else None,
            reserve_per_device=None if shared else reserves,
            tensor_p=options.tensor_parallel,
            max_batch_size=self.slots,
            draft_model=self._draft,
        )
        self._warm_up()

    def _drafter(self, config: Any, options: WorkerOptions) -> Any:
        """The draft model, or else the MTP head if the library can draft with it. Not loaded."""
        if options.draft:
            draft_config = library.Config.from_directory(str(options.draft))
            draft_config.override_dynamic_seq_len(self.context)
            return library.Model.from_config(draft_config)
        if options.speculation != "mtp" or "mtp" not in config.model_classes:
            return None
        head = library.Model.from_config(config, component="mtp")
        return None if head.caps.get("recurrent_states") else head

    def _new_cache(self, model: Any, kv_cache: str) -> Any:
        """A cache must exist before its model loads, since that is what allocates it."""
        precision = {}
        if bits := _KEY_AND_VALUE_BITS.get(kv_cache):
            precision = {
                "layer_type": library.CacheLayer_quant,
                "k_bits": bits[0],
                "v_bits": bits[1],
            }
        return library.Cache(
            model,
            max_num_tokens=self.cache_tokens,
            max_batch_size=self.slots,
            max_history=self._draft_tokens,  # Recurrent layers must undo rejected drafts.
            **precision,
        )

    def _new_generator(self) -> Any:
        return library.Generator(
            model=self._model,
            cache=self._cache,
            tokenizer=self._tokenizer,
            max_batch_size=self.slots,
            recurrent_cache_size=self._checkpoint_bytes,
            draft_model=self._draft,
            draft_cache=self._draft_cache,
            num_draft_tokens=self._draft_tokens,
            # It drafts from n-grams only while every job in the batch has a match.
            ngram_match_min=MATCH_TOKENS if self._draft_tokens and self._draft is None else 0,
            draft_max_rows=_MTP_POSITIONS if self._by_mtp else 0,
            dynamic_draft_tokens=self._by_mtp,  # It stops drafting where the head is unsure.
        )

    def _new_job(self, job: GenerationJob, **common: Any) -> Any:
        sampling = job.sampling
        return library.Job(
            max_new_tokens=self._max_new_tokens(job, 1),
            sampler=library.ComboSampler(
                temperature=sampling.temperature,
                top_k=sampling.top_k,
                top_p=sampling.top_p,
                min_p=sampling.min_p,
                rep_p=sampling.repetition_penalty,
                freq_p=sampling.frequency_penalty,
                pres_p=sampling.presence_penalty,
                logit_bias=dict(sampling.logit_bias),
            ),
            filters=[_Filter(self._tokenizer, job.constraint)] if job.constraint else None,
            **common,
        )


class _Filter(library.Filter):  # type: ignore[misc]
    """The library's own `LLGuidanceFilter` raises when a grammar breaks, and fails the batch."""

    def __init__(self, tokenizer: Any, constraint: GrammarMatcher) -> None:
        super().__init__(tokenizer, trigger_token=None, prefix_str=None, eos_after_completed=False)
        self._constraint = constraint

    def reset(self) -> None:
        pass

    def accept_token(self, token: int) -> None:
        self._constraint.accept(token)

    def get_next_logit_mask(self) -> Any:
        return torch.frombuffer(bytearray(self._constraint.bitmask()), dtype=torch.int32)[None]

    def is_completed(self) -> bool:
        """A grammar that is complete allows only an end token, which ends the job as usual."""
        return False
