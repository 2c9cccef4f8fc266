import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from engines.installs.commands import CommandFailed, run

# A child and a grandchild, neither of which heeds SIGTERM.
STUBBORN = "trap '' TERM; sleep 600 & echo $$ $!; wait"


def wait_until_gone(pids):
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(int(pid))
            deadline = time.monotonic() + 60
            while process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, f"{process.cmdline()} is still running"
                time.sleep(0.02)


def test_a_failure_carries_the_last_words_without_the_progress():
    script = "seq 1000; echo no such header >&2; printf '10%%\\r20%%\\r'; exit 1"
    with pytest.raises(CommandFailed) as failure:
        run(["sh", "-c", script], consume=lambda line: line.endswith("%"))
    assert str(failure.value).endswith("1000\nno such header")
    assert len(str(failure.value)) < 200


@pytest.mark.parametrize(
    ("command", "complaint"),
    [(["sh", "-c", "kill -9 $$"], "memory runs out"), (["/no/such/cmake"], "cannot be run")],
)
def test_a_silent_failure_is_explained(command, complaint):
    with pytest.raises(CommandFailed, match=complaint):
        run(command)


def test_an_interruption_ends_the_whole_tree():
    pids = []

    def interrupt(line):
        pids.extend(line.split())
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(["sh", "-c", STUBBORN], consume=interrupt)
    assert len(pids) == 2
    wait_until_gone(pids)


def test_the_whole_tree_ends_when_the_gateway_is_killed():
    script = (
        "import sys; from engines.installs.commands import run; "
        "run(['sh', '-c', sys.argv[1]], consume=lambda line: print(line, flush=True))"
    )
    with subprocess.Popen([sys.executable, "-c", script, STUBBORN], stdout=-1) as gateway:
        gateway.stdout.readline()
        tree = psutil.Process(gateway.pid).children(recursive=True)
        gateway.kill()
    assert len(tree) == 3
    wait_until_gone(process.pid for process in tree)
