"""The one report: what passed, what was measured, and what was a stand-in or did not run."""

import json
import tarfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from gpu_kit.results import Result, State
from gpu_kit.workspace import Mode, Workspace

_HEADLINES = {
    Mode.GPU: "This ran on a real GPU. All weights are random, so no answer's sense is tested.",
    Mode.REHEARSAL: (
        "**This is a rehearsal without a GPU.** No CUDA kernel ran, and its speeds and memory "
        "figures say nothing about a GPU."
    ),
}
_LOG_SUFFIXES = (".log", ".xml", ".yaml")


def verdict(results: Mapping[str, Result]) -> str:
    counts = Counter(result.state for result in results.values())
    parts = ", ".join(f"{counts[state]} {state}" for state in State if counts[state])
    return f"Of {len(results)} stages: {parts}."


def render(mode: Mode, revision: str, results: Mapping[str, Result]) -> str:
    summary = [
        [name, result.state, f"{result.seconds:.0f}", _evidence(result)]
        for name, result in results.items()
    ]
    blocks = [
        "# GPU kit report",
        _HEADLINES[Mode.GPU if mode is Mode.GPU else Mode.REHEARSAL],
        f"Gearshift {revision}, in mode `{mode}`. {verdict(results)}",
        _table([["Stage", "Result", "Seconds", "Evidence"], *summary]),
    ]
    for name, result in results.items():
        if result.state is not State.WAITING:
            blocks += [f"## {name}: {result.state}", *_details(result)]
    return "\n\n".join(blocks) + "\n"


def write(workspace: Workspace, results: Mapping[str, Result], out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    (out / "report.md").write_text(render(workspace.mode, workspace.manifest["revision"], results))
    stages = {name: result.document() for name, result in results.items()}
    document = {"mode": workspace.mode, **workspace.manifest, "stages": stages}
    (out / "report.json").write_text(json.dumps(document, indent=1))


def pack_logs(workspace: Workspace, out: Path) -> None:
    with tarfile.open(out / "logs.tar.gz", "w:gz") as archive:
        for path in sorted(workspace.logs.rglob("*")):
            if path.suffix in _LOG_SUFFIXES:
                archive.add(path, path.relative_to(workspace.root))


def _evidence(result: Result) -> str:
    if result.state in (State.WAITING, State.BLOCKED):
        return "none"
    basis = "with stand-ins" if result.stand_ins else "real"
    return f"{basis}, in part skipped" if result.skipped else basis


def _details(result: Result) -> Iterator[str]:
    items = [
        *(f"{'Holds' if ok else '**Does not hold**'}: {c}" for c, ok in result.checks.items()),
        *result.notes,
        *(f"**Stand-in:** {text}" for text in result.stand_ins),
        *(f"**Skipped:** {text}" for text in result.skipped),
    ]
    if items:
        yield "\n".join(f"- {item}" for item in items)
    if result.rows:
        yield _table(result.rows)
    if result.error:
        yield f"```\n{result.error}\n```"


def _table(rows: Sequence[Sequence[str]]) -> str:
    heading, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in [heading, ["---"] * len(heading), *body])
