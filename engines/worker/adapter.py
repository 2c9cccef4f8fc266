"""What the adapters of all engines on the worker core share. This runs in the gateway."""

from engines.command_line import with_template
from engines.errors import BadWeights
from engines.model_info import ModelInfo
from engines.spec import Feature, Spec, Task
from engines.worker.markup import call_form

_ALWAYS = frozenset(
    {Feature.JSON_SCHEMA, Feature.LOGPROBS, Feature.COMPLETIONS, Feature.CONTINUATION}
)


def features(info: ModelInfo | None) -> frozenset[Feature]:
    has_tools = info and call_form(info.chat_template or "")
    return _ALWAYS | {Feature.TOOLS} if has_tools else _ALWAYS


def for_chat(spec: Spec, info: ModelInfo) -> ModelInfo:
    """The shape with the chat template that will be used. Refuses models that do not generate."""
    if info.task is not Task.CHAT:
        raise BadWeights(
            f"{spec.engine} only generates text, and {spec.weights} is for the task "
            f"`{info.task}`. Use the engine llamacpp or vllm."
        )
    return with_template(spec, info)
