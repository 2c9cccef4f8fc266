"""One gateway, one model name, three engines. A test that takes a client runs pinned to each."""

import anthropic
import openai
import pytest

from tests.support import real
from tests.support.gateway import running_gateway
from tests.support.quirky_engine import quirky_variant

VARIANTS = {
    "quirky": quirky_variant,
    "llamacpp": lambda: real.llamacpp_variant(chat_template=str(real.tool_template())),
    "vllm": lambda: real.vllm_variant(chat_template=str(real.tool_template())),
}


@pytest.fixture(
    scope="session", params=["quirky", "llamacpp", pytest.param("vllm", marks=pytest.mark.full)]
)
def variant(request):
    return request.param


@pytest.fixture(scope="session")
def gateway(variant, tmp_path_factory):
    variants = {variant: VARIANTS[variant]() | {"preload": True}}
    config = {"models": {"org/m": {"aliases": ["m"], "variants": variants}}}
    with running_gateway(tmp_path_factory.mktemp(variant), config) as gateway:
        gateway.wait_until_ready(variant)
        yield gateway


@pytest.fixture(scope="session")
def options(variant):
    """With strict validation, an SDK checks every reply and event against its own types."""
    return {
        "api_key": "-",
        "max_retries": 0,
        "default_headers": {"x-gearshift-variant": variant},
        "_strict_response_validation": True,
    }


@pytest.fixture(scope="session")
def client(gateway, options):
    with openai.OpenAI(base_url=f"{gateway.url}/v1", **options) as client:
        yield client


@pytest.fixture(scope="session")
def claude(gateway, options):
    with anthropic.Anthropic(base_url=gateway.url, timeout=280, **options) as client:
        yield client
