import json

import pytest

from engines.errors import ContextOverflow, Fault, Refused
from engines.http.failures import failure, failure_of_reply


def nested(message, **fields):
    return json.dumps({"error": {"message": message, **fields}}).encode()


LIMIT = "This model's maximum context length is 512 tokens. However,"


@pytest.mark.parametrize(
    ("status", "body", "prompt_tokens"),
    [
        (400, nested("No", type="exceed_context_size_error", n_prompt_tokens=700, n_ctx=512), 700),
        (400, nested(f"{LIMIT} your prompt contains 700 input tokens, which exceeds"), 700),
        (400, nested(f"{LIMIT} your prompt contains at least 513 input tokens, which"), None),
        (400, nested(f"{LIMIT} you requested 716 tokens (700 in the messages, 16 in the"), 700),
        (400, nested(f"{LIMIT} your messages resulted in 700 tokens."), 700),
        (
            400,
            nested("The prompt (length 700) is longer than the maximum model length of 512"),
            700,
        ),
        (500, nested("input (700 tokens) is too large to process. (current batch size: 512)"), 700),
    ],
)
def test_an_overflow_keeps_the_numbers_that_are_exact(status, body, prompt_tokens):
    error = failure_of_reply(status, body)
    assert type(error) is ContextOverflow
    assert (error.prompt_tokens, error.context) == (prompt_tokens, 512)


@pytest.mark.parametrize(
    ("status", "body", "kind", "words"),
    [
        (400, nested("Bad seed"), Refused, "^Bad seed$"),
        (400, b'{"object": "error", "message": "Bad seed", "code": 400}', Refused, "^Bad seed$"),
        (400, b'{"error": "Bad seed"}', Refused, "^Bad seed$"),
        (422, b'{"detail": [{"msg": "Bad seed"}]}', Refused, "Bad seed"),
        (500, nested("Failed to parse tool call arguments as JSON"), Refused, "arguments"),
        (500, nested("Unknown reasoning format: parsed"), Refused, "parsed"),
        (500, nested("trace " * 200 + "Jinja Exception: Roles must alternate"), Refused, "Roles"),
        (500, nested("Context size has been exceeded."), Fault, "500"),  # A shared pool was full.
        (401, b'{"error": "Unauthorized"}', Fault, "api_key"),
        (404, nested("No such model", type="invalid_request_error"), Fault, "404"),
        (429, b"", Fault, "429"),
        (502, b"<html>\xff Bad Gateway", Fault, "Bad Gateway"),
    ],
)
def test_the_request_is_blamed_only_for_its_own_faults(status, body, kind, words):
    with pytest.raises(kind, match=words) as raised:
        raise failure_of_reply(status, body)
    assert type(raised.value) is kind


def test_an_error_inside_a_stream_goes_by_its_own_code():
    assert type(failure({"message": "No", "code": 400})) is Refused
    assert type(failure({"message": "No", "code": 500})) is Fault
    assert type(failure("No")) is Fault


def test_a_bound_on_characters_is_not_the_prompts_length():
    overflow = failure(
        "This model's maximum context length is 256 tokens. However, your prompt contains 90000 "
        "characters (more than 20736 characters, which is the upper bound for 256 input tokens)."
    )
    assert (overflow.prompt_tokens, overflow.context) == (None, 256)
