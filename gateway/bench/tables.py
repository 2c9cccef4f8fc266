"""The results as a terminal shows them."""

from collections.abc import Iterator

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from engines.sizing import format_bytes
from gateway.bench.results import Measured, Results, verdicts
from gateway.telemetry.wording import printable


def report(results: Results) -> Iterator[RenderableType]:
    for measured in results.variants:
        yield _heading(measured)
        for note in measured.notes:
            yield Text(f"  {printable(note)}", "yellow")
        yield _points(measured) if measured.points else ""
    for verdict in verdicts(results):
        yield Text(verdict, "bold")


def _heading(measured: Measured) -> Text:
    facts = [measured.engine]
    if measured.start_seconds is not None:
        facts.append(f"started in {measured.start_seconds:.1f} s")
    facts += [f"{format_bytes(size)} on {name}" for name, size in measured.memory_bytes.items()]
    return Text.assemble(
        (f"{measured.model} / {measured.variant}", "bold"), f"  {', '.join(facts)}"
    )


def _points(measured: Measured) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for heading in ("Prompt", "At once", "Tokens/s", "Each", "Spread", "First token"):
        table.add_column(heading, justify="right")
    for point in measured.points:
        table.add_row(
            f"{point.prompt_tokens:,}",
            str(point.concurrency),
            f"{point.tokens_per_second:,.1f}",
            f"{point.tokens_per_second / point.concurrency:,.1f}",
            f"{point.spread:.0%}",
            f"{point.first_token_seconds:.2f} s",
        )
    return table
