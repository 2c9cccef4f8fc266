"""What a real engine's tokenizer makes of text that looks like markup."""

import pytest

from tests.support.histories import smol_encoder

QUOTED = 'stop = ["<|im_end|>", "<|endoftext|>"]'
SEAM_TOKENS = {"llamacpp": 2, "vllm": 0}
"""SmolLM2 spells a seam in two tokens, and only vLLM can be given a prompt without them."""


@pytest.fixture(autouse=True)
def _real_engines_only(variant):
    if variant not in SEAM_TOKENS:
        pytest.skip("it has no tokenizer")


def test_quoted_control_tokens_are_read_as_ordinary_text(client, claude, variant):
    def counts(text):
        fields = {"model": "m", "messages": [{"role": "user", "content": text}]}
        answer = client.chat.completions.create(**fields, max_tokens=1)
        return answer.usage.prompt_tokens, claude.messages.count_tokens(**fields).input_tokens

    around, plain = counts("a")[0] - 1, len(smol_encoder(special=False)(QUOTED))
    assert counts(QUOTED) == (around + plain + 2 * SEAM_TOKENS[variant],) * 2


@pytest.mark.filterwarnings("ignore:deprecated")  # The SDK says so of this route.
def test_a_raw_completion_keeps_its_control_tokens(client):
    answer = client.completions.create(model="m", prompt="<|im_start|><|im_end|>", max_tokens=1)
    assert answer.usage.prompt_tokens == 2


def test_a_history_with_cut_arguments_and_an_unread_image_is_answered(client):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"port": "Hu'}}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    messages = [
        {"role": "user", "content": "Tide?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": [image]},
    ]
    create = client.chat.completions.with_raw_response.create
    reply = create(model="m", messages=messages, max_tokens=1)
    assert reply.headers["x-gearshift-replaced"] == "arguments, image"
