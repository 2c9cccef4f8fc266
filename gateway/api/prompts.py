"""OpenAI's four ways to give plain input: a text, its tokens, or a list of either."""

from typing import Annotated, TypeAlias

from msgspec import Meta

from gateway.api.validation import invalid

Token = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Prompts: TypeAlias = str | list[str | Token | list[Token]]


def listed(prompts: Prompts, param: str, limit: int) -> list[str | list[int]]:
    if isinstance(prompts, str):
        prompts = [prompts]
    whole = [prompt for prompt in prompts if not isinstance(prompt, int)]
    if not whole:
        whole = [[token for token in prompts if isinstance(token, int)]]
    elif len(whole) < len(prompts):
        raise invalid(param, "Token ids cannot be mixed with texts or lists.")
    if not all(whole):
        raise invalid(param, "It cannot be empty, nor hold anything empty.")
    if len(whole) > limit:
        raise invalid(param, f"It has {len(whole)} entries; the limit is {limit}.")
    return whole
