"""Prompts cut to size, by each engine's own count."""

import pytest

LONG = "The tide comes in, and the tide goes out. " * 400


@pytest.fixture(autouse=True)
def engine_that_counts(variant):
    if variant == "quirky":
        pytest.skip("It is no server that Gearshift recognises, so it cannot count tokens.")


@pytest.mark.filterwarnings("ignore:deprecated")  # The SDK says so of this route.
def test_a_completion_keeps_the_tokens_asked_for(client):
    reply = client.completions.create(
        model="m", prompt=LONG, max_tokens=1, extra_body={"truncate_prompt_tokens": 32}
    )
    assert reply.usage.prompt_tokens == 32


def test_one_long_message_keeps_its_end_and_its_template(client):
    reply = client.chat.completions.create(
        model="m",
        messages=[{"role": "user", "content": LONG + "\nWhat is the capital of France?"}],
        max_tokens=8,
        temperature=0,
        extra_body={"truncate_prompt_tokens": 48},
    )
    assert reply.usage.prompt_tokens == 48
    assert "Paris" in reply.choices[0].message.content


def test_a_conversation_that_outgrew_the_context_goes_on_from_its_last_turns(client):
    last = [{"role": "user", "content": "Go on."}]
    history = [{"role": "user", "content": LONG}, {"role": "assistant", "content": LONG}, *last]
    asked = {"model": "m", "instructions": "Be brief.", "max_output_tokens": 1}
    cut = client.responses.create(**asked, input=history, truncation="auto")
    assert cut.usage.input_tokens == client.responses.create(**asked, input=last).usage.input_tokens
