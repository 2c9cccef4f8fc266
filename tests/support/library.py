"""Folders of models as people keep them, and a loopback hub to pull from."""

import hashlib
import json
import os
import struct
from pathlib import Path

from engines.progress import Progress
from gateway.config.schema import Config
from gateway.library import pull as pulling
from gateway.library.scan import scan
from tests.support import made_up
from tests.support.made_up import TINY

TEMPLATE = {"tokenizer.chat_template": "{{ messages }}"}


def tiny(path, quant="Q4_K_M", mark="", model=TINY):
    """A GGUF whose bytes differ with `mark`."""
    return made_up.gguf(path, model, quant, {**TEMPLATE, "general.description": mark})


def split(folder, stem):
    """A GGUF in two parts, the second of which has no tensors."""
    first = tiny(folder / f"{stem}-00001-of-00002.gguf")
    (folder / f"{stem}-00002-of-00002.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, 0))
    return first


def in_hub_cache(cache, repo, files, commit="a" * 40, branch="main"):
    """Lay files out as `hf download` does, and return their snapshot."""
    root = cache / f"models--{repo.replace('/', '--')}"
    for name, path in files.items():
        data = Path(path).read_bytes()
        blob, link = root / "blobs" / hashlib.sha256(data).hexdigest(), root / "snapshots" / commit
        link /= name
        for folder in (blob.parent, link.parent):
            folder.mkdir(parents=True, exist_ok=True)
        blob.write_bytes(data)
        link.symlink_to(os.path.relpath(blob, link.parent))
    if branch:
        (root / "refs").mkdir(exist_ok=True)
        (root / "refs" / branch).write_text(commit)
    return root / "snapshots" / commit


def in_ollama_store(store, path, **layers):
    """`path` is HOST/OWNER/MODEL/TAG. A layer is a file, a text, or data to store as JSON."""
    entries = []
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    for kind, content in layers.items():
        text = content if isinstance(content, str | Path) else json.dumps(content)
        data = text.read_bytes() if isinstance(text, Path) else text.encode()
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs" / f"sha256-{digest}").write_bytes(data)
        media_type = f"application/vnd.ollama.image.{kind}"
        entries.append({"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(data)})
    manifest = store / "manifests" / path
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": entries}))
    return manifest


def files_of(folder):
    return {path.name: path for path in folder.iterdir()}


def library_of(*folders):
    return scan(Config(library=True, model_dirs=tuple(map(str, folders))))


def pull(*sources, name=None):
    return pulling.pull(pulling.plan_pull(name or sources[0], sources), Progress())


def everything_in(folder):
    """Each file and link, with what would show a change to it."""
    paths = (path for path in folder.rglob("*") if not path.is_dir())
    return {path: (path.lstat().st_size, path.lstat().st_ctime_ns) for path in paths}
