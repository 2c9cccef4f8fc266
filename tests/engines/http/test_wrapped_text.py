import json

import pytest

from engines.http.wrapped_text import as_json_string
from engines.messages import ChoiceConstraint, Delta, Finish
from tests.support.asking import Reply, chat

TEXT = 'a "b"\n\\ 😀'


@pytest.mark.parametrize("size", [1, 5, 99])
async def test_the_string_is_unwrapped_however_it_is_split(size):
    async def generate(request):
        [choice] = request.constraint.schema["properties"]["answer"]["enum"]
        written = json.dumps({"answer": choice}, indent=2)
        for at in range(0, len(written), size):
            yield Delta(written[at : at + size])
        yield Finish("stop")

    events = as_json_string(generate, chat("Hi"), ChoiceConstraint((TEXT,)))
    assert Reply([event async for event in events]).text == TEXT
