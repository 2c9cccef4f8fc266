import json

import pytest

from engines.errors import StartFailed
from engines.exllama.folder import SpecialTokens, rope_settings, special_tokens

IDS = {"<bos>": 10, "<eos>": 11}


def folder_of(path, **documents):
    for name, document in documents.items():
        (path / f"{name}.json").write_text(json.dumps(document))
    return path


def test_every_files_end_tokens_count_and_the_tokenizer_names_the_first(tmp_path):
    folder_of(
        tmp_path,
        config={"bos_token_id": 1, "eos_token_id": [1, 2], "text_config": {"eos_token_id": 3}},
        generation_config={"eos_token_id": 4},
        tokenizer_config={"bos_token": {"content": "<bos>"}, "eos_token": "<eos>"},
    )
    assert special_tokens(tmp_path, IDS.get) == SpecialTokens(10, 11, frozenset({1, 2, 3, 4, 11}))


def test_the_config_names_a_token_only_if_the_tokenizer_says_nothing(tmp_path):
    config = {"bos_token_id": 1, "eos_token_id": 2}
    folder_of(tmp_path, config=config, tokenizer_config={"bos_token": None})
    assert special_tokens(tmp_path, IDS.get) == SpecialTokens(None, 2, frozenset({2}))


def test_each_kind_of_layer_has_its_own_rope(tmp_path):
    full = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1_000_000}
    parameters = {"full_attention": full, "sliding_attention": {"rope_theta": 20_000}}
    assert rope_settings(
        folder_of(tmp_path, config={"text_config": {"rope_parameters": parameters}})
    ) == {
        "rotary_embedding_base": 1e6,
        "scale_pos_emb": 8.0,
        "rotary_embedding_base_alt": 2e4,
    }


def test_older_keys_are_left_to_the_library_and_a_missing_one_is_named(tmp_path):
    assert rope_settings(folder_of(tmp_path, config={"rope_theta": 5e5})) == {}
    with pytest.raises(StartFailed, match="factor"):
        rope_settings(folder_of(tmp_path, config={"rope_parameters": {"rope_type": "yarn"}}))
