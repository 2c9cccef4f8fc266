"""What a stage found. It is saved at every change, so a stage that is cut off keeps its figures."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path


class State(StrEnum):
    WAITING = "not run"
    UNFINISHED = "unfinished"
    PASSED = "passed"
    FAILED = "failed"
    BLOCKED = "blocked"


class StageFailed(Exception):
    """A failure whose message says enough, without a traceback."""


@dataclass
class Result:
    path: Path
    state: State = State.WAITING
    seconds: float = 0.0
    checks: dict[str, bool] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    stand_ins: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)
    """A table, from its heading down."""
    error: str = ""

    @classmethod
    def load(cls, folder: Path, stage: str) -> "Result":
        path = folder / f"{stage}.json"
        if not path.exists():
            return cls(path)
        fields = json.loads(path.read_text())
        return cls(path, **fields | {"state": State(fields["state"])})

    def document(self) -> dict[str, object]:
        return {name: value for name, value in asdict(self).items() if name != "path"}

    def save(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_suffix(".draft")
        draft.write_text(json.dumps(self.document(), indent=1))
        draft.replace(self.path)

    def check(self, claim: str, holds: bool) -> None:
        """A claim that does not hold fails the stage, which still goes on to its end."""
        self.checks[claim] = holds and self.checks.get(claim, True)
        self.save()

    def note(self, text: str) -> None:
        self._add(self.notes, text)

    def stand_in(self, text: str) -> None:
        self._add(self.stand_ins, text)

    def skip(self, text: str) -> None:
        self._add(self.skipped, text)

    def row(self, heading: Sequence[str], *cells: object) -> None:
        self.rows = [list(heading), *self.rows[1:], [str(cell) for cell in cells]]
        self.save()

    def _add(self, sentences: list[str], text: str) -> None:
        if text not in sentences:
            sentences.append(text)
            self.save()
