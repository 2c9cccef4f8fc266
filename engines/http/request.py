"""A `Generation` as the body of a request."""

from typing import Any

import msgspec

from engines.errors import Refused
from engines.messages import Generation

# By these, a client could undo the gateway's choices. All other fields pass through.
_RESERVED = frozenset(
    {
        *("n", "n_cmpl", "best_of", "use_beam_search"),  # one answer
        *("lora", "lora_path", "lora_request"),  # the adapter that the model's name chose
        *("continue_final_message", "add_generation_prompt"),  # `prefix`
        *("n_predict", "max_completion_tokens"),  # `max_tokens`
        *("truncate_prompt_tokens", "id_slot", "priority", "request_id", "response_fields"),
        *("chat_template", "kv_transfer_params", "ec_transfer_params"),  # run code, or reach hosts
    }
)
_STREAMED = {"stream": True, "stream_options": msgspec.Raw(b'{"include_usage":true}')}


def body_of(request: Generation, model: str) -> dict[str, Any]:
    """Always for a stream, since closing one is what cancels the work on every engine."""
    body = {**request.body, "model": model, **_STREAMED}
    for name in _RESERVED.intersection(body):
        del body[name]
    if not (request.prefix or request.reasoning):
        return body
    body.pop("echo", None)
    if request.kind == "chat":
        turn = {"role": "assistant", "content": request.prefix}
        if request.reasoning:
            turn["reasoning_content"] = request.reasoning
        body["messages"] = [*plain(body["messages"]), turn]
        body.update(continue_final_message=True, add_generation_prompt=False)
    elif isinstance(prompt := plain(body["prompt"]), str):
        body["prompt"] = prompt + request.prefix
    else:
        raise Refused("An answer to a prompt of token ids cannot be continued.")
    return body


def plain(value: Any) -> Any:
    """A value from a request's body, decoded if it is still raw JSON."""
    return msgspec.json.decode(value) if isinstance(value, msgspec.Raw) else value


def alternatives_wanted(request: Generation) -> int | None:
    """How many tokens each logprob should list as likeliest; `None` for no logprobs."""
    wanted = request.body.get("logprobs")
    if wanted is None or wanted is False:
        return None
    return int(request.body.get("top_logprobs", 0) if wanted is True else wanted)
