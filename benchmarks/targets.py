"""Prints figures beside their targets, and remembers whether any was missed."""

import sys


class Targets:
    def __init__(self) -> None:
        self._missed = 0

    def at_most(self, what: str, figure: float, limit: float, form: str = ".1f") -> None:
        self.check(what, f"{figure:{form}}", f"at most {limit:{form}}", met=figure <= limit)

    def at_least(self, what: str, figure: float, limit: float, form: str = ".2f") -> None:
        self.check(what, f"{figure:{form}}", f"at least {limit:{form}}", met=figure >= limit)

    def check(self, what: str, figure: str, target: str, *, met: bool) -> None:
        self._missed += not met
        print(f"  {'ok  ' if met else 'MISS'} {what}: {figure} ({target})", flush=True)

    def exit(self) -> None:
        sys.exit(f"{self._missed} missed" if self._missed else 0)
