"""Which vLLM a program is, read from package metadata: running it takes many seconds."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from engines import cards
from engines.command_line import fingerprint
from engines.errors import Unavailable
from engines.installs import packages
from engines.installs import vllm as installs
from engines.installs.packages import numbers


@dataclass(frozen=True)
class Release:
    program: Path
    version: str | None
    """`None` for a program outside any Python environment, such as a wrapper script."""

    @classmethod
    def find(cls, executable: str | None) -> Self:
        program = installs.find(executable)
        if program is None:
            problem = f"The `executable` {executable} is not a program. " if executable else ""
            raise Unavailable(
                f"{problem or 'vLLM is not installed. '}Run `gearshift install vllm`, or name "
                "your own `vllm` program as the variant's `executable`."
            )
        version = (release := cls.at(program)).version
        # A build from a checkout without tags calls itself 0.1.dev, however new it is.
        if version and "dev" not in version and numbers(version) < numbers(installs.OLDEST):
            raise Unavailable(
                f"{program} is vLLM {version}, which is too old: Gearshift needs "
                f"{installs.OLDEST} or later. Upgrade it, or run "
                "`gearshift install vllm`."
            )
        return release

    @classmethod
    def at(cls, program: Path) -> Self:
        return cls(program, packages.version_in(program.resolve().parent.parent, installs.NAME))

    @property
    def identity(self) -> str:
        return self.version or fingerprint(self.program)

    @property
    def prefix(self) -> Path:
        return self.program.resolve().parent.parent

    @property
    def oldest_card(self) -> cards.Capability:
        if installs.is_official(self.program):
            return installs.OLDEST_CARD
        torch = numbers(packages.version_in(self.prefix, "torch") or "")
        oldest = cards.oldest_for_torch(packages.torch_cuda(self.prefix), torch)
        # No release has had kernels for Pascal, but a build from source can be made to.
        is_release = self.version and "dev" not in self.version
        return max(oldest, cards.VOLTA) if is_release else oldest

    @property
    def is_cpu_build(self) -> bool:
        return "cpu" in (self.version or "")
