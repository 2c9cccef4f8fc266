"""What a model's folder says that the ExLlama libraries misread or leave unread."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engines.errors import StartFailed


@dataclass(frozen=True)
class SpecialTokens:
    bos: int | None
    eos: int | None
    """With `bos`, what a chat template means by `eos_token` and `bos_token`."""
    end: frozenset[int]
    """Every token that any of the files says ends the text."""


def special_tokens(folder: Path, token_id: Callable[[str], int | None]) -> SpecialTokens:
    """As in transformers, the tokenizer's files name the first and last token."""
    names = _document(folder / "special_tokens_map.json")
    names |= _document(folder / "tokenizer_config.json")
    config = _document(folder / "config.json")
    configs = (config, config.get("text_config"), _document(folder / "generation_config.json"))

    def numbered(key: str) -> list[int]:
        values = (each.get(f"{key}_id") for each in configs if isinstance(each, dict))
        ids = (
            token for value in values for token in (value if isinstance(value, list) else [value])
        )
        return [token for token in ids if isinstance(token, int) and token >= 0]

    def named(key: str) -> int | None:
        if key not in names:
            return next(iter(numbered(key)), None)
        text = names[key].get("content") if isinstance(names[key], dict) else names[key]
        return token_id(text) if isinstance(text, str) else None

    eos = named("eos_token")
    end = frozenset(numbered("eos_token") + ([] if eos is None else [eos]))
    return SpecialTokens(named("bos_token"), eos, end)


def rope_settings(folder: Path) -> dict[str, Any]:
    """The attributes of ExLlamaV2's config for `rope_parameters`, which transformers 5 writes."""
    outer = _document(folder / "config.json")
    config = outer | (outer.get("text_config") or {})
    parameters = config.get("rope_parameters") or {}
    try:
        settings = _rope(parameters.get("full_attention", parameters), config)
    except KeyError as missing:
        raise StartFailed(
            f"`rope_parameters` in {folder / 'config.json'} lacks {missing}"
        ) from None
    if theta := parameters.get("sliding_attention", {}).get("rope_theta"):
        settings["rotary_embedding_base_alt"] = float(theta)
    return settings


def _rope(rope: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    names = {
        "rope_theta": "rotary_embedding_base",
        "partial_rotary_factor": "partial_rotary_factor",
    }
    settings: dict[str, Any] = {names[key]: float(rope[key]) for key in names.keys() & rope.keys()}
    original = "original_max_position_embeddings"
    values = {original: config.get(original) or config.get("max_position_embeddings"), **rope}
    match rope.get("rope_type") or rope.get("type"):
        case "linear":
            settings["scale_pos_emb"] = values["factor"]
        case "llama3":
            keys = ("factor", "low_freq_factor", "high_freq_factor", original)
            settings |= {f"l3_rope_{key}": values[key] for key in keys}
            settings["alt_rope_method"] = "llama3"
        case "yarn":
            settings |= {f"yarn_rope_{key}": values[key] for key in ("factor", original)}
            settings["alt_rope_method"] = "yarn"
        case "longrope" | "su":
            settings |= {f"scale_{key}": values[key] for key in ("long_factor", "short_factor")}
            settings |= {"alt_rope_method": "su", "original_max_seq_len": values[original]}
    if "mrope_section" in rope:
        settings["mrope_section"] = rope["mrope_section"]
    return settings


def _document(path: Path) -> dict[str, Any]:
    document: dict[str, Any] = json.loads(path.read_bytes()) if path.exists() else {}
    return document
