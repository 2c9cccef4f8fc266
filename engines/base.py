"""The contract that every engine meets.

An `Engine` is a stateless adapter. The gateway takes a variant through its methods in order:
`validate`, `inspect`, `probe`, `fit`, `prepare`, `start`. The last gives an `Instance`, which
serves requests until it is stopped or dies.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from engines.errors import Refused, Unavailable
from engines.fit import Budget, Device, Fit, NoFit
from engines.messages import (
    Delta,
    Embeddings,
    EngineMetrics,
    Finish,
    Generation,
    Ranking,
    Tokenization,
    Tokens,
)
from engines.model_info import Format, ModelInfo
from engines.progress import Progress
from engines.spec import Feature, Spec, Task

if TYPE_CHECKING:  # The worker imports this module, and has no use for the cache folder.
    from engines.saved_prompts import SavedPrompts

_HELLO = Generation("chat", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1})


@dataclass(frozen=True, kw_only=True)
class Traits:
    """Facts about an engine that are the same for every variant."""

    formats: frozenset[Format] = frozenset()
    """The weights that `gearshift serve WEIGHTS` offers to it."""
    required: frozenset[str] = frozenset()
    optional: frozenset[str] = frozenset()
    """With `required`, the fields of `Spec` that it honours, beyond those that all engines do."""
    speed: Mapping[int, float] = field(default_factory=dict)
    """Total tokens a second by concurrency, for an 8B model at 4 bits on an RTX 4090.

    A prior, good for ranking engines until they are measured. Empty if nothing is known.
    """
    prompt_speed: float | None = None
    """Prompt tokens a second, likewise."""
    start_seconds: float = 10.0
    external: bool = False
    """It runs already, perhaps on another machine: starting it only connects."""
    splits: bool = False
    """Given several GPUs unasked, it can spread over them when one is too small."""
    spans_nodes: bool = False
    """It can run on the GPUs of several nodes, and then asks Ray for them itself."""


@dataclass(frozen=True, kw_only=True)
class Files:
    """A variant's weights, on this machine and in the form that its engine reads."""

    weights: Path | None = None
    draft: Path | None = None
    mmproj: Path | None = None
    lora: Mapping[str, Path] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Launch:
    spec: Spec
    info: ModelInfo | None
    fit: Fit
    files: Files
    log_file: Path
    timeout_seconds: float = 600.0
    withheld: frozenset[str] = frozenset()
    """Environment variables of the gateway that hold its secrets."""
    saved_prompts: "SavedPrompts | None" = None
    """Where its prompt cache may wait between runs. An engine that can restores it as it starts."""


@dataclass(frozen=True, kw_only=True)
class Loaded:
    """What a started engine reports of itself, where that can differ from its `Fit`."""

    buffers: Mapping[str, int] = field(default_factory=dict)
    """Bytes that it says it allocated, by device name. A driver's own share is not among them."""
    kv_bytes: int | None = None
    spilled_bytes: int | None = None
    context: int | None = None
    build: str | None = None
    """What `Engine.describe` says of the install that it was started from."""
    warnings: tuple[str, ...] = ()
    """Ways in which it runs worse than planned, such as having found no GPU."""


