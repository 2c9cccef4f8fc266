"""What Gearshift must know of a server and llama-swap did not, read from its command."""

import json
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePath

from gateway.config.llama_swap.source import Section, Unquoted, Unusable

_BLANKS = re.compile(r"\{port\}|\{pid\}|(?<!\$)\$\{\w+\}")
_VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_KNOWN_SERVERS = re.compile(r"llama-server|vllm$")
_OTHER_MEDIA = re.compile(r"(whisper|sd)-server")
# A container's own port must stay, so the one that it publishes is looked for first. A NUL parts
# two words, and a space two within a script.
_BEFORE_A_PORT = (
    r"[\0 ](?:-p|--publish)[\0 =](?:[\w.]+:)?(?=\d+:\d+(?![\d:]))",
    r"[\0 ]--?port[\0 =]",
    r"PORT=",
    r"[\0 ][\w.]*:",
    r"(?:\.sh|\.py|[\0 ]-p)[\0 ]",
)
_SAMPLING_FLAGS = {
    "temperature": ("--temp", "--temperature"),
    "top_p": ("--top-p",),
    "top_k": ("--top-k",),
    "min_p": ("--min-p",),
    "repetition_penalty": ("--repeat-penalty",),
    "presence_penalty": ("--presence-penalty",),
    "frequency_penalty": ("--frequency-penalty",),
}
_LINE_LENGTH = 80


class ServerCommand:
    def __init__(self, words: list[str], env: dict[str, str]) -> None:
        if not words:
            raise Unusable("it has no `cmd`")
        self.words, self.env = words, env

    def listen_anywhere(self, port: str) -> None:
        """Put `{port}` in place of the fixed port at which llama-swap looked for the server."""
        if any("{port}" in text for text in (*self.words, *self.env.values())):
            return
        line = "\0".join(self.words)
        for before in _BEFORE_A_PORT if port else ():
            line, found = re.subn(rf"({before}){port}(?![\w.-])", r"\1{port}", line, count=1)
            if found:
                self.words = line.split("\0")
                return
        if names := [name for name, value in self.env.items() if "PORT" in name and value == port]:
            self.env |= dict.fromkeys(names, "{port}")
        elif _KNOWN_SERVERS.match(PurePath(self.words[0]).name) and not self.value("--port"):
            self.words += ["--port", "{port}"]
        else:
            raise Unusable(
                "its command does not say on which port it listens. Make it take {port}, or start "
                "it yourself and give its `url`"
            )

    def value(self, *flags: str) -> str:
        """That of the last of these flags, even inside a script for a shell."""
        words = [part for word in self.words for part in _parts(word)]
        pairs = [
            word.split("=", 1) if "=" in word else (word, following)
            for word, following in zip(words, [*words[1:], ""], strict=True)
        ]
        return next(
            (value for flag, value in reversed(pairs) if flag.replace("_", "-") in flags), ""
        )

    def has(self, *flags: str) -> bool:
        return any(part in flags for word in self.words for part in _parts(word))

    @property
    def serves_text(self) -> bool:
        return not any(_OTHER_MEDIA.fullmatch(PurePath(word).name) for word in self.words)

    @property
    def task(self) -> str | None:
        kind = self.value("--task", "--convert") or self.value("--runner")
        if self.has("--rerank", "--reranking") or self.value("--pooling") == "rank":
            return "rerank"
        if kind in ("score", "classify"):
            return "rerank"
        embeds = self.has("--embedding", "--embeddings", "--is-embedding")
        return "embedding" if embeds or kind in ("embed", "embedding", "pooling") else None

    def sampling(self) -> Section:
        """Gearshift sends these with every request, so a flag alone would no longer count."""
        values = {name: self.value(*flags) for name, flags in _SAMPLING_FLAGS.items()}
        found: Section = {name: Unquoted(value) for name, value in values.items() if value}
        with suppress(ValueError, AttributeError):
            of_vllm = json.loads(self.value("--override-generation-config"))
            found |= {name: of_vllm[name] for name in of_vllm.keys() & _SAMPLING_FLAGS}
        return found

    def devices(self, gpus: Sequence[str]) -> list[str]:
        """llama-swap lets a server see every GPU, and Gearshift only those that it is given."""
        visible = next((self.env[name] for name in _VISIBLE_DEVICES if name in self.env), None)
        if visible in ("", "-1") or self.value("--device", "-dev") == "none":
            return ["host"]
        named = [f"gpu{number.strip()}" for number in (visible or "").split(",")]
        if len(gpus) < 2:
            return []
        return named if set(named) <= set(gpus) else list(gpus)


def _parts(word: str) -> list[str]:
    return [part.strip("'\"") for part in word.split()] if " --" in word else [word]


def as_text(words: Sequence[str]) -> str:
    """A command for people to read: if it is long, with each flag on a line of its own."""
    plain = (_BLANKS.sub("x", word) for word in words)
    quoted = [
        word if shlex.quote(bare) == bare else shlex.quote(word)
        for word, bare in zip(words, plain, strict=True)
    ]
    if len(line := " ".join(quoted)) <= _LINE_LENGTH:
        return line
    return (
        "".join(("\n" if re.match(r"--?[A-Za-z]", w) else " ") + w for w in quoted).strip() + "\n"
    )
