from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.api.chat.parts import Message
from gateway.api.ollama.context import as_context, read_context
from tests.support.scripted_app import HELLO, INFO, ignored, ollama_refusal


def turns(api):
    return [(message["role"], message["content"]) for message in api.runtime.body["messages"]]


async def test_the_context_carries_a_conversation_and_its_newest_system_prompt(api, generate):
    first = (await generate(prompt="Héllo", system="Be brief.")).json()
    second = (await generate(prompt="More", context=first["context"])).json()
    history = [("user", "Héllo"), ("assistant", "Hi there"), ("user", "More")]
    assert turns(api) == [("system", "Be brief."), *history]

    await generate(prompt="Again", context=second["context"], system="Be long.")
    assert turns(api) == [("system", "Be long."), *history, history[1], ("user", "Again")]


@given(st.lists(st.builds(Message, st.sampled_from(["system", "user", "assistant"]), st.text())))
def test_a_context_reads_back_whole_and_fits_32_bits(messages):
    numbers = as_context(messages)
    assert read_context(numbers) == messages
    assert all(0 <= number < 2**31 for number in numbers)


def test_the_end_of_a_context_is_its_whole_messages():
    messages = [Message("user", "The first question"), Message("assistant", "An answer")]
    assert read_context(as_context(messages)[2:]) == messages[1:]


@pytest.mark.parametrize("context", [[1, 9690, 198], [-1], [2**31]])
async def test_a_context_from_elsewhere_is_refused(generate, context):
    assert ollama_refusal(await generate(context=context)).startswith("`context")


async def test_a_raw_prompt_goes_as_it_is_with_no_limit_and_gives_no_context(api, generate):
    response = await generate(prompt="[INST] Hi", raw=True, suffix="end", logprobs=True)

    body = api.runtime.body
    assert (api.runtime.generation.kind, body["prompt"]) == ("completion", "[INST] Hi")
    assert body["logprobs"] == 0
    assert "max_tokens" not in body
    assert "context" not in response.json()
    assert ignored(response) == ["suffix"]


@pytest.mark.parametrize("field", ["system", "template", "images"])
async def test_a_raw_prompt_takes_nothing_that_needs_a_template(generate, field):
    value = ["aGk="] if field == "images" else "text"
    assert f"`{field}`" in ollama_refusal(await generate(raw=True, **{field: value}))


async def test_a_suffix_asks_for_what_the_completions_route_does(api, generate):
    await api.post("completions", prompt="", suffix="return x", max_tokens=5)
    job, generation = api.runtime.asked[-1]

    await generate(prompt="", suffix="return x", options={"num_predict": 5})

    assert api.runtime.job.needs == job.needs
    sampling = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
    assert api.runtime.generation.infill.suffix == "return x"
    assert api.runtime.generation.body == generation.body | sampling


async def test_a_templates_variables_are_filled_once(api, generate):
    template = "<s>{{ .System }}|{{.Prompt}}|{{ .Response }}</s>"
    response = await generate(template=template, system="{{ .Prompt }}", suffix="end")
    assert api.runtime.body["prompt"] == "<s>{{ .Prompt }}|Hello|"
    assert ignored(response) == ["suffix"]


@pytest.mark.parametrize("template", ["{{ if .System }}a{{ end }}", "{{ .Prompt }}" * 9])
async def test_a_template_that_does_more_is_refused(generate, template):
    assert "raw: true" in ollama_refusal(await generate(template=template))


async def test_a_model_with_no_template_continues_the_text(api, generate):
    await generate()
    assert api.runtime.body["messages"] == HELLO

    api.runtime.info = replace(INFO, chat_template=None)
    first = await generate(prompt="Once")
    await generate(prompt=" and", context=first.json()["context"])
    assert api.runtime.body["prompt"] == "OnceHi there and"