class Instance(ABC):
    """A running engine. Requests raise `Refused` if they are at fault, and `Fault` if it is."""

    loaded: Loaded = Loaded()
    pid: int | None = None
    can_sleep: bool = False

    @abstractmethod
    def generate(self, request: Generation) -> AsyncGenerator[Delta | Finish, None]:
        """Stream one answer, ending with one `Finish`. Closing the generator cancels the work."""

    async def embed(self, inputs: Sequence[str | list[int]]) -> Embeddings:
        raise Refused("This engine does not make embeddings.")

    async def rerank(self, query: str, documents: Sequence[str]) -> Ranking:
        raise Refused("This engine does not rerank.")

    async def try_out(self, task: Task, request: Generation = _HELLO) -> None:
        """Raise `Fault` unless it answers a tiny request. A refusal counts as an answer."""
        with suppress(Refused):
            match task:
                case Task.EMBEDDING:
                    await self.embed(["Hi"])
                case Task.RERANK:
                    await self.rerank("Hi", ["Hi"])
                case Task.CHAT:
                    async with aclosing(self.generate(request)) as events:
                        async for _ in events:
                            pass

    async def count_tokens(self, request: Generation) -> int | None:
        """The length of the prompt with its template applied, or `None` if it cannot say."""
        return None

    async def tokenize(self, asked: Tokenization) -> Tokens | None:
        """`None` if it cannot say."""
        return None

    async def detokenize(self, ids: list[int]) -> str | None:
        """`None` if it cannot say."""
        return None

    async def render(self, request: Generation) -> str | None:
        """A chat's prompt with its template applied, or `None` if it cannot say."""
        return None

    async def control_tokens(self) -> list[str]:
        """The texts that its tokenizer would take for markup, wherever they stand in a prompt."""
        return []

    async def metrics(self) -> EngineMetrics | None:
        """The engine's own load figures, if it has any. Asking never wakes it, and never raises."""
        return None

    async def answers(self) -> bool:
        """False if it is deaf to a question that takes no work. Raises only `Shortage`."""
        return True

    @property
    def saves_prompts(self) -> bool:
        """True if `save_prompts` is expected to keep its prompt cache for its next run."""
        return False

    async def save_prompts(self) -> None:  # noqa: B027 (optional)
        """Only when idle, and just before `stop`. Takes a bounded time, and never raises."""

    async def sleep(self) -> None:
        """Give back most device memory and stay alive. Only when idle, and if `can_sleep`."""
        raise NotImplementedError

    async def wake(self) -> None:
        raise NotImplementedError

    @abstractmethod
    async def wait(self) -> str:
        """Return when it has died or become unreachable, with the cause.

        The cause is logged, so it quotes no request.
        """

    @abstractmethod
    async def stop(self) -> None:
        """End it and all its children. Safe to call twice, and after it has died."""


class Engine(ABC):
    """An adapter: it states what its engine supports, and translates that engine's quirks."""

    name: ClassVar[str]
    traits: ClassVar[Traits]

    def validate(self, spec: Spec) -> None:  # noqa: B027 (optional)
        """Raise `BadSpec` for a value that this engine cannot take. Does no I/O."""

    def inspect(self, spec: Spec) -> ModelInfo | None:
        """Read the headers of the weights as this engine will load them. Blocks.

        Downloads no weights and needs no engine installed. Raises `BadWeights`.
        """
        return None

    def probe(self, spec: Spec) -> str:
        """Return a version that identifies this install of the engine, or raise `Unavailable`.

        Blocks, briefly. An engine that `prepare` would install counts as available.
        """
        return ""

    def describe(self, spec: Spec) -> str | None:
        """A readable name for the install, if `probe`'s is not one. Blocks, briefly."""
        return None

    def advice(self, spec: Spec) -> list[str]:
        """What would make this install of the engine work better. Blocks, briefly."""
        return []

    def device_problem(self, spec: Spec, device: Device) -> str | None:
        """Why the build that `probe` found cannot run on this device. Pure and quick."""
        return None

    @abstractmethod
    def features(self, spec: Spec, info: ModelInfo | None) -> frozenset[Feature]: ...

    @abstractmethod
    def fit(self, spec: Spec, info: ModelInfo | None, budget: Budget) -> Fit | NoFit:
        """The best settings within the budget. Pure and quick: the scheduler asks often."""

    def prepare(self, spec: Spec, progress: Progress) -> Files:
        """Download, convert and install what is missing. Blocks; quick and offline once done."""
        return Files()

    @abstractmethod
    async def start(self, launch: Launch) -> Instance:
        """Return once it is ready, or raise `StartFailed`. Failed or cancelled, leaves nothing."""

    def tune(self, spec: Spec, progress: Progress) -> None:  # noqa: B027 (optional)
        """Make a faster install than the one that has just started, if it can. Blocks for long."""

    def install(self, progress: Progress, *, native: bool = False, upgrade: bool = False) -> str:
        """Put the engine in an environment of its own, and say what was installed. Blocks.

        With `upgrade`, it is the newest release that can be had. The one before it is kept.
        """
        raise Unavailable(f"There is nothing to install for the engine `{self.name}`.")
