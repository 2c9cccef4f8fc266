import json
from dataclasses import replace
from unittest.mock import Mock

import pytest

from engines.base import Loaded
from engines.messages import Delta, Finish, Usage
from engines.templates.markup import Markup
from engines.templates.parser import Parser
from engines.vllm.instance import VllmInstance
from engines.vllm.parsing import ParsingInstance, parsed
from tests.support import real
from tests.support.asking import ask, chat, completion
from tests.support.launching import launch_of, started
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

    events = [event async for event in parsed(engine(), Parser(Markup()))]
    whole = gathered(events)
    assert (whole.reasoning, whole.text, whole.finish) == (reasoning, text, Finish("stop"))
    assert events[0].usage == Usage(7)


@pytest.mark.full
@pytest.mark.timeout(3600)  # The first run builds vLLM.
async def test_calls_are_parsed_here_if_the_real_vllm_refuses_its_parser(tmp_path):
    template = real.llamacpp_tree() / "models/templates/mistralai-Mistral-Nemo-Instruct-2407.jinja"
    launch = launch_of(real.vllm_variant(chat_template=str(template), slots=2), tmp_path)
    tide = {"name": "tide", "description": "", "parameters": {"type": "object"}}
    written = '[TOOL_CALLS][{"name": "tide", "arguments": {"port": "Hull"}, "id": "abcdefghi"}]'
    request = chat(
        "Tide?",
        max_tokens=80,
        tools=[{"type": "function", "function": tide}],
        structured_outputs={"choice": [written]},  # So small a model would make no call by itself.
    )
    async with started(replace(launch, timeout_seconds=900)) as instance:
        reply = await ask(instance, request)
    [call] = reply.calls
    assert (reply.text, reply.finish.reason) == ("", "tool_calls")
    assert (call["name"], json.loads(call["arguments"])) == ("tide", {"port": "Hull"})


async def test_special_tokens_are_kept_only_for_an_answer_that_is_parsed(monkeypatch):
    sent = []

    async def generate(self, request):
        sent.append(request.body.get("skip_special_tokens"))
        yield Finish("stop")

    monkeypatch.setattr(VllmInstance, "generate", generate)
    instance = ParsingInstance(Mock(), "m", Loaded(), Markup(reasons=True))
    for request in (chat("Hi"), chat("Hi", prefix="Well"), completion("Hi")):
        await ask(instance, request)
    assert sent == [False, None, None]
