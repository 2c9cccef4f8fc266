"""What the adapters of all engines on the worker core share. This runs in the gateway."""

from engines.errors import BadWeights
from engines.shape import Shape
from engines.spec import Feature, Spec, Task
from engines.templates import with_template
from engines.worker.markup import call_form

_ALWAYS = frozenset(
    {Feature.JSON_SCHEMA, Feature.LOGPROBS, Feature.COMPLETIONS, Feature.CONTINUATION}
)


def features(shape: Shape | None) -> frozenset[Feature]:
    has_tools = shape and call_form(shape.chat_template or "")
    return _ALWAYS | {Feature.TOOLS} if has_tools else _ALWAYS


def for_chat(spec: Spec, shape: Shape) -> Shape:
    """The shape with the chat template that will be used. Refuses models that do not generate."""
    if shape.task is not Task.CHAT:
        raise BadWeights(
            f"{spec.engine} only generates text, and {spec.weights} is for the task "
            f"`{shape.task}`. Use the engine llamacpp or vllm."
        )
    return with_template(spec, shape)
