"""Holds one engine to the contract that every adapter must meet, on the tiny quantised model."""

import json

from gpu_kit import suite
from gpu_kit.results import Result
from gpu_kit.variants import variant
from gpu_kit.workspace import Workspace


def run(workspace: Workspace, result: Result, engine: str) -> None:
    folder = workspace.scratch(f"conformance-{engine}")
    env = {"GEARSHIFT_TEST_VARIANT": json.dumps(variant(workspace, result, engine, "tiny"))}
    suite.run(result, folder, ["tests/conformance/test_contract.py", "-k", "random-model"], env)
