"""The errors that a client can be given, and the hint that follows an unknown name."""

from collections.abc import Iterable
from difflib import get_close_matches
from enum import StrEnum

_LONGEST_NAME = 200  # comparing is quadratic, and a client may send megabytes
_MOST_CHOICES = 50  # a library may have hundreds


class Code(StrEnum):
    INVALID_REQUEST = "invalid_request"
    CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
    INVALID_API_KEY = "invalid_api_key"
    FORBIDDEN = "forbidden"
    MODEL_NOT_FOUND = "model_not_found"
    NOT_FOUND = "not_found"
    METHOD_NOT_ALLOWED = "method_not_allowed"
    REQUEST_TIMEOUT = "request_timeout"
    REQUEST_TOO_LARGE = "request_too_large"
    QUEUE_FULL = "queue_full"
    RATE_LIMIT_EXCEEDED = "rate_limit_exceeded"
    INSUFFICIENT_QUOTA = "insufficient_quota"
    INTERNAL_ERROR = "internal_error"
    QUEUE_TIMEOUT = "queue_timeout"
    INSUFFICIENT_MEMORY = "insufficient_memory"
    ENGINE_UNAVAILABLE = "engine_unavailable"


class GatewayError(Exception):
    """`message` names the cause and the next step; `param` is the request field at fault.

    Without `retry_seconds`, trying again is not expected to help. The message may quote the
    request, so only its client sees it; the log gets `for_log`.
    """

    def __init__(
        self,
        code: Code,
        message: str,
        *,
        param: str | None = None,
        retry_seconds: float | None = None,
        for_log: str = "",
    ) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.param = param
        self.retry_seconds = retry_seconds
        self.for_log = for_log

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.code, self.message), vars(self)


def drop_tracebacks(error: BaseException | None) -> None:
    """Their frames hold the request's body, and the error too: a loop that outlasts the request.

    The collector counts objects and not bytes, so it would let gigabytes of bodies pile up.
    """
    if error and error.__traceback__:
        error.__traceback__ = None
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for other in (error.__context__, *members):
            drop_tracebacks(other)


def suggest(name: str, known: Iterable[str]) -> str:
    """Either "did you mean `slots`?" or, if nothing is close, the choices."""
    choices = {choice.lower(): choice for choice in known}
    if close := get_close_matches(name[:_LONGEST_NAME].lower(), choices, n=1):
        return f"did you mean `{choices[close[0]]}`?"
    listed = ", ".join(list(choices.values())[:_MOST_CHOICES])
    if (others := len(choices) - _MOST_CHOICES) > 0:
        listed += f" and {others} more"
    return f"the choices are {listed}." if choices else "there are none."
