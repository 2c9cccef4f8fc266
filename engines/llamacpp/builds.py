"""Builds of llama.cpp: which one this machine wants, and which of those installed comes nearest."""

import mmap
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Self, TypeAlias

import msgspec

from engines import cards
from engines.installs import environment

READY_MADE = "llamacpp"
NATIVE = "llamacpp-native"
PROGRAM = "llama-server"
MANIFEST = "build.json"

Version: TypeAlias = tuple[int, int]

# conda-forge has nvcc from CUDA 12.0, which compiles for Maxwell and later. CUDA 13 dropped
# everything before Turing. The newest toolkits are those that llama.cpp's own releases use.
_OLDEST_CUDA, _OLDEST_CARD = (12, 0), (5, 0)
_NEWEST_CUDA_12, _NEWEST_CUDA, _OLDEST_CARD_OF_13 = (12, 9), (13, 1), (7, 5)
# conda-forge's kernels are compressed in a way that drivers before release 550 cannot read.
_OLDEST_CUDA_READY_MADE = (12, 4)
# Of the flags in /proc/cpuinfo, those that a compiler may use. Others change with the kernel.
_INSTRUCTIONS = re.compile(
    r"\b(?:s?sse\d|avx|amx|fma|f16c|bmi|gfni|vaes|asimd|sve|sme|i8mm|bf16|fphp|atomics)\w*"
)
_CONDA_RECORD = re.compile(r"llama\.cpp-(?P<release>[^-]+)-(?:cuda(?P<cuda>\d+)\d_)?")


class GgmlBackend(StrEnum):
    CUDA = "CUDA"
    VULKAN = "Vulkan"
    METAL = "Metal"


@dataclass(frozen=True)
class Machine:
    nvidia: cards.Nvidia | None = None
    amd: bool = False
    instructions: frozenset[str] = frozenset()

    @classmethod
    def detect(cls) -> Self:
        flags = ""
        with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
            flags = next((line for line in lines if line.startswith(("flags", "Features"))), "")
        return cls(cards.nvidia(), cards.has_amd(), frozenset(_INSTRUCTIONS.findall(flags)))

    @property
    def cuda(self) -> Version | None:
        """The newest CUDA toolkit whose output the driver and every card can run."""
        if not self.nvidia or self.nvidia.cuda < _OLDEST_CUDA:
            return None
        if (oldest := self.nvidia.capabilities[0]) < _OLDEST_CARD:
            return None
        return min(
            self.nvidia.cuda, _NEWEST_CUDA if oldest >= _OLDEST_CARD_OF_13 else _NEWEST_CUDA_12
        )

    @property
    def ready_made_cuda(self) -> int | None:
        """The newest major version of CUDA among conda-forge's builds that can run here."""
        return self.cuda[0] if self.cuda and self.cuda >= _OLDEST_CUDA_READY_MADE else None

    @property
    def backends(self) -> frozenset[GgmlBackend]:
        """Vulkan serves the cards that CUDA cannot."""
        wanted = {
            GgmlBackend.CUDA: self.cuda,
            GgmlBackend.VULKAN: self.amd or (self.nvidia and not self.cuda),
            GgmlBackend.METAL: sys.platform == "darwin",
        }
        return frozenset(backend for backend in wanted if wanted[backend])


class Build(msgspec.Struct, frozen=True, kw_only=True):
    """What an installed llama-server was made from, and for. A native one stores this."""

    format: int = 1
    native: bool
    release: str
    """llama.cpp's build number, or for a native build the llama-cpp-python that held its source."""
    backends: frozenset[GgmlBackend] = frozenset()
    cuda: Version | None = None
    capabilities: tuple[Version, ...] = ()
    """The only cards that it has kernels for, if it was compiled for some."""
    instructions: frozenset[str] = frozenset()

    @classmethod
    def read(cls, folder: Path) -> "Build":
        if folder.parent.name == NATIVE:
            try:
                return msgspec.json.decode((folder / MANIFEST).read_bytes(), type=cls)
            except FileNotFoundError:  # Layout 1 of the cache has none, and one release.
                cuda = holds(program_in(folder), b"ggml_cuda_init")
                own = {GgmlBackend.CUDA} if cuda else Machine().backends
                return cls(native=True, release="0.3.38", backends=frozenset(own))
        names = (record.name for record in folder.glob("conda-meta/llama.cpp-*.json"))
        record = _CONDA_RECORD.match(next(names, ""))
        cuda_major = int(record["cuda"] or 0) if record else 0
        backends = {GgmlBackend.VULKAN if sys.platform == "linux" else GgmlBackend.METAL}
        return cls(
            native=False,
            release=record["release"] if record else "",
            backends=frozenset(backends | {GgmlBackend.CUDA} if cuda_major else backends),
            cuda=(cuda_major, 0) if cuda_major else None,
        )

    def runs_on(self, machine: Machine) -> bool:
        if not self.instructions <= machine.instructions:
            return False
        if GgmlBackend.CUDA not in self.backends:
            return True
        if not (machine.nvidia and machine.cuda) or (self.cuda or _OLDEST_CUDA) > machine.cuda:
            return False
        if not self.native:
            return machine.ready_made_cuda is not None
        return not self.capabilities or set(machine.nvidia.capabilities) <= set(self.capabilities)

    def rank(self, machine: Machine) -> tuple[int, bool, bool, int]:
        """A sort key: using the GPUs counts for more than being tuned for the processor."""
        through_vulkan = GgmlBackend.VULKAN in self.backends
        reached = through_vulkan or GgmlBackend.CUDA in self.backends
        vendors = (bool(machine.nvidia) and reached) + (machine.amd and through_vulkan)
        return vendors, GgmlBackend.CUDA in self.backends, self.native, len(self.instructions)

    def __str__(self) -> str:
        names = [
            f"CUDA {self.cuda[0]}" if backend is GgmlBackend.CUDA and self.cuda else backend.value
            for backend in sorted(self.backends)
        ]
        if self.native:
            return f"tuned build {self.release} ({', '.join(['this processor', *names])})"
        return f"conda-forge's build {self.release} ({', '.join(['any processor', *names])})"


def installed(machine: Machine) -> dict[Path, Build]:
    """The builds that can run here, by folder: the best first, then the latest."""
    folders = [*environment.installs(NATIVE), *environment.installs(READY_MADE)]
    builds = [(folder, Build.read(folder)) for folder in folders]
    builds.sort(key=lambda item: item[1].rank(machine), reverse=True)
    return {folder: build for folder, build in builds if build.runs_on(machine)}


def program_in(folder: Path) -> Path:
    return folder / "bin" / PROGRAM


def lacks(program: Path, architecture: str) -> bool:
    """True if this build's table of architectures can be found, and omits this one."""
    folder = program.resolve().parent
    files = [program, *folder.glob("libllama.*"), *folder.parent.glob("lib*/libllama.*")]
    table = next((file for file in files if holds(file, b"starcoder2\0")), None)
    return table is not None and not holds(table, architecture.encode() + b"\0")


def holds(file: Path, text: bytes) -> bool:
    with (
        suppress(OSError, ValueError),
        file.open("rb") as opened,
        mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ) as content,
    ):
        return content.find(text) >= 0
    return False
