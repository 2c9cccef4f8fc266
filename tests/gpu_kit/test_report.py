from gpu_kit import report, suite
from gpu_kit.results import Result, State
from gpu_kit.workspace import Mode

JUNIT = """<testsuite>
<testcase name="test_good"/>
<testcase name="test_bad"><failure message="assert 3 == 4&#10;more"/></testcase>
<testcase name="test_unwell"><error message="the engine did not start"/></testcase>
<testcase name="test_paris"><skipped message="it has no sense"/></testcase>
</testsuite>"""


def test_it_tells_real_results_from_stand_ins_and_from_what_did_not_run(tmp_path):
    results = {
        "built": Result(tmp_path, State.PASSED, 61),
        "served": Result(tmp_path, State.PASSED, stand_ins=["A card."], skipped=["Kernels."]),
        "timed": Result(tmp_path),
    }
    text = report.render(Mode.QUICK, "abc1234", results)
    assert "rehearsal without a GPU" in text
    assert "Of 3 stages: 1 not run, 2 passed." in text
    assert "| built | passed | 61 | real |" in text
    assert "| served | passed | 0 | with stand-ins, in part skipped |" in text
    assert "| timed | not run | 0 | none |" in text
    assert "- **Stand-in:** A card.\n- **Skipped:** Kernels." in text
    assert "rehearsal" not in report.render(Mode.GPU, "abc1234", results)


def test_each_failed_test_is_named_and_skipped_ones_are_counted(tmp_path):
    (tmp_path / "junit.xml").write_text(JUNIT)
    suite.record(Result.load(tmp_path, "tests"), tmp_path / "junit.xml")
    saved = Result.load(tmp_path, "tests")
    assert saved.checks == {"Tests pass: 1 did, and 2 failed.": False}
    assert saved.rows[1:] == [
        ["`test_bad`", "assert 3 == 4"],
        ["`test_unwell`", "the engine did not start"],
    ]
    assert saved.skipped == ["1 tests, since it has no sense."]


def test_a_suite_in_which_every_test_is_skipped_does_not_pass(tmp_path):
    junit = tmp_path / "junit.xml"
    junit.write_text('<testcase name="a"><skipped message="there is no GPU"/></testcase>')
    suite.record(result := Result.load(tmp_path, "tests"), junit)
    assert list(result.checks.values()) == [False]
