"""The kit's `run` command. It needs only the standard library and psutil."""

import argparse
import fcntl
import json
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Sequence
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from gpu_kit import report
from gpu_kit.results import Result, State
from gpu_kit.runner import Runner, Stage, outstanding
from gpu_kit.stages import STAGES, command
from gpu_kit.workspace import Mode, Workspace

# Stopping and packing the logs must fit in what is left of ten minutes.
_BUDGET_SECONDS = 570


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="run",
        description="Prove Gearshift on this machine's first GPU. Run it again to carry on.",
        epilog=f"Exits with 0 if all passed, {os.EX_TEMPFAIL} if stages remain, and otherwise 1.",
    )
    add = parser.add_argument
    add("stages", nargs="*", help="only these, such as 'settings-*', and what they need")
    add("--budget", type=float, default=_BUDGET_SECONDS, help="seconds until it stops")
    add("--work", type=Path, default=Path(tempfile.gettempdir(), "gearshift-gpu-kit"))
    add("--out", type=Path, help="the folder for the report; by default the work folder")
    add("--again", action="store_true", help="repeat the stages named, or else those that failed")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="compilers at once")
    add("--mode", type=Mode, choices=list(Mode), default=Mode.GPU)
    options = parser.parse_args()
    for pattern in options.stages:
        if not _named([pattern]):
            parser.error(f"no stage is {pattern}; choose from {', '.join(s.name for s in STAGES)}")

    kit = Path(__file__).resolve().parents[2]
    workspace = Workspace(kit, options.work.resolve(), options.mode, options.jobs)
    _open(workspace)
    stages = with_prerequisites(_named(options.stages or ["*"]))
    for name, result in _results(workspace).items():
        asked = name in _named(options.stages) if options.stages else result.state is State.FAILED
        if result.state is State.BLOCKED or (options.again and asked):
            result.path.unlink(missing_ok=True)

    out = options.out or workspace.root
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        Runner(workspace, stages, partial(command, workspace)).run(
            options.budget, lambda: report.write(workspace, _results(workspace), out)
        )
    except KeyboardInterrupt:
        print("Interrupted.")
    report.pack_logs(workspace, out)
    results = _results(workspace)
    print(f"{report.verdict(results)} The report is {out / 'report.md'}")
    chosen = {stage.name: results[stage.name] for stage in stages}
    if outstanding(chosen):
        return os.EX_TEMPFAIL
    return int(any(result.state is not State.PASSED for result in chosen.values()))


def with_prerequisites(names: set[str]) -> list[Stage]:
    wanted = set(names)
    for stage in reversed(STAGES):
        if stage.name in wanted:
            wanted |= {*stage.needs, *stage.after}
    return [stage for stage in STAGES if stage.name in wanted]


def _named(patterns: Sequence[str]) -> set[str]:
    return {stage.name for stage in STAGES for pattern in patterns if fnmatch(stage.name, pattern)}


def _results(workspace: Workspace) -> dict[str, Result]:
    return {stage.name: Result.load(workspace.results, stage.name) for stage in STAGES}


def _open(workspace: Workspace) -> None:
    """A newer kit is set up again, and keeps the builds, weights and results of the last."""
    workspace.root.mkdir(parents=True, exist_ok=True)
    try:  # The lock lasts until this process ends.
        fcntl.flock(os.open(workspace.root, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        sys.exit(f"Another run is using {workspace.root}. Wait for it, or name another --work.")
    record = workspace.root / "run.json"
    current = {"mode": workspace.mode, "packed": workspace.manifest["packed"]}
    earlier = json.loads(record.read_text()) if record.exists() else {}
    if earlier.get("mode", workspace.mode) != workspace.mode:
        sys.exit(f"{workspace.root} holds a run in mode {earlier['mode']}. Name another --work.")
    if earlier != current:
        Result.load(workspace.results, "setup").path.unlink(missing_ok=True)
        shutil.copytree(workspace.kit / "source", workspace.source, dirs_exist_ok=True)
        record.write_text(json.dumps(current))


if __name__ == "__main__":
    sys.exit(main())
