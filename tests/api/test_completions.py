import pytest

from engines.messages import LEAST_LOGPROB, Delta, Infill, Logprob
from engines.spec import Feature
from tests.support.scripted_app import ROUTE, STOP, refused_field

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The SDK says so of this route.


@pytest.mark.parametrize(
    ("prompt", "prompts"),
    [("a", ["a"]), (["a", "b"], ["a", "b"]), ([1, 2], [[1, 2]]), ([[1], [2]], [[1], [2]])],
)
async def test_each_prompt_is_a_generation(api, prompt, prompts):
    await api.post("completions", prompt=prompt)
    assert [generation.body["prompt"] for _, generation in api.runtime.asked] == prompts
    assert api.runtime.body["max_tokens"] == 16
    assert api.runtime.job.needs == {Feature.COMPLETIONS}


async def test_choices_run_prompt_by_prompt_and_each_prompt_counts_once(api):
    reply = await api.openai.completions.create(model="m", prompt=["a", "b"], n=2, echo=True)
    assert [choice.text for choice in reply.choices] == [f"{p}Hi there" for p in "aabb"]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (20, 8)


async def test_logprobs_are_columns_with_running_offsets(api):
    tokens = [Logprob(text, -1.0, None, [Logprob("z", -2.0)]) for text in ("ab", "c")]
    api.runtime.script = [ROUTE, *(Delta(t.token, logprobs=(t,)) for t in tokens), STOP]
    reply = await api.openai.completions.create(model="m", prompt="a", logprobs=1)
    assert reply.choices[0].logprobs.to_dict() == {
        "tokens": ["ab", "c"],
        "token_logprobs": [-1, -1],
        "top_logprobs": [{"z": -2}, {"z": -2}],
        "text_offset": [0, 2],
    }


async def test_a_scored_prompt_needs_an_engine_that_has_its_logprobs(api):
    tokens = (Logprob("a", LEAST_LOGPROB), Logprob("b", -3.0, None, [Logprob("z", -2.0)]))
    api.runtime.script = [ROUTE, Delta("ab", logprobs=tokens), STOP]
    reply = await api.post("completions", prompt=[1, 2], echo=True, logprobs=1, max_tokens=0)
    [choice] = reply.json()["choices"]
    assert Feature.PROMPT_LOGPROBS in api.runtime.job.needs
    assert (api.runtime.body["echo"], api.runtime.body["max_tokens"], choice["text"]) == (
        True,
        0,
        "ab",
    )
    assert choice["logprobs"]["token_logprobs"] == [None, -3]
    assert choice["logprobs"]["top_logprobs"] == [None, {"z": -2, "b": -3}]


async def test_only_a_suffix_that_is_not_empty_makes_a_gap(api):
    await api.post("completions", prompt="", suffix="b")
    assert api.runtime.generation.infill == Infill("b") and Feature.INFILL in api.runtime.job.needs
    await api.post("completions", prompt="a", suffix="")
    assert api.runtime.generation.infill is None


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": ["a", 1]}, "prompt"),
        ({"prompt": [-1]}, "prompt[0]"),
        ({"prompt": ["a"] * 17, "n": 2}, "prompt"),
        ({"prompt": [1], "suffix": "b"}, "suffix"),
        ({"prompt": "a", "best_of": 2}, "best_of"),
        ({"prompt": "a", "echo": True, "suffix": "b"}, "echo"),
        ({"prompt": "a", "echo": True, "max_tokens": 0}, "max_tokens"),
        ({"prompt": [1], "echo": True}, "echo"),
    ],
)
async def test_what_cannot_be_served_alike_everywhere_is_refused(api, fields, field):
    assert refused_field(await api.post("completions", **fields)) == field
