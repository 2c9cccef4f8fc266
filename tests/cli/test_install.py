import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import real


def gearshift(*arguments):
    command = [Path(sys.executable).with_name("gearshift"), *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_installing_again_says_where_the_engine_is():
    real.llama_server()
    result = gearshift("install", "LlamaCpp")
    assert result.returncode == 0
    assert re.match(r"llama\.cpp, .+, is installed: /.+/llama-server$", result.stdout, re.MULTILINE)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [(["llama.cpp"], "did you mean `llamacpp`?"), (["openai"], "nothing to install")],
)
def test_what_cannot_be_installed_is_explained(arguments, complaint):
    result = gearshift("install", *arguments)
    assert result.returncode == 1
    assert complaint in result.stderr
