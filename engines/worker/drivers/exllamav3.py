"""ExLlamaV3, for EXL3 weights."""

from pathlib import Path
from typing import Any

import exllamav3 as library
import torch

from engines.worker.driver import Job
from engines.worker.drivers.exllama import GIB, ExLlama, reserves_bytes, vocabulary_of
from engines.worker.grammar import Constraint
from engines.worker.options import Options

_KEY_AND_VALUE_BITS = {"q8": (8, 8), "q6": (8, 4), "q4": (4, 4)}  # as in ExLlamaV2


class Driver(ExLlama):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._model, self._cache = self._unloaded(options.weights, options.kv_cache)
        config = self._model.config
        # This adds the end tokens of generation_config.json to the config's list.
        self._tokenizer = library.Tokenizer.from_config(config)
        self.vocabulary = vocabulary_of(
            self._tokenizer, self._tokenizer.tokenizer, config.eos_token_id_list
        )
        reserves = [size / GIB for size in reserves_bytes(options)]
        self._draft, self._draft_cache = None, None
        if options.draft:
            self._draft, self._draft_cache = self._unloaded(options.draft, options.kv_cache)
            self._draft.load(reserve_per_device=list(reserves), max_batch_size=self.slots)
        shared = options.tensor_parallel and options.gpu_split
        self._model.load(
            use_per_device=options.gpu_split if shared else None,
            reserve_per_device=None if shared else reserves,
            tensor_p=options.tensor_parallel,
            max_batch_size=self.slots,
            draft_model=self._draft,
        )
        self._begin()

    def _unloaded(self, folder: Path, kv_cache: str) -> tuple[Any, Any]:
        """A cache must exist before its model loads, since that is what allocates it."""
        config = library.Config.from_directory(str(folder))
        config.override_dynamic_seq_len(self.context)
        model = library.Model.from_config(config)
        precision = {}
        if bits := _KEY_AND_VALUE_BITS.get(kv_cache):
            precision = {
                "layer_type": library.CacheLayer_quant,
                "k_bits": bits[0],
                "v_bits": bits[1],
            }
        cache = library.Cache(
            model,
            max_num_tokens=self.cache_tokens,
            max_batch_size=self.slots,
            max_history=self._draft_tokens,  # Recurrent layers must undo rejected drafts.
            **precision,
        )
        return model, cache

    def _new_generator(self) -> Any:
        return library.Generator(
            model=self._model,
            cache=self._cache,
            tokenizer=self._tokenizer,
            max_batch_size=self.slots,
            draft_model=self._draft,
            draft_cache=self._draft_cache,
            num_draft_tokens=self._draft_tokens,
        )

    def _new_job(self, job: Job, **common: Any) -> Any:
        sampling = job.sampling
        return library.Job(
            max_new_tokens=self._allowance(job, 1 + self._draft_tokens),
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

    def __init__(self, tokenizer: Any, constraint: Constraint) -> None:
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
