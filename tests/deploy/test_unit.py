import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import tools

pytestmark = pytest.mark.full


@pytest.fixture
def unit(tmp_path):
    """The unit as shipped, naming the gearshift of this environment: its program must exist."""
    text = (tools.ROOT / "systemd/gearshift.service").read_text()
    file = tmp_path / "gearshift.service"
    file.write_text(text.replace("/opt/gearshift/bin", str(Path(sys.executable).parent)))
    return file


def analyze(*arguments):
    program = tools.debian_tool("systemd", "systemd-analyze")
    return subprocess.run([program, *arguments], capture_output=True, text=True)


def test_systemd_has_nothing_to_say_about_the_unit(unit):
    result = analyze("verify", unit)
    # A misspelt directive is only a warning, so the exit status is not enough.
    assert (result.returncode, "gearshift" in result.stderr) == (0, False), result.stderr


def test_the_unit_is_hardened_but_leaves_what_a_gpu_needs(unit):
    result = analyze("security", "--offline=true", "--threshold=20", "--json=short", unit)
    assert result.returncode == 0, result.stdout
    in_force = {check["json_field"] for check in json.loads(result.stdout) if check["set"]}
    assert {"NoNewPrivileges", "ProtectSystem", "UserOrDynamicUser"} <= in_force
    assert not {"PrivateDevices", "ProcSubset", "MemoryDenyWriteExecute"} & in_force


def test_the_commands_that_make_nvidias_device_files_are_allowed_to(unit):
    result = analyze("security", "--offline=true", "--json=short", unit)
    (rule,) = (c for c in json.loads(result.stdout) if c["json_field"] == "DeviceAllow")
    assert "char-nvidia*:rwm" in rule["description"]
