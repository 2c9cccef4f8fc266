"""Runs some of Gearshift's own GPU tests, and puts their outcomes in a stage's result."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from xml.etree import ElementTree

from gpu_kit.results import Result

# The first test waits for its engine, and Triton compiles kernels as they are first used.
_TEST_SECONDS = 240


def run(
    result: Result, folder: Path, args: Sequence[str], env: Mapping[str, str] | None = None
) -> None:
    junit = folder / "junit.xml"
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-v", "-p", "no:cacheprovider"]
    command += [f"--timeout={_TEST_SECONDS}", f"--junitxml={junit}", f"--basetemp={folder}/tests"]
    code = subprocess.run([*command, *args], env={**os.environ, **(env or {})}, check=False)
    record(result, junit)
    result.check("pytest ends without an error.", code.returncode == 0)


def record(result: Result, junit: Path) -> None:
    passed = 0
    skips: dict[str, list[str]] = {}
    for case in ElementTree.parse(junit).iter("testcase"):
        name = case.attrib["name"]
        if faults := [*case.iter("failure"), *case.iter("error")]:
            cause = faults[0].get("message", "").partition("\n")[0].replace("|", "/")
            result.row(["Failed test", "Cause"], f"`{name}`", cause[:200])
        elif (skip := case.find("skipped")) is not None:
            skips.setdefault(skip.get("message", ""), []).append(name)
        else:
            passed += 1
    failed = len(result.rows[1:])
    result.check(f"Tests pass: {passed} did, and {failed} failed.", passed > 0 and not failed)
    for reason, names in skips.items():
        result.skip(f"{len(names)} tests, since {reason}.")
