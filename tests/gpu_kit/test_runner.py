import sys
import time

import psutil
import pytest

from gpu_kit.results import Result, State
from gpu_kit.runner import Lane, Runner, Stage
from gpu_kit.workspace import Mode, Workspace
from tests.support.gateway import alive


@pytest.fixture
def workspace(tmp_path):
    workspace = Workspace(tmp_path, tmp_path, Mode.GPU, jobs=1)
    workspace.source.mkdir()
    return workspace


def stage(name, script, lane=Lane.GPU, **options):
    return Stage(name, lane, script, **options)


def run(workspace, *stages, seconds=60):
    """Each stage's `entry` is a shell script here."""
    Runner(workspace, stages, lambda stage: ["sh", "-c", stage.entry]).run(seconds, lambda: None)
    return {each.name: Result.load(workspace.results, each.name) for each in stages}


def states(results):
    return [result.state for result in results.values()]


def test_lanes_overlap_and_each_takes_its_most_valuable_stage_that_can_start(workspace):
    results = run(
        workspace,
        stage("build", "until [ -e order ]; do sleep 0.05; done", Lane.BUILD),
        stage("first", "echo first >> order", needs=("build",)),
        stage("second", "echo second >> order; sleep 1"),
        stage("third", "echo third >> order"),
    )
    assert set(states(results)) == {State.PASSED}
    assert (workspace.source / "order").read_text().split() == ["second", "first", "third"]


def test_a_failure_blocks_what_needs_it_but_not_what_only_comes_after(workspace):
    results = run(
        workspace,
        stage("broken", "echo no such header; exit 3"),
        stage("needs", "true", needs=("broken",)),
        stage("needs-that", "true", needs=("needs",)),
        stage("after", "true", after=("broken",)),
    )
    assert states(results) == [State.FAILED, State.BLOCKED, State.BLOCKED, State.PASSED]
    assert results["broken"].error == "It exited with status 3.\nno such header"


def test_a_stage_waits_for_an_indirect_need_that_is_repeated(workspace):
    Result(workspace.results / "build.json", State.PASSED).save()
    results = run(
        workspace,
        stage("setup", "sleep 0.5; touch ready", Lane.HOST),
        stage("build", "false", Lane.BUILD, needs=("setup",)),
        stage("trial", "test -e ready", needs=("build",)),
    )
    assert set(states(results)) == {State.PASSED}


def test_a_check_that_does_not_hold_fails_a_stage_that_exits_well(workspace):
    path = workspace.results / "checked.json"
    script = workspace.source / "check.py"
    script.write_text(
        f"import sys; sys.path[:0] = {sys.path!r}\n"
        "from pathlib import Path; from gpu_kit.results import Result\n"
        f"result = Result(Path({str(path)!r}))\n"
        "result.check('It fits.', False); result.check('It fits.', True)"
    )
    result = run(workspace, stage("checked", f"{sys.executable} check.py"))["checked"]
    assert (result.state, result.checks) == (State.FAILED, {"It fits.": False})


def test_it_stops_at_the_budget_leaving_no_process_and_carries_on_at_the_next_call(workspace):
    stages = (
        stage("done", "echo once >> runs"),
        stage("long", "[ -e pid ] && exit; setsid sleep 100 & echo $! > pid; wait", Lane.BUILD),
        stage("later", "true", needs=("long",)),
    )
    began = time.monotonic()
    assert states(run(workspace, *stages, seconds=2)) == [
        State.PASSED,
        State.UNFINISHED,
        State.WAITING,
    ]
    assert time.monotonic() - began < 30
    pid = int((workspace.source / "pid").read_text())
    assert not (psutil.pid_exists(pid) and alive(psutil.Process(pid)))

    results = run(workspace, *stages)
    assert set(states(results)) == {State.PASSED}
    assert results["long"].seconds >= 1.5
    assert (workspace.source / "runs").read_text() == "once\n"


def test_a_stage_that_hangs_is_failed_and_frees_its_lane(workspace):
    results = run(workspace, stage("hangs", "sleep 100", limit_seconds=0.5), stage("next", "true"))
    assert states(results) == [State.FAILED, State.PASSED]
    assert results["hangs"].error == "It was stopped after 0.5 s."


def test_a_build_is_suspended_while_a_stage_is_timed(workspace):
    build = "echo $$ > pid; until [ -e timed ]; do sleep 0.05; done"
    timed = "until grep -q 'T (stopped)' /proc/$(cat pid)/status; do sleep 0.05; done; touch timed"
    results = run(
        workspace,
        stage("build", build, Lane.BUILD),
        stage("begun", "until [ -s pid ]; do sleep 0.05; done"),
        stage("timed", timed, timed=True),
    )
    assert set(states(results)) == {State.PASSED}
