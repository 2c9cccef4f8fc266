"""When a variant may go back to the settings that it had before a reload.

Only its engine can tell whether `args` are right, and it may have no room to try them until the old
engine has stopped. So a successor keeps hold of its forerunners until it has started and answered.
"""

from collections.abc import Sequence

from engines.errors import BadWeights
from engines.spec import Task
from gateway.config.schema import Config, VariantConfig
from gateway.memory.variant import ResolvedVariant
from gateway.runtime.replica import Replica


def put_on_trial(new: Replica, old: Sequence[Replica]) -> None:
    """Give it the last replicas of its variant that are known to have worked."""
    if not old or new in old:
        return
    worked = old if any(replica.has_started for replica in old) else old[0].forerunners
    if worked and _can_stand_in(worked[0].resolved, new.resolved):
        new.forerunners = worked


def _can_stand_in(old: ResolvedVariant, new: ResolvedVariant) -> bool:
    """After a reload that accepts new weights, no vector may come from the old."""
    weights = {(each.spec.weights, each.spec.remote_model) for each in (old, new)}
    same = len(weights) == 1 and (old.info and old.info.identity) == (
        new.info and new.info.identity
    )
    return (
        old.spec.task == new.spec.task
        and old.task is new.task
        and (same or new.task is not Task.EMBEDDING)
    )


def with_variant(config: Config, model: str, name: str, variant: VariantConfig) -> Config:
    settings = config.models[model]
    settings = settings.model_copy(update={"variants": {**settings.variants, name: variant}})
    vars(settings).pop("adapters", None)  # A copy has what the original had cached.
    return config.with_models({**config.models, model: settings})


def template_problem(old: ResolvedVariant, new: ResolvedVariant) -> str | None:
    """Why a changed `chat_template` fails on a plain chat, if the one before it did not. Blocks.

    An engine may start with such a template, and there is no going back to an overwritten file.
    """
    before, after = (each.info and each.info.chat_template for each in (old, new))
    if not (new.spec.chat_template and new.info) or before == after:
        return None
    return None if before and _failure_of(before) else _failure_of(after or "")


def _failure_of(source: str) -> str | None:
    from engines.templates.jinja import compile_template

    question = "What is two and two?"
    try:
        prompt = compile_template(source).render(
            messages=[{"role": "user", "content": question}],
            add_generation_prompt=True,
            bos_token="",
            eos_token="",
        )
    except BadWeights as error:
        return str(error)
    except Exception as error:  # A template can fail in any way that Python can.
        return f"Its `chat_template` fails on a plain question: {error}"
    return None if question in prompt else "Its `chat_template` leaves out the user's message."
