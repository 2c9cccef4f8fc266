"""The errors of engines. Each message is for the user: it names the cause and the next step."""

from engines.redaction import redacted


class EngineError(Exception):
    @property
    def for_log(self) -> str:
        """What may be logged, and shown to anyone but the client whose request it concerns."""
        return str(self)


class Unavailable(EngineError):
    """The engine is not installed, is too old, or cannot run on this machine."""


class BadSpec(EngineError):
    """A variant's settings make no sense for its engine."""


class BadWeights(EngineError):
    """Weights are missing, gated, damaged or of the wrong format."""


class StartFailed(EngineError):
    """The engine did not become ready."""


class OutOfMemory(StartFailed):
    """The engine ran out of memory as it started. Smaller settings may work."""


class Unexplained(StartFailed):
    """The engine exited with a failure, and printed no error."""


class Refused(EngineError):
    """The request is at fault, and the engine is healthy. The message may quote the request."""

    @property
    def for_log(self) -> str:
        return redacted("The engine refused a request", str(self))


class ContextOverflow(Refused):
    def __init__(
        self, message: str, prompt_tokens: int | None = None, context: int | None = None
    ) -> None:
        super().__init__(message)
        self.prompt_tokens = prompt_tokens
        self.context = context


class Unenforceable(Refused):
    """This engine cannot do what is asked, such as hold to a constraint. Another may."""


class Fault(EngineError):
    """The engine failed a request. The message may quote the request or its answer."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def for_log(self) -> str:
        summary = f"answered {self.status:d}" if self.status else "failed a request"
        return redacted(f"The engine {summary}", str(self))


class Outage(Fault):
    """The engine died, stalled or is out of reach. The message quotes nothing that it said."""

    @property
    def for_log(self) -> str:
        return str(self)


class Shortage(Outage):
    """The gateway lacks the files or the memory to reach an engine, which is not to blame."""
