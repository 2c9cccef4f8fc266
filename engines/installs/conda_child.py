"""Fills a folder with conda-forge packages. Run as a script: `conda_child.py FOLDER SPEC...`.

It is a process of its own because rattler's threads can crash an interpreter that is shutting
down, and because solving takes hundreds of megabytes that a gateway would never give back.
"""

import asyncio
import os
import sys
from pathlib import Path

from rattler import Client, Config, Gateway, InstallerReporter, VirtualPackage, install, solve
from rattler.exceptions import SolverError


class _Reporter(InstallerReporter):
    def __init__(self, sizes: dict[str, int]) -> None:
        self._names = list(sizes)
        self._sizes = list(sizes.values())
        self._counted = [0] * len(sizes)

    def on_populate_cache_start(self, operation: int, package_name: str) -> int:
        return self._names.index(package_name)

    def on_download_start(self, cache_entry: int) -> int:
        return cache_entry

    def on_download_progress(self, download_idx: int, progress: int, total: int | None) -> None:
        self._count(download_idx, progress)

    def on_populate_cache_complete(self, cache_entry: int) -> None:
        self._count(cache_entry, self._sizes[cache_entry])

    def _count(self, package: int, done_bytes: int) -> None:
        if (further := done_bytes - self._counted[package]) > 0:
            self._counted[package] = done_bytes
            _tell(f"@bytes {further}")


def _tell(line: str) -> None:
    os.write(1, f"{line}\n".encode())  # one write, since rattler calls from several threads


async def _fill(folder: str, specs: list[str]) -> None:
    client = Client.from_config(Config.load_from_default_locations("gearshift"))
    records = await solve(
        ["conda-forge"],
        specs,
        gateway=Gateway(Path(os.environ["RATTLER_CACHE_DIR"], "repodata"), client=client),
        virtual_packages=VirtualPackage.detect(),
    )
    sizes = {record.name.normalized: record.size or 0 for record in records}
    _tell(f"@total {sum(sizes.values())}")
    reporter = _Reporter(sizes)  # type: ignore[abstract]  # the other hooks do nothing by default
    await install(records, folder, client=client, show_progress=False, reporter=reporter)


if __name__ == "__main__":
    try:
        asyncio.run(_fill(sys.argv[1], sys.argv[2:]))
    except Exception as error:
        if isinstance(error, SolverError):
            _tell("@unsolvable")
        _tell(str(error))
        os._exit(1)
    os._exit(0)
