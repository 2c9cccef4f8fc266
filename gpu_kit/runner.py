"""Runs stages side by side within a time budget, and carries on from them at the next call."""

import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

import psutil

from gpu_kit.results import Result, State
from gpu_kit.workspace import Workspace

_POLL_SECONDS = 0.5
_GRACE_SECONDS = 5
_LOG_LINES = 25
_LINE_CHARACTERS = 300
_ENDED = (State.PASSED, State.FAILED, State.BLOCKED)


class Lane(Enum):
    """A lane runs one stage at a time."""

    BUILD = auto()
    """It takes every core, at a low priority."""
    GPU = auto()
    """It has the card to itself, so that memory readings are its own."""
    HOST = auto()


@dataclass(frozen=True)
class Stage:
    name: str
    lane: Lane
    entry: str
    """`module.function` in this package. It takes the workspace, its result and `args`."""
    args: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    """Stages that must have passed."""
    after: tuple[str, ...] = ()
    """Stages that must have ended, however they did."""
    environment: str | None = "gateway"
    """Whose Python runs it. `None` is the machine's own."""
    timed: bool = False
    """True if builds must be suspended while it runs."""
    limit_seconds: float | None = 300
    """A stage that hangs must not use up the time on the machine."""


@dataclass
class _Running:
    stage: Stage
    process: psutil.Popen
    began: float = field(default_factory=time.monotonic)
    seen: set[psutil.Process] = field(default_factory=set)
    suspended: bool = False

    def family(self) -> list[psutil.Process]:
        """Its living processes, with those that have since lost their parent."""
        with suppress(psutil.NoSuchProcess):
            self.seen |= {self.process, *self.process.children(recursive=True)}
        self.seen = set(filter(_is_alive, self.seen))
        return list(self.seen)

    def each(self, action: Callable[[psutil.Process], None]) -> None:
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                action(process)

    def end(self) -> None:
        self.each(psutil.Process.terminate)
        self.each(psutil.Process.resume)
        deadline = time.monotonic() + _GRACE_SECONDS
        while self.family() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        self.each(psutil.Process.kill)
        self.process.wait()


class Runner:
    """`stages` are in order of value: a free lane takes the first of its own that can start."""

    def __init__(
        self, workspace: Workspace, stages: Sequence[Stage], command: Callable[[Stage], list[str]]
    ) -> None:
        self._workspace = workspace
        self._stages = stages
        self._command = command
        self._running: dict[Lane, _Running] = {}

    def run(self, budget_seconds: float, on_change: Callable[[], None]) -> None:
        deadline = time.monotonic() + budget_seconds
        try:
            self._start_what_can()
            while self._running and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                if self._collect():
                    self._start_what_can()
                    on_change()
                self._suspend_builds_while_timing()
        finally:
            for running in list(self._running.values()):
                self._close(running, State.UNFINISHED)
            on_change()

    def _result(self, name: str) -> Result:
        return Result.load(self._workspace.results, name)

    def _start_what_can(self) -> None:
        for stage in self._stages:
            result = self._result(stage.name)
            if result.state in _ENDED:
                continue
            needs = self._needs(stage)
            states = {name: self._result(name).state for name in (*needs, *stage.after)}
            if lost := [n for n in needs if states[n] in (State.FAILED, State.BLOCKED)]:
                result.state, result.error = State.BLOCKED, f"It needs {lost[0]}."
                result.save()
            elif stage.lane not in self._running and all(s in _ENDED for s in states.values()):
                self._start(stage, result)

    def _needs(self, stage: Stage) -> list[str]:
        """With what those need in turn, which may be running again, as `setup` of a newer kit."""
        needed = (each for each in self._stages if each.name in stage.needs)
        return [*stage.needs, *(name for each in needed for name in self._needs(each))]

    def _start(self, stage: Stage, earlier: Result) -> None:
        Result(earlier.path, State.UNFINISHED, earlier.seconds).save()
        print(f"{stage.name}: started", flush=True)
        self._workspace.logs.mkdir(parents=True, exist_ok=True)
        with self._log(stage).open("a") as log:
            process = psutil.Popen(
                [
                    *(["nice", "-n", "19"] if stage.lane is Lane.BUILD else []),
                    *self._command(stage),
                ],
                cwd=self._workspace.source,
                env=self._workspace.environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._running[stage.lane] = _Running(stage, process)

    def _collect(self) -> bool:
        """True if a stage has ended."""
        before = len(self._running)
        for running in list(self._running.values()):
            running.family()
            code, limit = running.process.poll(), running.stage.limit_seconds
            if code == 0:
                self._close(running, State.PASSED)
            elif code is not None:
                self._close(running, State.FAILED, f"It exited with status {code}.")
            elif limit and time.monotonic() - running.began > limit:
                self._close(running, State.FAILED, f"It was stopped after {limit:g} s.")
        return len(self._running) < before

    def _suspend_builds_while_timing(self) -> None:
        build = self._running.get(Lane.BUILD)
        timing = any(running.stage.timed for running in self._running.values())
        # Suspending is repeated, since a compiler can be born between the listing and the signal.
        if build and (timing or build.suspended):
            build.each(psutil.Process.suspend if timing else psutil.Process.resume)
            build.suspended = timing

    def _close(self, running: _Running, state: State, cause: str = "") -> None:
        stage = running.stage
        running.end()
        del self._running[stage.lane]
        result = self._result(stage.name)
        result.seconds += time.monotonic() - running.began
        broken = state is State.PASSED and not all(result.checks.values())
        result.state = State.FAILED if broken else state
        if cause and not result.error:
            ending = self._log(stage).read_text(errors="replace").splitlines()[-_LOG_LINES:]
            result.error = "\n".join([cause, *(line[-_LINE_CHARACTERS:] for line in ending)])
        result.save()
        print(f"{stage.name}: {result.state} after {result.seconds:.0f} s", flush=True)

    def _log(self, stage: Stage) -> Path:
        return self._workspace.logs / f"{stage.name}.log"


def outstanding(results: Mapping[str, Result]) -> list[str]:
    return [name for name, result in results.items() if result.state not in _ENDED]


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
