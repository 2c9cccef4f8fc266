import json

import pytest
from openai.types import Completion

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The SDK says so of this route.

ASK = {"model": "m", "prompt": "Once upon a time, there", "temperature": 0}


def test_a_completion_has_sixteen_tokens_unless_told_otherwise(client):
    completion = client.completions.create(**ASK)
    assert (completion.usage.completion_tokens, completion.choices[0].finish_reason) == (
        16,
        "length",
    )
    assert not completion.model_extra


def test_a_stream_has_the_same_text(client):
    with client.completions.with_streaming_response.create(**ASK, max_tokens=6, stream=True) as raw:
        *lines, done = (line.removeprefix("data: ") for line in raw.iter_lines() if line)
    chunks = [json.loads(line) for line in lines]
    choices = [chunk["choices"][0] for chunk in chunks]
    assert [choice["finish_reason"] for choice in choices] == [None] * (len(lines) - 1) + ["length"]
    assert done == "[DONE]"
    whole = client.completions.create(**ASK, max_tokens=6).choices[0].text
    assert "".join(choice["text"] for choice in choices) == whole
    # The SDK's type has no room for the null `finish_reason` that OpenAI itself streams.
    for chunk, choice in zip(chunks, choices, strict=True):
        Completion.model_validate(chunk | {"choices": [choice | {"finish_reason": "stop"}]})


def test_texts_and_tokens_come_in_batches(client):
    for prompts in (["The cat", "A dog"], [[504, 2644], [49, 2767]]):
        completion = client.completions.create(**ASK | {"prompt": prompts}, n=2, max_tokens=2)
        assert [choice.index for choice in completion.choices] == [0, 1, 2, 3]
        assert completion.usage.completion_tokens == 8


def test_the_prompt_is_echoed(client):
    plain, echoed = (client.completions.create(**ASK, max_tokens=2, echo=e) for e in (False, True))
    assert echoed.choices[0].text == ASK["prompt"] + plain.choices[0].text


def test_logprobs_are_openais_columns(client):
    [choice] = client.completions.create(**ASK, max_tokens=3, logprobs=2).choices
    assert "".join(choice.logprobs.tokens) == choice.text
    assert [len(top) for top in choice.logprobs.top_logprobs] == [2, 2, 2]
