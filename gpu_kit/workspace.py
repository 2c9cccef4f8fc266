"""Where one run of the kit keeps its work, and the environment that its stages start in."""

import json
import os
import shutil
import sys
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

VARIABLE = "GPU_KIT_WORKSPACE"


class Mode(StrEnum):
    GPU = "gpu"
    REHEARSAL = "rehearsal"
    """Stand-ins take the place of the card, and everything is compiled."""
    QUICK = "quick-rehearsal"
    """The same, with the cheapest compilation that still checks headers and links."""


@dataclass(frozen=True)
class Workspace:
    kit: Path
    """What was carried. It is only read, since it may be replaced between calls."""
    root: Path
    mode: Mode
    jobs: int

    @classmethod
    def inherited(cls) -> "Workspace":
        kit, root, mode, jobs = json.loads(os.environ[VARIABLE])
        return cls(Path(kit), Path(root), Mode(mode), jobs)

    @property
    def rehearsing(self) -> bool:
        return self.mode is not Mode.GPU

    @property
    def manifest(self) -> dict[str, str]:
        entries: dict[str, str] = json.loads((self.kit / "manifest.json").read_text())
        return entries

    @property
    def source(self) -> Path:
        """A copy of the kit's code and the tests, where stages run."""
        return self.root / "source"

    @property
    def cache(self) -> Path:
        return self.root / "cache"

    @property
    def llamacpp_source(self) -> Path:
        return self.cache / self.manifest["llamacpp_source"]

    @property
    def cuda(self) -> Path:
        """Links to the headers and libraries that the machine's CUDA toolkit lacks."""
        return self.root / "cuda"

    @property
    def card(self) -> Path:
        """The stand-in NVML of a rehearsal."""
        return self.root / "card"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def results(self) -> Path:
        return self.root / "results"

    @property
    def weights(self) -> Path:
        return self.root / "weights"

    def python(self, environment: str) -> Path:
        """The interpreter of "gateway" or "engines", which the first stage makes."""
        return self.root / environment / "bin" / "python"

    def scratch(self, name: str) -> Path:
        """An empty folder. The logs that are written in it go back with the report."""
        folder = self.logs / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        return folder

    def environment(self) -> dict[str, str]:
        variables = {
            name: value
            for name, value in os.environ.items()
            if name not in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
        }
        searched = {
            "PATH": [Path(sys.executable).parent],
            "CPATH": [self.cuda / "include"],
            "LIBRARY_PATH": [self.cuda / "lib"],
            "CMAKE_PREFIX_PATH": [self.cuda],
            "LD_LIBRARY_PATH": [self.cuda / "lib", *([self.card] if self.rehearsing else [])],
        }
        for name, folders in searched.items():
            variables[name] = os.pathsep.join(filter(None, [*map(str, folders), os.getenv(name)]))
        return variables | {
            VARIABLE: json.dumps([str(self.kit), str(self.root), self.mode, self.jobs]),
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            "CUDA_VISIBLE_DEVICES": os.getenv("CUDA_VISIBLE_DEVICES", "0").partition(",")[0],
            "GEARSHIFT_CACHE_DIR": str(self.cache),
            "GEARSHIFT_DEV_CACHE": str(self.root),
            "GEARSHIFT_REDACT": "off",  # Its prompts are its own, and its logs must explain.
            "GEARSHIFT_STATE_DIR": str(self.root / "state"),
            "HF_HUB_OFFLINE": "1",
            "PYTHONUNBUFFERED": "1",
            "TORCH_EXTENSIONS_DIR": str(self.root / "extensions"),
            "TRITON_CACHE_DIR": str(self.root / "triton"),
        }
