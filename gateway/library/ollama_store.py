"""Reads Ollama's store: `manifests/HOST/OWNER/MODEL/TAG` names layers, which are in `blobs/`."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from gateway.config.schema.models import Example

STORE_FOLDERS = frozenset({"manifests", "blobs"})

_LAYER = "application/vnd.ollama.image."
_MOST_TEXT_BYTES = 4 * 2**20
# Where the API has another name for a parameter.
_RENAMED = {"repeat_penalty": "repetition_penalty", "num_predict": "max_tokens"}
_HOTTEST = 2.0  # The API takes no higher temperature.


class BadManifest(Exception):
    """The message is a clause that gives the cause."""


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: Annotated[str, msgspec.Meta(pattern="^sha256[:-][0-9a-f]{64}$")]


class _Layers(msgspec.Struct):
    layers: list[_Layer] | None = None


class _Message(msgspec.Struct):
    role: Literal["system", "user", "assistant"]
    content: str


class _Parameters(msgspec.Struct, omit_defaults=True):
    """Those that shape an answer. The rest are about memory and threads, which are planned here."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    mirostat: int | None = None
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None
    seed: int | None = None
    stop: list[str] | None = None
    num_predict: int | None = None
    num_ctx: int | None = None


@dataclass(frozen=True, kw_only=True)
class Manifest:
    weights: Path
    model_keys: dict[str, Any]
    variant_keys: dict[str, Any]
    """With `model_keys`, what a configuration would say to serve it as Ollama does."""
    digest: str
    """Its first twelve digits are the ID that `ollama list` shows."""
    modified_at: float
    template: str
    """In Go's language."""


def name_of(manifest: Path) -> str | None:
    """As `ollama list` has it, given the manifest's path below `manifests/`."""
    if len(manifest.parts) != 4:
        return None
    *path, tag = manifest.parts
    name = "/".join(path).removeprefix("registry.ollama.ai/").removeprefix("library/")
    return f"{name}:{tag}"


def read_manifest(file: Path, store: Path) -> Manifest:
    try:
        data = _read(file)
        blobs: dict[str, list[Path]] = {}
        for layer in msgspec.json.decode(data, type=_Layers).layers or []:
            blob = store / "blobs" / layer.digest.replace(":", "-")
            blobs.setdefault(layer.media_type.removeprefix(_LAYER), []).append(blob)
        if "model" not in blobs:
            raise BadManifest(f"{file} has no GGUF, so it may be for the cloud or for MLX")
        weights = blobs["model"][0]
        weights.stat()
        model_keys, variant_keys = _keys(blobs)
        return Manifest(
            weights=weights,
            model_keys=model_keys,
            variant_keys=variant_keys,
            digest=hashlib.sha256(data).hexdigest(),
            modified_at=file.stat().st_mtime,
            template="".join(map(_text, blobs.get("template", [])[-1:])),
        )
    except OSError as error:
        raise BadManifest(f"{error.filename} cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise BadManifest(f"{file} or a layer that it names is damaged ({error})") from None


def _keys(blobs: dict[str, list[Path]]) -> tuple[dict[str, Any], dict[str, Any]]:
    model: dict[str, Any] = {}
    variant: dict[str, Any] = {}
    for blob in blobs.get("system", []):
        model["system"] = _text(blob)
    for blob in blobs.get("messages", []):
        messages = msgspec.json.decode(_read(blob), type=list[_Message])
        model["examples"] = [Example(role=each.role, content=each.content) for each in messages]
    for blob in blobs.get("params", []):
        given = msgspec.to_builtins(
            msgspec.json.decode(_read(blob), type=_Parameters, strict=False)
        )
        if (context := given.pop("num_ctx", 0)) > 0:
            variant["context"] = context
        model["defaults"] = _defaults(given)
    for blob in blobs.get("projector", []):
        variant["mmproj"] = str(blob)
    if adapters := blobs.get("adapter"):  # `lora` would leave it off, except under another name.
        variant["args"] = [word for blob in adapters for word in ("--lora", str(blob))]
    return model, variant


def _defaults(parameters: dict[str, Any]) -> dict[str, Any]:
    defaults = {
        _RENAMED.get(name, name): value
        for name, value in parameters.items()
        if name not in _RENAMED or value > 0  # Below 1, `num_predict` means no limit.
    }
    if "temperature" in defaults:
        defaults["temperature"] = min(max(defaults["temperature"], 0.0), _HOTTEST)
    return defaults


def _text(file: Path) -> str:
    return _read(file).decode(errors="replace")


def _read(file: Path) -> bytes:
    if file.stat().st_size > _MOST_TEXT_BYTES or not file.is_file():
        raise BadManifest(f"{file} is not a text of at most {_MOST_TEXT_BYTES >> 20} MiB")
    return file.read_bytes()
