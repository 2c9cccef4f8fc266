"""A hub reference, `owner/repo[@revision][:QUANT]`, and the URLs that mean one."""

import os
import re
from dataclasses import dataclass
from typing import Self
from urllib.parse import parse_qs, unquote, urlsplit

from engines.weights.choice import is_gguf_name, quant_of

# The hub's own rule for names. Git allows no colon in a revision, and no "..".
_NAME = r"\w[\w.-]{0,95}"
_REFERENCE = re.compile(
    rf"(?!.*\.\.)(?P<repo>{_NAME}/{_NAME})(?:@(?P<revision>\w[^\s:@]*))?(?::(?P<quant>[^:]+))?/?",
    re.ASCII,
)
_HUB = r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/|hf://(?:models/)?"
# What follows the host in the address of a repository's page, folder or file.
_PAGE = re.compile(
    rf"(?P<repo>{_NAME}/{_NAME})(?:(?:/(?:tree|blob|resolve|raw|commits?)/|@)"
    r"(?P<revision>refs/\w+/[^/:]+|[^/:]+))?(?:/(?P<path>[^:]*))?"
)


@dataclass(frozen=True)
class Reference:
    repo: str
    revision: str | None = None
    quant: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self | None:
        hosts = "|".join([_HUB, *([re.escape(f"{endpoint()}/")] if endpoint() else [])])
        if host := re.match(hosts, text, re.IGNORECASE):
            text = _from_address(text[host.end() :])
        match = _REFERENCE.fullmatch(text)
        # "models/llama.gguf" is a mistyped path: asking the hub about it would only mislead.
        if match is None or (text.endswith((".gguf", ".safetensors")) and not match["quant"]):
            return None
        return cls(**match.groupdict())

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return self.repo + revision + (f":{self.quant}" if self.quant else "")


def _from_address(address: str) -> str:
    """The reference that a URL means, given the part after its host."""
    url = urlsplit(f"/{address}")
    path = unquote(url.path).strip("/")
    if not (page := _PAGE.fullmatch(path)):
        return path  # Ollama and the hub's own tools write a reference after the host.
    inner = parse_qs(url.query).get("show_file_info", [page["path"] or ""])[0]
    # Any other file, such as config.json, stands for its repository.
    quant = inner if is_gguf_name(inner) else quant_of(inner) if "." not in inner else ""
    revision = None if page["revision"] == "main" else page["revision"]
    return str(Reference(page["repo"], revision, quant))


def is_hub_reference(text: str) -> bool:
    """By syntax alone: a relative path can look the same."""
    return Reference.parse(text) is not None


def endpoint() -> str | None:
    """A mirror, if the user has named one."""
    return os.environ.get("HF_ENDPOINT", "").rstrip("/") or None
