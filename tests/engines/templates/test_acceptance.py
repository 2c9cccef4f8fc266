"""Generated histories, through every chat template that llama.cpp keeps."""

import msgspec
import pytest

from engines.errors import Fault, Outage, Refused
from engines.templates.acceptance import repairs_needed
from engines.templates.history import Repair
from engines.worker.request import read_request
from engines.worker.template import CHATML, Template
from gateway.runtime.prompts import PromptRules
from tests.support import real
from tests.support.histories import Rendering, history, prompt_for, read, texts_in
from tests.support.launching import launch_of, started

# Whatever the history, these need variables that only llama-server gives them.
ONLY_FOR_LLAMA_SERVER = ("firefunction", "translategemma")
# Whatever the history, conda-forge's build cannot run these.
TOO_NEW = ("K2-Horizon", "translategemma", "muse-spark", "Hy3", "Inkling")


def chat_templates(*without):
    """The other templates there are for speech."""
    paths = sorted((real.llamacpp_tree() / "models/templates").glob("*.jinja"))
    assert len(paths) > 70
    return [path for path in paths if not any(name in path.name for name in ("-tts", *without))]


def worker_render(source):
    template = Template(source)

    async def render(request):
        return template.render(read_request(request), bos="<s>", eos="</s>")

    return render


async def check_histories(render, template, seeds):
    """A quarter of the histories are ones that even OpenAI would refuse."""
    engine, rules = Rendering(render), PromptRules()
    for seed in seeds:
        messages = history(seed, broken=seed % 4 == 3)
        tools = seed % 3 > 0 or template.stem.endswith("tool_use")
        try:
            prompt = await prompt_for(messages, engine, rules, tools=tools)
        except (Refused, Fault) as error:
            pytest.fail(f"{template.name} refuses history {seed}: {error}")
        assert texts_in(prompt) == texts_in(messages), f"{template.name}, history {seed}"


async def test_no_template_refuses_a_history_or_drops_its_text():
    for number, template in enumerate(chat_templates(*ONLY_FOR_LLAMA_SERVER)):
        seeds = range(24 * number, 24 * (number + 1))
        await check_histories(worker_render(template.read_text()), template, seeds)


@pytest.mark.full
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("build", "without"), [(real.llama_server, TOO_NEW), (real.native_llama_server, ())]
)
async def test_nor_does_llama_servers_own_rendering(build, without, tmp_path):
    for template in chat_templates(*without):
        variant = real.llamacpp_variant(executable=str(build()), chat_template=str(template))
        async with started(launch_of(variant, tmp_path)) as instance:
            await check_histories(instance.render, template, range(30))


async def test_a_history_that_the_template_accepts_is_left_as_it_is():
    engine, rules = Rendering(worker_render(real.tool_template().read_text())), PromptRules()
    for seed in range(50):
        await prompt_for(messages := history(seed), engine, rules, tools=True)
        assert engine.request.body["messages"] == read(messages).json


async def test_text_that_is_dropped_in_silence_counts_as_refused():
    last_only = worker_render("{{ messages[-1].content }}")
    assert await repairs_needed(last_only, tools=False, plain=True) == Repair.ONE_MESSAGE
    no_calls = worker_render(CHATML)
    assert await repairs_needed(no_calls, tools=False, plain=True) == Repair.NONE
    assert await repairs_needed(no_calls, tools=False, plain=False) == Repair.CALLS_AS_TEXT


async def test_a_result_is_given_its_name_if_the_template_needs_that():
    source = (
        "{% for m in messages %}{{ m.content }}{{ m.tool_calls }}"
        "{{ m.name + ':' if m.role == 'tool' }}{% endfor %}"
    )
    engine = Rendering(worker_render(source))
    call = {"id": "a", "function": {"name": "find", "arguments": "{}"}}
    messages = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "1"},
    ]
    await prompt_for(messages, engine, PromptRules(), tools=True)
    assert msgspec.json.decode(engine.request.body["messages"])[1]["name"] == "find"


async def test_nothing_is_concluded_from_an_engine_that_cannot_answer():
    async def failing(request):
        raise error

    error = Fault("The engine answered 404.")
    assert await repairs_needed(failing, tools=False, plain=False) is None
    error = Outage("The connection broke.")
    with pytest.raises(Outage):
        await repairs_needed(failing, tools=False, plain=False)
