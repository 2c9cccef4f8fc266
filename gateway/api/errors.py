"""A `GatewayError` as HTTP, in OpenAI's shape, Anthropic's or Ollama's."""

import logging
import math
import re

import msgspec
from msgspec import Struct
from starlette.responses import Response
from starlette.types import Scope

from gateway.api.headers import request_id, trace_id
from gateway.errors import Code, GatewayError, drop_tracebacks
from gateway.runtime.events import EventBus, Served

log = logging.getLogger(__name__)

STATUS = {
    Code.INVALID_REQUEST: 400,
    Code.CONTEXT_LENGTH_EXCEEDED: 400,
    Code.INVALID_API_KEY: 401,
    Code.FORBIDDEN: 403,
    Code.MODEL_NOT_FOUND: 404,
    Code.NOT_FOUND: 404,
    Code.METHOD_NOT_ALLOWED: 405,
    Code.REQUEST_TIMEOUT: 408,
    Code.REQUEST_TOO_LARGE: 413,
    Code.QUEUE_FULL: 429,
    Code.RATE_LIMIT_EXCEEDED: 429,
    Code.INSUFFICIENT_QUOTA: 429,
    Code.INTERNAL_ERROR: 500,
    Code.QUEUE_TIMEOUT: 503,
    Code.INSUFFICIENT_MEMORY: 503,
    Code.ENGINE_UNAVAILABLE: 503,
}

_OPENAI_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {404: "not_found_error", 500: "api_error", 503: "api_error"}

# Told to wait longer, some SDKs retry at once, some give up, and Anthropic's sleeps for hours.
_MAX_RETRY_SECONDS = 60
_EXACT_WAITS = (Code.RATE_LIMIT_EXCEEDED, Code.INSUFFICIENT_QUOTA)  # The others are guesses.
_GIVE_UP = {"x-should-retry": "false"}


class Problem(Struct):
    message: str
    type: str
    param: str | None
    code: Code


class OpenAIError(Struct):
    error: Problem


class AnthropicError(Struct, tag="error"):
    error: Problem


class OllamaError(Struct):
    error: str


def in_openai_shape(error: GatewayError) -> OpenAIError:
    return OpenAIError(_problem(error, _OPENAI_TYPES))


def in_anthropic_shape(error: GatewayError) -> AnthropicError:
    problem = _problem(error, _ANTHROPIC_TYPES)
    if error.code is Code.CONTEXT_LENGTH_EXCEEDED:
        # Anthropic's errors have no codes: its clients know an overflow by these words.
        problem.message = f"prompt is too long: {problem.message}"
    return AnthropicError(problem)


def in_ollama_shape(error: GatewayError) -> OllamaError:
    message = _problem(error, {}).message
    if error.code is Code.MODEL_NOT_FOUND:  # Its clients, too, know this error by its words.
        message = re.sub(r"^There is no model `(.*?)`", r"model '\1' not found", message)
    if error.code is Code.CONTEXT_LENGTH_EXCEEDED:  # Its users are used to prompts being cut.
        message += " To have it cut, set `truncate: true` in the request or the model's `defaults`."
    return OllamaError(message)


def error_response(error: GatewayError, scope: Scope) -> Response:
    """The whole reply for an error, in the dialect of the request."""
    anthropic = scope["path"].startswith("/v1/messages") or any(
        name == b"anthropic-version" for name, _ in scope["headers"]
    )
    body: Struct = in_anthropic_shape(error) if anthropic else in_openai_shape(error)
    if scope["path"].startswith("/api/"):
        body = in_ollama_shape(error)
    return Response(
        msgspec.json.encode(body), STATUS[error.code], _advice(error), "application/json"
    )


def internal_error() -> GatewayError:
    return GatewayError(
        Code.INTERNAL_ERROR, "Gearshift failed on this request. Its log has the traceback."
    )


def for_client(error: Exception, request_id: str) -> GatewayError:
    """Anything but a `GatewayError` is a bug: the log gets the details, and the client none."""
    if isinstance(error, GatewayError):
        drop_tracebacks(error)
        return error
    log.error("Request %s failed", request_id, exc_info=error)
    return internal_error()


def _problem(error: GatewayError, types: dict[int, str]) -> Problem:
    # A path or an engine's log may hold bytes that are not UTF-8, which JSON cannot carry.
    message = error.message.encode(errors="replace").decode()
    kind = types.get(STATUS[error.code], "invalid_request_error")
    return Problem(message, kind, error.param, error.code)


def _advice(error: GatewayError) -> dict[str, str]:
    """The SDKs retry every 429 and 5xx, unless told when to or not to."""
    status = STATUS[error.code]
    if status == 401:
        return {"www-authenticate": "Bearer"}
    if error.retry_seconds is None and (status != 429 or error.code is Code.INSUFFICIENT_QUOTA):
        return _GIVE_UP if status == 429 or status >= 500 else {}
    seconds = math.ceil(max(error.retry_seconds or 0, 1))
    if seconds > _MAX_RETRY_SECONDS and error.code in _EXACT_WAITS:
        return {"retry-after": str(seconds)} | _GIVE_UP
    return {"retry-after": str(min(seconds, _MAX_RETRY_SECONDS))}


def record_refusal(events: EventBus, scope: Scope, error: GatewayError, model: str = "") -> None:
    """Publish a request that never reached the runtime, which publishes all the others.

    `model` labels a metric, so it is a configured name, never the client's text.
    """
    client = scope.get("gearshift.client")
    events.publish(
        Served(
            id=request_id(scope),
            trace_id=trace_id(dict(scope["headers"])),
            model=model,
            outcome=error.code,
            client=client.name if client else "",
        )
    )
