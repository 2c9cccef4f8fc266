"""Tables for a terminal, in which no name is read as markup or as a control code."""

from collections.abc import Iterable

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from gateway.telemetry.logs import printable


def new_table(names: list[str], figures: list[str]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for title in names:
        table.add_column(title, overflow="fold")
    for title in figures:
        table.add_column(title, justify="right", no_wrap=True)
    return table


def cell(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def print_parts(parts: Iterable[RenderableType]) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = 1000  # one row a line, for grep
    for part in parts:
        console.print(part)


def print_notes(notes: Iterable[str], style: str = "") -> None:
    """To standard error, so that a pipe gets only the result."""
    console = Console(stderr=True, soft_wrap=True)
    for note in notes:
        console.print(cell(note, style))
