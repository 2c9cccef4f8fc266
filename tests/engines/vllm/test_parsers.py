import pytest

from engines.vllm.parsers import reasoning_parsers, tool_parsers
from tests.support import real

# Published templates, as llama.cpp's source package has them.
TEMPLATES = {
    "Qwen-Qwen2.5-7B-Instruct": ("hermes", None),
    "Qwen-Qwen3-0.6B": ("hermes", "qwen3"),
    "Qwen3-Coder": ("qwen3_coder", None),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": ("hermes", None),
    "meta-llama-Llama-3.3-70B-Instruct": ("llama3_json", None),
    "mistralai-Mistral-Nemo-Instruct-2407": ("mistral", None),
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": ("deepseek_v3", "deepseek_r1"),
    "openai-gpt-oss-120b": ("openai", "openai_gptoss"),
    "GLM-4.6": ("glm45", "glm45"),
    "GLM-4.7-Flash": ("glm47", "glm45"),
    "Kimi-K2-Instruct": ("kimi_k2", None),
    "Kimi-K2-Thinking": ("kimi_k2", "kimi_k2"),
    "google-gemma-4-31B-it": ("gemma4", "gemma4"),
    "ibm-granite-granite-3.3-2B-Instruct": ("granite", None),
    "ibm-granite-granite-4.0": ("hermes", None),
    "MiniMax-M3": (None, None),
    "microsoft-Phi-3.5-mini-instruct": (None, None),
}


@pytest.mark.parametrize(("name", "expected"), TEMPLATES.items())
def test_a_template_picks_its_parsers(name, expected):
    template = real.tool_template().with_name(f"{name}.jinja").read_text()
    chosen = (next(iter(pick(template)), None) for pick in (tool_parsers, reasoning_parsers))
    assert tuple(chosen) == expected


def test_a_model_that_only_strips_past_thoughts_gets_no_reasoning_parser():
    template = "{{ text.split('<think>')[0] }}{% if add_generation_prompt %}assistant{% endif %}"
    assert reasoning_parsers(template) == ()
