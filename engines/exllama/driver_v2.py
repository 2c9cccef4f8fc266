"""ExLlamaV2, for EXL2 and GPTQ weights."""

from pathlib import Path
from typing import Any

import exllamav2 as library
import torch
from exllamav2 import attn
from exllamav2.generator import ExLlamaV2DynamicGenerator, ExLlamaV2DynamicJob, ExLlamaV2Sampler
from exllamav2.generator.filters import ExLlamaV2Filter

from engines.exllama.driver import PAGE_TOKENS, ExLlamaDriver, reserves_bytes, vocabulary_of
from engines.exllama.folder import rope_settings
from engines.exllama.options import WorkerOptions
from engines.worker.driver import GenerationJob, GrammarMatcher
from engines.worker.logits import forbidden
from engines.worker.ngrams import Ngrams
from engines.worker.request import SamplingParams

_CACHES = {
    "fp16": library.ExLlamaV2Cache,
    "q8": library.ExLlamaV2Cache_Q8,
    "q6": library.ExLlamaV2Cache_Q6,
    "q4": library.ExLlamaV2Cache_Q4,
}
# Unset, loading leaves room for the logits of a whole chunk of prompt: 0.5 GiB for Llama 3.
_OUTPUT_TOKENS = 16


class ExLlamaV2Driver(ExLlamaDriver):
    def __init__(self, options: WorkerOptions) -> None:
        super().__init__(options)
        config = self._config(options.weights)
        draft_config = self._config(options.draft) if options.draft else None
        self._paged = _can_page([config, draft_config] if draft_config else [config])
        if not self._paged:
            self.slots, self.cache_tokens = 1, config.max_seq_len
            self.warnings += (
                "ExLlamaV2 serves one request at a time: batching needs flash-attn 2.5.7 or later, "
                "an Ampere or newer GPU, and a model that flash-attn supports.",
            )
        self._tokenizer = library.ExLlamaV2Tokenizer(config)
        self.vocabulary = vocabulary_of(
            options.weights, self._tokenizer.tokenizer_model.hf_tokenizer
        )
        cache_type, reserves = _CACHES[options.kv_cache], reserves_bytes(options)
        self._draft, self._draft_cache = None, None
        if draft_config:
            self._draft, self._draft_cache = self._autosplit(draft_config, cache_type, reserves)
        if options.tensor_parallel:
            self._model, self._cache = self._parallel(config, cache_type, options.gpu_split)
        else:
            self._model, self._cache = self._autosplit(config, cache_type, reserves)
        self._warm_up()

    def _config(self, folder: Path) -> Any:
        config = library.ExLlamaV2Config(str(folder))
        vars(config).update(rope_settings(folder))
        config.max_seq_len = self._span_tokens + PAGE_TOKENS
        config.max_input_len = min(config.max_input_len, config.max_seq_len)
        config.max_output_len = _OUTPUT_TOKENS
        config.arch_compat_overrides()
        if config.arch.arch_string != config.architecture:
            self.warnings += (
                f"ExLlamaV2 does not know {config.architecture}, and runs it as Llama; "
                "its answers may be nonsense.",
            )
        if not _has_flash_gpus():
            config.no_flash_attn = True
        return config

    def _autosplit(self, config: Any, cache_type: Any, reserves: list[int]) -> tuple[Any, Any]:
        model = library.ExLlamaV2(config)
        cache = cache_type(model, max_seq_len=self.cache_tokens, lazy=True)
        model.load_autosplit(cache, reserve_vram=reserves)
        return model, cache

    def _parallel(self, config: Any, cache_type: Any, split: list[float] | None) -> tuple[Any, Any]:
        model, tokens = library.ExLlamaV2(config), self.cache_tokens
        model.load_tp(gpu_split=split, expect_cache_tokens=tokens, expect_cache_base=cache_type)
        return model, library.ExLlamaV2Cache_TP(model, base=cache_type, max_seq_len=tokens)

    def _new_generator(self) -> Any:
        return _Generator(
            model=self._model,
            cache=self._cache,
            tokenizer=self._tokenizer,
            max_batch_size=self.slots,
            draft_model=self._draft,
            draft_cache=self._draft_cache,
            num_draft_tokens=self._draft_tokens,
            use_ngram_draft=bool(self._draft_tokens and not self._draft),
            paged=self._paged,
        )

    def _new_job(self, job: GenerationJob, **common: Any) -> Any:
        constraint = job.constraint
        queued = ExLlamaV2DynamicJob(
            # It stops a draft's length short of this number.
            max_new_tokens=self._max_new_tokens(job) + self._draft_tokens,
            gen_settings=self._settings(job.sampling),
            filters=[_Filter(self._model, self._tokenizer, constraint)] if constraint else None,
            **common,
        )
        queued.ngrams = Ngrams()
        return queued

    def _settings(self, sampling: SamplingParams) -> Any:
        """Every field whose default is not neutral is set here."""
        bias = None
        if sampling.logit_bias:
            bias = torch.zeros(self._generator.padded_vocab_size, dtype=torch.float)
            bias[list(sampling.logit_bias)] = torch.tensor(list(sampling.logit_bias.values()))
        return ExLlamaV2Sampler.Settings(
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            token_repetition_penalty=sampling.repetition_penalty,
            token_frequency_penalty=sampling.frequency_penalty,
            token_presence_penalty=sampling.presence_penalty,
            token_bias=bias,
        )


class _Generator(ExLlamaV2DynamicGenerator):  # type: ignore[misc]
    def iterate_ngram_gen(self, results: list[Any]) -> Any:
        """Draft only while every job repeats itself, as ExLlamaV3 does.

        The library's own method drafts at every step, match or no match, so prose and crowds
        would pay for five positions and get one token.
        """
        drafts = []
        for job in self.active_jobs:
            if job.is_prefill_done():
                tokens = job.sequences[0].sequence_ids.torch()
                job.ngrams.extend(tokens[0, len(job.ngrams) :].tolist())
                drafts.append(job.ngrams.draft(self.num_draft_tokens))
        width = min(map(len, drafts), default=0)
        return torch.tensor([draft[:width] for draft in drafts]) if width else None


class _Filter(ExLlamaV2Filter):  # type: ignore[misc]
    """Not run in the background: with a draft model, the mask made there would be out of date."""

    def __init__(self, model: Any, tokenizer: Any, constraint: GrammarMatcher) -> None:
        super().__init__(model, tokenizer)
        self._constraint = constraint

    def begin(self, prefix_str: str) -> None:
        pass

    def feed(self, token: Any) -> None:
        self._constraint.accept(int(token))

    def can_mask_logits(self) -> bool:
        return True

    def prepare_logit_mask(self) -> bool:
        return True

    def mask_logits(self, logits: Any) -> Any:
        mask = torch.from_numpy(forbidden(self._constraint, logits.shape[-1]))
        return logits.masked_fill(mask, -torch.inf)


def _can_page(configs: list[Any]) -> bool:
    return bool(attn.has_flash_attn_with_paged) and not any(c.no_flash_attn for c in configs)


def _has_flash_gpus() -> bool:
    """The library only warns when flash-attn is installed beside a GPU that is too old for it."""
    devices = range(torch.cuda.device_count())
    return all(torch.cuda.get_device_capability(device) >= (8, 0) for device in devices)
