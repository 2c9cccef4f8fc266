"""The messages that are not already part of the `Instance` contract."""

from typing import Generic, Literal, Self, TypeAlias, TypeVar, cast

from msgspec import Struct

from engines.errors import (
    ContextOverflow,
    EngineError,
    Fault,
    Outage,
    Refused,
    Shortage,
    Unenforceable,
)
from engines.messages import Delta, Finish

T = TypeVar("T")

EmbedInputs: TypeAlias = list[str | list[int]]


class RerankInputs(Struct, frozen=True):
    query: str
    documents: list[str]


class Failure(Struct, frozen=True, tag=True):
    kind: Literal["overflow", "unenforceable", "refused", "shortage", "outage", "fault"]
    message: str
    prompt_tokens: int | None = None
    context: int | None = None
    status: int | None = None

    @classmethod
    def of(cls, error: EngineError) -> Self:
        match error:
            case ContextOverflow():
                return cls("overflow", str(error), error.prompt_tokens, error.context)
            case Unenforceable():
                return cls("unenforceable", str(error))
            case Refused():
                return cls("refused", str(error))
            case Shortage():
                return cls("shortage", str(error))
            case Outage():
                return cls("outage", str(error))
        return cls("fault", str(error), status=error.status if isinstance(error, Fault) else None)

    def as_error(self) -> EngineError:
        match self.kind:
            case "overflow":
                return ContextOverflow(self.message, self.prompt_tokens, self.context)
            case "unenforceable":
                return Unenforceable(self.message)
            case "refused":
                return Refused(self.message)
            case "shortage":
                return Shortage(self.message)
            case "outage":
                return Outage(self.message)
        return Fault(self.message, self.status)


class Result(Struct, Generic[T], frozen=True):
    value: T | None = None
    failure: Failure | None = None

    def unwrap(self) -> T:
        if self.failure:
            raise self.failure.as_error()
        return cast(T, self.value)


Event: TypeAlias = Delta | Finish | Failure
