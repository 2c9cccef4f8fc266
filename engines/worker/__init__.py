"""A serving engine built on a library that only loads, tokenises and generates.

`inputs` turns a request into a job, a `Driver` makes its tokens on a thread of its own, and
`outputs` turns those into events. `instance` joins the three.

For ExLlama this runs in an environment where Gearshift is not installed. So this package imports
only the standard library, the contracts in `engines`, numpy, and `REQUIREMENTS`.
"""

from engines.errors import BadWeights
from engines.model_info import ModelInfo
from engines.spec import Feature, Spec, Task

REQUIREMENTS = ("aiohttp>=3.9", "jinja2>=3.1.6", "llguidance>=1.7", "msgspec>=0.19")

_ALWAYS = frozenset(
    {Feature.JSON_SCHEMA, Feature.LOGPROBS, Feature.COMPLETIONS, Feature.CONTINUATION}
)


def features(info: ModelInfo | None) -> frozenset[Feature]:
    from engines.templates.analysis import markup_of  # Jinja is slow to import.

    has_tools = info and info.chat_template and markup_of(info.chat_template).calls
    conditional = {Feature.TOOLS: has_tools, Feature.INFILL: info and info.infill}
    return _ALWAYS.union(feature for feature, has in conditional.items() if has)


def require_chat(spec: Spec, info: ModelInfo) -> ModelInfo:
    """Return `info`, or raise `BadWeights` for a model that does not generate text."""
    if info.task is not Task.CHAT:
        raise BadWeights(
            f"{spec.engine} only generates text, and {spec.weights} is for the task "
            f"`{info.task}`. Use the engine llamacpp or vllm."
        )
    return info
