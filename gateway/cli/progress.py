"""Progress for a person who is watching: bars on a terminal, and plain lines anywhere else."""

import atexit
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console
from rich.table import Column
from rich.text import Text

from engines.progress import Progress
from engines.sizing import format_bytes

# Often enough that a log does not look hung, and seldom enough that it stays readable.
LINE_SECONDS = 10.0


class Bars(Progress):
    def __init__(self, console: Console) -> None:
        self._console = console
        self._lock = threading.Lock()
        self._bars = bars.Progress(
            bars.SpinnerColumn(),
            bars.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
            bars.BarColumn(bar_width=20),
            _AmountColumn(table_column=Column(no_wrap=True)),
            console=console,
            transient=True,
            refresh_per_second=5,
            redirect_stdout=False,
        )
        # At exit, a daemon thread is cut off inside its step, with the display still live.
        atexit.register(self._bars.live.stop)

    def say(self, message: str) -> None:
        self._console.print(Text(message), soft_wrap=True)

    @contextmanager
    def step(self, title: str, total_bytes: int | None = None) -> Iterator[Callable[[int], None]]:
        began = time.monotonic()
        show = self._bar if self._console.is_interactive else self._lines
        with show(title, total_bytes) as advance:
            yield advance
        if (seconds := time.monotonic() - began) >= 1:
            self.say(f"{title}: done in {_duration(seconds)}")

    @contextmanager
    def count(self, total: int) -> Iterator[Callable[[str, int], None]]:
        """One bar over `total` items. Yields a function that takes a title and the items done."""
        if self._console.is_interactive:
            with self._task("", total, items=True) as task:
                yield lambda title, items: self._bars.update(task, description=title, advance=items)
            return
        done = 0

        def advance(title: str, items: int) -> None:
            nonlocal done
            done += items
            if not items:
                self.say(f"{title} ({done} of {total})")

        yield advance

    @contextmanager
    def _bar(self, title: str, total_bytes: int | None) -> Iterator[Callable[[int], None]]:
        with self._task(title, total_bytes, items=False) as task:
            yield lambda count: self._bars.advance(task, count)

    @contextmanager
    def _task(self, title: str, total: int | None, *, items: bool) -> Iterator[bars.TaskID]:
        """The display is live only while there is a step, so that it never hides a prompt."""
        with self._lock:
            task = self._bars.add_task(title, total=total, items=items)
            self._bars.start()
            self._console.show_cursor()  # or a signal would leave the shell without one
        try:
            yield task
        finally:
            with self._lock:
                self._bars.remove_task(task)
                if not self._bars.task_ids:
                    self._bars.stop()

    @contextmanager
    def _lines(self, title: str, total_bytes: int | None) -> Iterator[Callable[[int], None]]:
        self.say(f"{title} ({format_bytes(total_bytes)})" if total_bytes else title)
        done_bytes, said_at = 0, time.monotonic()

        def advance(count: int) -> None:
            nonlocal done_bytes, said_at
            done_bytes += count
            if total_bytes and time.monotonic() - said_at >= LINE_SECONDS:
                said_at = time.monotonic()
                self.say(f"{title}: {min(done_bytes / total_bytes, 1):.0%}")

        yield advance


class _AmountColumn(bars.ProgressColumn):
    def render(self, task: bars.Task) -> Text:
        if not task.total:
            return Text(_duration(task.elapsed or 0), "dim")
        amount: Callable[[int], str] = str if task.fields["items"] else format_bytes
        done = amount(int(min(task.completed, task.total)))
        left = f", {_duration(task.time_remaining)} left" if task.time_remaining else ""
        return Text(f"{done} of {amount(int(task.total))}{left}", "dim")


def _duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"
