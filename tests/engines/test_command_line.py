from types import SimpleNamespace

from engines.command_line import CommandLine, fingerprint, read_help
from engines.spec import Spec

HELP = """usage: server [--not-an-option]
-c,    --ctx-size N        the size of the context;
                           --wrapped text is not an option
--jinja, --no-jinja        whether to
  --draft-config DRAFT_CONFIG, -dc DRAFT_CONFIG
  --gpu-share GPU_SHARE
"""


def ours(*args, help_text=HELP):
    line = CommandLine(help_text, args)
    line.require("--ctx-size", 8)
    line.prefer("--jinja")
    line.prefer("--draft-config", "{}")
    line.prefer("--gpu-share", 0.5)
    line.prefer("--wrapped")
    return line.words()


def test_only_flags_that_the_build_has_are_passed():
    assert ours() == ["--ctx-size", "8", "--jinja", "--draft-config", "{}", "--gpu-share", "0.5"]


def test_with_no_help_every_flag_is_passed():
    assert "--wrapped" in ours(help_text="")


def test_the_users_flags_win_in_any_spelling():
    for draft in (["-dc", "{}"], ["--draft-config.size", "1"]):
        args = ["-c", "9", "--no-jinja", "--gpu_share=1", *draft]
        assert ours(*args) == args


async def test_help_is_read_once_for_each_build_and_a_failure_is_not_remembered(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("GEARSHIFT_CACHE_DIR", str(tmp_path))
    program, runs = tmp_path / "server", tmp_path / "runs"
    launch = SimpleNamespace(spec=Spec(model="m", variant="v", engine="e"), withheld=())

    async def twice(script):
        program.write_text(f"echo >> '{runs}'; {script}")
        runs.write_text("")
        for _ in range(2):
            text = await read_help(["sh", str(program)], fingerprint(program), launch)
        return text, len(runs.read_text())

    assert await twice("echo Broken; exit 1") == ("", 2)
    assert await twice("echo Old") == ("Old\n", 1)
    assert await twice("echo Newer") == ("Newer\n", 1)
