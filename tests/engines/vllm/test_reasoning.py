import pytest

from engines.messages import Delta, Finish, Usage
from engines.templates.markup import Markup
from engines.vllm.reasoning import split_reasoning
from tests.support.scripted import gathered


@pytest.mark.parametrize(
    ("written", "reasoning", "text"),
    [("<think>Hm.</think>\nYes.", "Hm.", "Yes."), ("A <think> tag <", "", "A <think> tag <")],
)
async def test_reasoning_is_split_off_only_if_the_model_opens_it(written, reasoning, text):
    async def engine():
        for place, char in enumerate(written):
            yield Delta(char, usage=None if place else Usage(7))
        yield Finish("stop")

    events = [event async for event in split_reasoning(engine(), Markup())]
    whole = gathered(events)
    assert (whole.reasoning, whole.text, whole.finish) == (reasoning, text, Finish("stop"))
    assert events[0].usage == Usage(7)
