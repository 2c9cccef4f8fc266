"""A stand-in for the Hugging Face hub on loopback: listings, revisions, gating and ranges.

    def test_something(tmp_path, monkeypatch):
        with running_hub(tmp_path, monkeypatch) as hub:
            hub.publish("acme/tiny-GGUF", {"tiny-Q4_K_M.gguf": b"GGUF..."})
            locate("acme/tiny-GGUF")

A file is bytes or a Path, which may be sparse. Child processes inherit the same hub.
"""

import hashlib
import io
import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from huggingface_hub import constants

_LARGE = (".gguf", ".safetensors", ".bin")
# A sparse 70B model takes too long to hash. Its digest is made up, so it cannot be downloaded.
_HASHED_BYTES = 1 << 30


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # repository -> branch -> commit
        self.commits = {}  # commit -> name -> content
        self.trees = {}  # commit -> the listing of its files
        self.tokens = {}  # gated repository -> the token that opens it
        self.tags = {}  # repository -> its tags, by which it can be searched for
        self.requests = []
        self.sent_bytes = 0
        self.status = None  # answer everything with this
        self.refusals = []  # the headers of a 429, for each of the next requests
        self.cut_after_bytes = None  # of each reply
        self.allowance_bytes = None  # of all further replies together
        self.honours_ranges = True
        self.trickle_after_bytes = None  # of all replies together; then 100 kB a second

    def publish(self, repo, files, revision="main", token=None):
        tree = [_entry(name, content) for name, content in files.items()]
        commit = hashlib.sha1(json.dumps([repo, tree]).encode()).hexdigest()
        self.revisions.setdefault(repo, {})[revision] = commit
        self.commits[commit], self.trees[commit] = dict(files), tree
        if token:
            self.tokens[repo] = token
        return commit

    def downloaded(self):
        """The names of the files that were asked for."""
        return {path.split("/", 5)[5] for path in self.requests if "/resolve/" in path}


@contextmanager
def running_hub(folder: Path, monkeypatch):
    """Point this process and its children at a new hub, with an empty cache under `folder`."""
    with Hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(folder / "hf"))
        monkeypatch.setenv("HF_HUB_CACHE", str(folder / "hf" / "hub"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "hf" / "hub"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(folder / "hf" / "token"))
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def _size(content):
    return content.stat().st_size if isinstance(content, Path) else len(content)


def _open(content):
    return content.open("rb") if isinstance(content, Path) else io.BytesIO(content)


def _entry(name, content):
    size = _size(content)
    with _open(content if size <= _HASHED_BYTES else f"{content}{size}".encode()) as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    entry = {"type": "file", "path": name, "size": size, "oid": digest[:40]}
    if name.endswith(_LARGE):
        entry["lfs"] = {"oid": digest, "size": size, "pointerSize": 134}
    return entry


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(unquote(path))
        if path == "/api/models":
            wanted = set(parse_qs(urlsplit(self.path).query)["filter"])
            found = {repo: tags for repo, tags in hub.tags.items() if wanted <= set(tags)}
            return self._json([{"id": repo, "tags": tags} for repo, tags in found.items()])
        owner, model, *rest = map(unquote, path.removeprefix("/api/models")[1:].split("/"))
        repo, (verb, revision, *name) = (
            f"{owner}/{model}",
            [*rest, "main", "main"][: max(2, len(rest))],
        )
        if hub.refusals:
            return self._json({}, 429, headers=hub.refusals.pop(0))
        if hub.status:
            return self._json({}, hub.status)
        if repo not in hub.revisions:
            return self._json({}, 401, "RepoNotFound")
        branches = hub.revisions[repo]
        commit = branches.get(revision, revision)
        if verb == "refs":
            refs = [
                {"name": b, "ref": f"refs/heads/{b}", "targetCommit": c}
                for b, c in branches.items()
            ]
            return self._json({"branches": refs, "tags": [], "converts": []})
        if commit not in hub.commits:
            return self._json({}, 404, "RevisionNotFound")
        if verb == "tree":
            return self._json(hub.trees[commit])
        if verb != "resolve":
            return self._json({"id": repo, "sha": commit, "tags": hub.tags.get(repo, [])})
        # As on the real hub, anyone may list a gated repository.
        if repo in hub.tokens and self.headers["authorization"] != f"Bearer {hub.tokens[repo]}":
            return self._json({}, 401, "GatedRepo")
        content = hub.commits[commit].get("/".join(name))
        if content is None:
            return self._json({}, 404, "EntryNotFound")
        with suppress(ConnectionError):
            return self._file(content)

    def _json(self, body, status=200, code=None, headers=()):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", len(data))
        for name, value in dict(headers).items():
            self.send_header(name, value)
        if code:
            self.send_header("x-error-code", code)
        self.end_headers()
        self.wfile.write(data)

    def _file(self, content):
        hub, size = self.server, _size(content)
        start, end = 0, size
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["range"] or "")
        if asked and hub.honours_ranges:
            start, end = int(asked[1]), min(size, int(asked[2] or size) + 1)
            self.send_response(206)
            self.send_header("content-range", f"bytes {start}-{end - 1}/{size}")
        else:
            self.send_response(200)
        self.send_header("content-length", end - start)
        self.end_headers()
        limits = (end - start, hub.cut_after_bytes, hub.allowance_bytes)
        left = min(limit for limit in limits if limit is not None)
        if hub.allowance_bytes is not None:
            hub.allowance_bytes -= left
        with _open(content) as file:
            file.seek(start)
            while chunk := file.read(min(left, self._next_chunk_bytes())):
                left -= len(chunk)
                hub.sent_bytes += len(chunk)
                self.wfile.write(chunk)

    def _next_chunk_bytes(self):
        hub = self.server
        if hub.trickle_after_bytes is None or hub.sent_bytes < hub.trickle_after_bytes:
            return 1 << 20
        time.sleep(0.1)
        return 10_000
