"""The errors of engines. Each message is for the user: it names the cause and the next step."""


class EngineError(Exception):
    pass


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
    """The request is at fault, and the engine is healthy."""


class ContextOverflow(Refused):
    def __init__(
        self, message: str, prompt_tokens: int | None = None, context: int | None = None
    ) -> None:
        super().__init__(message)
        self.prompt_tokens = prompt_tokens
        self.context = context


class Fault(EngineError):
    """The engine failed a request: it died, cut the stream, or reported an error of its own."""
