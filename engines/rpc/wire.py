"""The messages that are not already part of the `Instance` contract."""

from typing import Generic, Literal, Self, TypeAlias, TypeVar, cast

from msgspec import Struct

from engines.errors import ContextOverflow, EngineError, Fault, Refused
from engines.messages import Delta, Finish

T = TypeVar("T")

EmbedInputs: TypeAlias = list[str | list[int]]


class RerankInputs(Struct, frozen=True):
    query: str
    documents: list[str]


class Failure(Struct, frozen=True, tag=True):
    kind: Literal["overflow", "refused", "fault"]
    message: str
    prompt_tokens: int | None = None
    context: int | None = None

    @classmethod
    def of(cls, error: EngineError) -> Self:
        if isinstance(error, ContextOverflow):
            return cls("overflow", str(error), error.prompt_tokens, error.context)
        return cls("refused" if isinstance(error, Refused) else "fault", str(error))

    def as_error(self) -> EngineError:
        if self.kind == "overflow":
            return ContextOverflow(self.message, self.prompt_tokens, self.context)
        return Refused(self.message) if self.kind == "refused" else Fault(self.message)


class Result(Struct, Generic[T], frozen=True):
    value: T | None = None
    failure: Failure | None = None

    def unwrap(self) -> T:
        if self.failure:
            raise self.failure.as_error()
        return cast(T, self.value)


Event: TypeAlias = Delta | Finish | Failure
