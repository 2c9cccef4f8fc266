import ast
import subprocess
import sys
from pathlib import Path

from engines import exllama, worker

BOOT = Path(exllama.__file__).with_name("boot.py")
# It stops at its help, having imported all but a driver. Then it says what it imported.
SPY = f"""
import runpy, sys
before, path = set(sys.modules), list(sys.path)
sys.argv = ["boot", "--help"]
try:
    runpy.run_path({str(BOOT)!r}, run_name="__main__")
except SystemExit:
    assert sys.path == path
    print([name for name in sys.modules if name not in before])
"""


def test_the_worker_needs_only_its_stated_requirements_and_adds_nothing_to_the_path():
    def imported(source):
        output = subprocess.check_output([sys.executable, "-I", "-c", source], text=True)
        return {name.partition(".")[0] for name in ast.literal_eval(output.splitlines()[-1])}

    names = ", ".join(requirement.partition(">")[0] for requirement in worker.REQUIREMENTS)
    allowed = imported(f"import sys, {names}; print(list(sys.modules))")
    assert imported(SPY) - allowed - sys.stdlib_module_names == {"engines"}
