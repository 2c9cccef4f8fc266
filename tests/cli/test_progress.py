import io

import pytest
from rich.console import Console

from gateway.cli import progress
from gateway.cli.progress import Bars


def test_a_pipe_gets_plain_lines_and_few_of_them():
    console = Console(file=io.StringIO(), force_terminal=False)
    with Bars(console).step("Downloading [bold]m.gguf", 500 << 20) as advance:
        for _ in range(500):
            advance(1 << 20)
    first, *rest = console.file.getvalue().splitlines()
    assert first == "Downloading [bold]m.gguf (500 MiB)"
    assert len(rest) < 3


def test_a_long_step_keeps_a_pipe_informed(monkeypatch):
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    console = Console(file=io.StringIO(), force_terminal=False)
    with Bars(console).step("Converting", 100) as advance:
        advance(40)
        advance(70)
    assert console.file.getvalue().splitlines()[1:3] == ["Converting: 40%", "Converting: 100%"]


def test_a_terminal_gets_a_bar_for_each_step_and_is_left_as_it_was():
    console = Console(file=io.StringIO(), force_terminal=True, force_interactive=True, _environ={})
    bars = Bars(console)
    with pytest.raises(KeyboardInterrupt), bars.step("Downloading [x]", 500 << 20) as advance:
        advance(100 << 20)
        with bars.step("Looking up"):
            raise KeyboardInterrupt
    shown = console.file.getvalue()
    assert all(text in shown for text in ("Downloading [x]", "100 MiB of 500 MiB", "Looking up"))
    assert "done" not in shown
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")  # the cursor is visible


@pytest.mark.parametrize("interactive", [False, True])
def test_items_are_counted_as_items(interactive):
    console = Console(
        file=io.StringIO(), force_terminal=interactive, force_interactive=interactive, _environ={}
    )
    bars = Bars(console)
    with bars.count(20) as advance:
        advance("Warming up", 3)
        advance("4 users", 0)
        with bars.step("Starting"):
            pass
    assert "4 users" in console.file.getvalue()
    assert "3 of 20" in console.file.getvalue()
