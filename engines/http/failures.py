"""Turns a server's error, in whichever shape it came, into an `EngineError`."""

import re
from collections.abc import Awaitable
from typing import Any, TypeVar

import msgspec

from engines.errors import ContextOverflow, EngineError, Fault, Refused

T = TypeVar("T")

# Any other status is the fault of the engine or the gateway, such as a wrong key or model name.
_REQUEST_AT_FAULT = {400, 413, 415, 422}
_MESSAGE_CHARACTERS = 600

_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size_error|maximum (context|model) length"
    r"|exceeds? the (available |maximum )?context|context length of only"
    r"|too large to process|larger than the max context size"
    r"|greater than max_seq_len",
    re.I,
)
# llama-server answers 500 to these, although the request is at fault.
_BLAMES_REQUEST = re.compile(
    r"^Failed to (parse (tool|messages|grammar)|load image)|^\[json\.exception|Jinja Exception"
    r"|input is not supported|^Cannot use both|^Invalid (url|base64|tool_choice)"
    r"|^Unknown reasoning format"
    r"|Prompt contains invalid tokens|Failed to download image|error: cannot make GET request"
)
_PROMPT_TOKENS = re.compile(
    r"(?<!at least )(?<!bound for )"
    r"\b(\d+) (?:input tokens|(?:tokens )?in the (?:input|messages|prompt))"
    r"|(?:request|input|prompt) \((?:length )?(\d+)|(?:resulted in|Request length) (\d+)"
)
_CONTEXT = re.compile(
    r"(?:context length is(?: only)?|length of(?: only)?|max_seq_len|batch size:) (\d+)"
    r"|context size \((\d+)"
)


async def if_routed(call: Awaitable[T]) -> T | None:
    """`None` if the server has no such route: a proxy before it may pass only /v1."""
    try:
        return await call
    except Fault as error:
        if error.status not in (403, 404, 405):
            raise
        return None


def failure_of_reply(status: int, body: bytes) -> EngineError:
    try:
        error = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        error = body.decode(errors="replace")
    if isinstance(error, dict):
        error = error.get("error") or error.get("detail") or error
    return failure(error, status)


def failure(error: Any, status: int | None = None) -> EngineError:
    """`status` is `None` for an error inside a stream, which may carry a status of its own."""
    fields = error if isinstance(error, dict) else {}
    message = str(fields.get("message") or error).strip()
    # llama-server puts a template's own complaint after a long trace.
    message = message[max(0, message.rfind("Jinja Exception")) :][:_MESSAGE_CHARACTERS]
    if status is None and fields.get("code") in range(400, 600):
        status = int(fields["code"])
    if _OVERFLOW.search(f"{fields.get('code')} {fields.get('type')} {message}"):
        return ContextOverflow(
            message,
            _number(fields.get("n_prompt_tokens"), _PROMPT_TOKENS, message),
            _number(fields.get("n_ctx"), _CONTEXT, message),
        )
    if status in _REQUEST_AT_FAULT or (
        not status and fields.get("type") == "invalid_request_error"
    ):
        return Refused(message)
    if _BLAMES_REQUEST.search(message):
        return Refused(message)
    if status in (401, 403):
        message += " Check the variant's `api_key`."
    return Fault(f"The engine answered {status or 'with an error'}: {message}", status)


def _number(stated: object, pattern: re.Pattern[str], message: str) -> int | None:
    if isinstance(stated, int):
        return stated
    match = pattern.search(message)
    return int(match[match.lastindex or 0]) if match else None
