"""Which vLLM a program is, read from package metadata: running it takes many seconds."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from engines.command_line import fingerprint
from engines.errors import Unavailable
from engines.installs import vllm as installs

OLDEST = (0, 8, 3)  # The oldest whose flags, metrics and errors the adapter was written for.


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
        prefix = program.resolve().parent.parent
        metadata = next(prefix.glob("lib*/python3*/*-packages/vllm-*.dist-info"), None)
        version = metadata.stem.removeprefix("vllm-") if metadata else None
        # A build from a checkout without tags calls itself 0.1.dev, however new it is.
        numbers = tuple(map(int, re.findall(r"\d+", version or "")[:3]))
        if version and "dev" not in version and numbers < OLDEST:
            raise Unavailable(
                f"{program} is vLLM {version}, which is too old: Gearshift needs "
                f"{'.'.join(map(str, OLDEST))} or later. Upgrade it, or run "
                "`gearshift install vllm`."
            )
        return cls(program, version)

    @property
    def identity(self) -> str:
        return self.version or fingerprint(self.program)

    @property
    def is_cpu_build(self) -> bool:
        return "cpu" in (self.version or "")
