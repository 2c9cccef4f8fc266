"""The request fields that only some engines read, with their types.

No engine says which fields it knows, and each skips the rest in silence. These come from
llama-server's `server-schema.cpp` and vLLM's `protocol.py`. A field that only adds to an engine's
reply is not here, since the gateway writes the reply.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

Fields: TypeAlias = Mapping[str, Any]


def _typed(kind: object, names: str) -> dict[str, object]:
    return dict.fromkeys(names.split(), kind)


_WORKER = {"ignore_eos": bool, "stop_token_ids": list[int]}
_LLAMACPP = {
    **_typed(
        float,
        "adaptive_decay adaptive_target dry_base dry_multiplier dynatemp_exponent dynatemp_range "
        "mirostat_eta mirostat_tau speculative.p_min top_n_sigma typical_p xtc_probability "
        "xtc_threshold",
    ),
    **_typed(
        int,
        "dry_allowed_length dry_penalty_last_n min_keep mirostat n_cache_reuse n_discard n_indent "
        "n_keep reasoning_budget_tokens repeat_last_n speculative.n_max speculative.n_min "
        "t_max_predict_ms thinking_budget_tokens",
    ),
    **_typed(bool, "backend_sampling cache_prompt ignore_eos reasoning_control"),
    **_typed(str, "reasoning_budget_message reasoning_budget_start_tag reasoning_format"),
    **_typed(
        Any,
        "dry_sequence_breakers preserved_tokens reasoning_budget_end_tag reasoning_budget_end_tags "
        "samplers",
    ),
}
_VLLM = {
    **_WORKER,
    **_typed(int, "min_tokens stream_interval thinking_token_budget"),
    **_typed(
        bool,
        "add_special_tokens include_reasoning include_stop_str_in_output "
        "return_tokens_as_token_ids skip_special_tokens spaces_between_special_tokens watermarking",
    ),
    **_typed(str, "cache_salt session_id"),
    **_typed(dict[str, Any], "media_io_kwargs mm_processor_kwargs repetition_detection vllm_xargs"),
    "allowed_token_ids": list[int],
    "bad_words": list[str],
    "documents": list[dict[str, Any]],
    "length_penalty": float,
    "logprob_token_ids": list[int],
}
_BY_ENGINE: dict[str, Fields] = {
    "llamacpp": _LLAMACPP,
    "vllm": _VLLM,
    **dict.fromkeys(("exllamav2", "exllamav3", "llamacpp-python"), _WORKER),
}

ENGINE_FIELDS: Fields = _LLAMACPP | _VLLM

# A client could undo the gateway's choices with these, so no engine is sent them.
RESERVED = frozenset(
    {
        *("n", "n_cmpl", "best_of", "use_beam_search"),  # one answer
        *("lora", "lora_path", "lora_request"),  # the adapter that the model's name chose
        *("continue_final_message", "add_generation_prompt"),  # `prefix`
        *("grammar_lazy", "grammar_triggers"),  # a constraint holds from the first token
        *("n_predict", "max_completion_tokens"),  # `max_tokens`
        *("truncate_prompt_tokens", "id_slot", "priority", "request_id", "response_fields"),
        *("chat_template", "kv_transfer_params", "ec_transfer_params"),  # run code, or reach hosts
    }
)


def fields_read_by(engine: str) -> Fields | None:
    """`None` for an engine that may be any server."""
    return _BY_ENGINE.get(engine)
