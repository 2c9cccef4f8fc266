"""Prints a report whose long lines wrap under their own beginning."""

from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

_MARGIN = " ✓!✗"


def print_lines(lines: Iterable[Text]) -> None:
    """Into a pipe nothing wraps, so that each line can be found with grep."""
    console = Console(soft_wrap=True)
    for line in lines:
        if not console.is_terminal or line.cell_len <= console.width:
            console.print(line)
            continue
        indent = len(line) - len(line.plain.lstrip(_MARGIN))
        margin = line[:indent]
        for part in line[indent:].wrap(console, max(20, console.width - indent)):
            part.rstrip()
            console.print(margin + part)
            margin = Text(" " * indent)
