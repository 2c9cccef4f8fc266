"""An engine's command line: the user's own flags, which are never changed, and ours around them."""

import asyncio
import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from engines.atomic import write_atomically
from engines.base import Launch
from engines.errors import BadSpec
from engines.folders import cache_dir
from engines.model_info import ModelInfo
from engines.process import Process, inherited_variables
from engines.spec import Spec

_SUFFIXED = re.compile(r"(\d+(?:\.\d+)?)([kmgtKMGT])")

_HELP_SECONDS = 180.0  # vLLM imports torch to print its help, which is slow from a cold disk.
_FLAG = r"--?[a-zA-Z][\w-]*"
# An option's spellings start its line, each perhaps with a placeholder. Descriptions are indented.
_OPTION = re.compile(rf"^ {{0,2}}((?:{_FLAG}(?: [A-Z_]+)?, +)*{_FLAG})", re.M)

_USES_TOOLS = re.compile(r"\{[{%][^{}]*\btools\b")


class Flags:
    """The flags in a variant's `args`. A memory estimate must follow them."""

    def __init__(self, args: Sequence[str]) -> None:
        self._values: dict[str, str] = {}
        for word, following in zip(args, [*args[1:], ""], strict=False):
            if word.startswith("-"):
                name, equals, value = word.partition("=")
                # llama.cpp and vLLM both take underscores for dashes.
                self._values[name.replace("_", "-")] = value if equals else following

    def has(self, *spellings: str) -> bool:
        return any(name in self._values for name in spellings)

    def text(self, *spellings: str) -> str | None:
        return next((self._values[n].lower() for n in spellings if n in self._values), None)

    def count(self, *spellings: str) -> int | None:
        """`None` also for words and negative numbers, which leave the choice to the engine."""
        text = self.text(*spellings) or ""
        return int(text) if text.isdecimal() else None

    def size(self, name: str) -> int | None:
        """A count that may have one of vLLM's suffixes: 32k is 32,000, and 32K is 32,768."""
        if not (match := _SUFFIXED.fullmatch(self._values.get(name, ""))):
            return self.count(name)
        number, suffix = match.groups()
        base = 1024 if suffix.isupper() else 1000
        return int(float(number) * base ** (1 + "kmgt".index(suffix.lower())))

    def number(self, *spellings: str) -> float | None:
        text = self.text(*spellings) or ""
        return float(text) if text.replace(".", "", 1).isdecimal() else None


class CommandLine:
    """Flags drift between versions, so they are checked against the program's own help."""

    def __init__(self, help_text: str, args: Sequence[str]) -> None:
        self.help = help_text
        self.given = Flags([re.sub(r"^(--[\w-]+)\..*", r"\1", word) for word in args])
        self._args = args
        self._ours: list[str] = []
        options = [re.findall(_FLAG, line) for line in _OPTION.findall(help_text)]
        self._spellings = {name: names for names in options for name in names}

    def offers(self, flag: str) -> bool:
        """With no help to go by, the build is taken to be a current one."""
        return flag in self._spellings or not self._spellings

    def is_given(self, flag: str) -> bool:
        """Whether the user set it, in any spelling, or set its opposite."""
        return self.given.has(*self._spellings.get(flag, [flag]))

    def require(self, flag: str, *values: object) -> None:
        """Add a flag that cannot be done without. A build that lacks it will say so."""
        if not self.is_given(flag):
            self.repeat(flag, *values)

    def prefer(self, flag: str, *values: object) -> bool:
        """Add a flag if this build has it, and say whether it does."""
        if offered := self.offers(flag):
            self.require(flag, *values)
        return offered

    def repeat(self, flag: str, *values: object) -> None:
        """Add a flag that adds to the user's, rather than replacing it."""
        self._ours += [flag, *map(str, values)]

    def words(self) -> list[str]:
        return [*self._ours, *self._args]


def refuse_listening_flags(spec: Spec, *flags: str) -> None:
    given = Flags(spec.args)
    if found := [flag for flag in flags if given.has(flag)]:
        raise BadSpec(
            f"`args` cannot hold {found[0]}: Gearshift alone reaches this engine, through a "
            "private socket. Set `server.host`, `server.port` or `server.api_keys` instead."
        )


def fingerprint(program: Path) -> str:
    """Changes when the program is replaced."""
    real = program.resolve()
    stat = real.stat()
    changed = datetime.fromtimestamp(stat.st_mtime, UTC)
    return f"{real}, {stat.st_size:,} bytes, of {changed:%Y-%m-%d %H:%M:%S}"


async def read_help(argv: Sequence[str], identity: str, launch: Launch) -> str:
    """What `argv` prints, remembered by `identity`. Empty if it fails: the start will say why."""
    key = hashlib.sha256(repr((list(argv), identity)).encode()).hexdigest()[:24]
    remembered = cache_dir() / "help-1" / f"{key}.txt"
    with suppress(OSError, UnicodeDecodeError):
        return remembered.read_text()
    if not (text := await output_of(argv, launch)):
        return ""
    with suppress(OSError):
        write_atomically(remembered, text.encode())
    return text


async def output_of(
    argv: Sequence[str], launch: Launch, env: Mapping[str, str] = {}, *, failing: bool = False
) -> str:
    """What a short run of the engine's program prints. Empty if it fails, unless it is meant to."""
    variables = {**inherited_variables(launch.withheld), **env, **launch.spec.env}
    process = await Process.spawn(argv, env=variables, log_file=Path(os.devnull))
    try:
        with suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), _HELP_SECONDS)
    finally:
        await process.stop()
    return process.output.text() if failing or process.status == 0 else ""


def shows_tools(spec: Spec, info: ModelInfo) -> bool:
    """Whether the model would see the tools on offer. llama-server drops them if not."""
    if Flags(spec.args).has("--chat-template", "--chat-template-file"):
        return True  # That template is not read here.
    return _USES_TOOLS.search(info.chat_template or "") is not None
