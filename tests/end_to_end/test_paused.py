"""A real answer is paused for another model, and resumed with nothing lost or repeated."""

import re

import pytest

from tests.support import real
from tests.support.gateway import one_model, sim_variant


def counted(last):
    return ", ".join(map(str, range(1, last + 1)))


# After these examples the model counts on for as long as it is let, so a slip is plain to see.
MESSAGES = [
    {"role": role, "content": content}
    for last in (12, 30)
    for role, content in (("user", f"Count to {last}."), ("assistant", counted(last)))
] + [{"role": "user", "content": "Count to 900."}]


# Its prompt opens the reasoning, so all that this model writes after it is reasoning.
THINKS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)


@pytest.fixture
def thinks(tmp_path):
    (template := tmp_path / "thinks.jinja").write_text(THINKS)
    return {"chat_template": str(template)}


def written_around(gateway, interruption, field, **fields):
    """Read an answer from before an interruption until well after it."""
    stream = gateway.openai.chat.completions.create(
        model="m",
        stream=True,
        logit_bias={"2": -100},  # It never ends its turn.
        extra_headers={"x-gearshift-priority": "low"},
        **{"messages": MESSAGES, "temperature": 0} | fields,
    )
    with stream:
        chunks = [next(stream) for _ in range(10)]
        interruption().raise_for_status()
        [paused_at] = map(int, re.findall(r"paused request \S+ after (\d+)", gateway.log()))
        chunks += [next(stream) for _ in range(paused_at + 20 - len(chunks))]
    assert len({chunk.id for chunk in chunks}) == 1
    texts = [getattr(chunk.choices[0].delta, field, None) for chunk in chunks[1:]]
    assert all(texts)
    return "".join(texts)


def urgent(gateway):
    return gateway.chat(max_tokens=1, headers={"x-gearshift-priority": "high"})


@pytest.mark.parametrize(
    "field", ["reasoning_content", pytest.param("content", marks=pytest.mark.full)]
)
def test_a_count_goes_on_after_another_model_has_had_the_memory(serve, thinks, field):
    room = {"device": "host", "memory": "2GiB"}
    template = {} if field == "content" else thinks
    models = {"m": real.llamacpp_variant(**room, **template), "other": sim_variant(**room)}
    gateway = serve(
        {
            "devices": {"host": {"memory": "3GiB"}},
            "models": {name: {"variants": {name: each}} for name, each in models.items()},
        }
    )
    text = written_around(gateway, lambda: gateway.chat(model="other"), field)

    assert counted(900).startswith(text.lstrip())
    assert gateway.log().count("(llamacpp) started") == 2


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_vllm_goes_on_with_its_reasoning(serve, thinks):
    gateway = serve(one_model(v=real.vllm_variant(slots=1, **thinks)))
    text = written_around(gateway, lambda: urgent(gateway), "reasoning_content")
    assert counted(900).startswith(text.lstrip())


@pytest.mark.full
def test_a_seed_gives_the_same_answer_whether_or_not_it_is_paused(serve):
    gateway = serve(one_model(v=real.llamacpp_variant(slots=1)))
    story = [{"role": "user", "content": "Tell a story."}]
    fields = {"messages": story, "temperature": 1, "seed": 7}
    cold = {"cache_prompt": False}  # A cached prompt gives llama.cpp slightly different logits.
    text = written_around(gateway, lambda: urgent(gateway), "content", extra_body=cold, **fields)

    whole = gateway.chat(**fields, **cold, logit_bias={"2": -100}, max_tokens=len(text) // 2)
    assert whole.json()["choices"][0]["message"]["content"].startswith(text)
