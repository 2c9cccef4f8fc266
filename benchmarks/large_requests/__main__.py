"""The longest pause of a stream beside each large request, and the memory that they take.

A real gateway relays a stream of 200 tokens a second from one simulated engine, while another takes
the large request. A pause is the longest gap between two tokens at the client. `held` is the same
in the gateway's CPU time, which holds on a machine that is busy with something else.
"""

import argparse
import gzip
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing import get_context

import httpx
import msgspec
import psutil

from benchmarks.large_requests import bodies
from benchmarks.targets import Targets
from tests.support.gateway import eventually, running_gateway, sim_variant
from tests.support.tools import ROOT, free_port

LONGEST_PAUSE_MS = 100
MODELS = 300
QUEUE_MIB = 128
QUEUE_SLACK = 1.25  # The allocator keeps some of what reading a request has freed.
BATCH_MIB = 128  # Twice the vectors, as doubles.

REQUESTS = bodies.EMBEDDING_BATCHES | bodies.AT_THE_LIMIT | bodies.LONG_REPLIES
READINGS = {
    f"a scrape of {MODELS} models": "/metrics",
    f"opening the console on {MODELS} models": "/admin/updates",
    f"listing {MODELS} models": "/v1/models",
    f"listing {MODELS} models for Ollama": "/api/tags",
    "opening the API reference": "/openapi.json",
}
MIB = 2**20


@contextmanager
def gateway_with(models, **limits):
    config = {"limits": limits, "models": models}
    program = [sys.executable, "-m", "benchmarks.large_requests.watched"]
    with (
        tempfile.TemporaryDirectory() as folder,
        running_gateway(folder, config, program=program, env={"PYTHONPATH": str(ROOT)}) as gateway,
    ):
        gateway.wait_until_ready()
        yield gateway


@contextmanager
def sink():
    """Gives a function from settings to a model that it serves."""
    port = free_port()
    with subprocess.Popen([sys.executable, "-m", "benchmarks.large_requests.sink", str(port)]) as p:
        try:
            eventually(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
            variant = {"engine": "openai", "url": f"http://127.0.0.1:{port}/v1", "slots": 32}
            variant["supports"] = {"continuation": True}
            yield lambda **settings: {"variants": {"v": variant}, **settings}
        finally:
            p.terminate()


def encoded(name, make):
    path, fields = make()
    body = msgspec.json.encode(fields)
    if "gzip" in name:
        return path, gzip.compress(body, 1), {"content-encoding": "gzip"}
    return path, body.replace(b"word", b"w\xffd", 1) if "broken" in name else body, {}


def send(url, name):
    """In a process of its own, so that it cannot hold up the one that times the stream."""
    path, body, headers = (
        (READINGS[name], None, {}) if name in READINGS else encoded(name, REQUESTS[name])
    )
    method, began, last = "POST" if body else "GET", time.monotonic(), b""
    options = {"content": body, "headers": headers, "timeout": 280, "trust_env": False}
    with httpx.stream(method, url + path, **options) as reply:
        for piece in reply.iter_raw():
            last = piece
            if "abandoned" in name:
                break
    failed = not reply.is_success or b'"error":{' in last
    return time.monotonic() - began, f", FAILED: {last[-300:]}" if failed else ""


class Beside(threading.Thread):
    """Reads a stream, and notes its longest gap and the gateway's most memory."""

    def __init__(self, gateway):
        super().__init__(daemon=True)
        self._gateway, self._process = gateway, psutil.Process(gateway.process.pid)
        self.gap_seconds = self.most_bytes = 0
        self.flowing, self.ending = threading.Event(), threading.Event()

    def run(self):
        body = {"model": "stream", "prompt": "Hi", "max_tokens": 10**7, "stream": True}
        with self._gateway.http.stream("POST", bodies.COMPLETIONS, json=body) as reply:
            last = None
            for _ in reply.iter_raw():
                now = time.monotonic()
                self.gap_seconds, last = max(self.gap_seconds, now - (last or now)), now
                self.most_bytes = max(self.most_bytes, self._process.memory_info().rss)
                self.flowing.set()
                if self.ending.is_set():
                    return

    def take(self):
        """The pause and the hold in ms, and the most memory in MiB, since the last call."""
        held = re.compile(r"held for (\S+) s").findall
        reports = len(held(self._gateway.log()))
        self._gateway.process.send_signal(signal.SIGUSR1)
        [seconds] = eventually(lambda: held(self._gateway.log())[reports:])
        figures = 1000 * self.gap_seconds, 1000 * float(seconds), self.most_bytes / MIB
        self.gap_seconds = self.most_bytes = 0
        return figures


@contextmanager
def streaming(models):
    stream = {"variants": {"v": sim_variant(sim={"speed": {1: 200}}, preload=True)}}
    with gateway_with(models | {"stream": stream}) as gateway:
        beside = Beside(gateway)
        beside.start()
        beside.flowing.wait()
        yield gateway, beside
        beside.ending.set()
        beside.join()


def pauses(targets, gateway, beside, names, by_cpu):
    with ProcessPoolExecutor(1, get_context("fork")) as sender:
        sender.submit(int).result()
        for name in names:
            before_mib = psutil.Process(gateway.process.pid).memory_info().rss / MIB
            beside.take()
            seconds, failure = sender.submit(send, gateway.url, name).result()
            time.sleep(0.1)  # for the gateway to free the request
            pause, held, most_mib = beside.take()
            grown_mib = max(0, most_mib - before_mib)
            figures = (
                f"pause {pause:.0f} ms, held {held:.0f} ms, {seconds:.1f} s, {grown_mib:.0f} MiB"
            )
            target, met = f"{LONGEST_PAUSE_MS} ms", (held if by_cpu else pause) <= LONGEST_PAUSE_MS
            if name in bodies.EMBEDDING_BATCHES:
                target, met = f"{target}, {BATCH_MIB} MiB", met and grown_mib <= BATCH_MIB
            targets.check(name, figures + failure, f"at most {target}", met=met and not failure)


def full_queue(targets, name):
    """Requests wait for an engine that never starts, until one is refused."""
    never = {"variants": {"v": sim_variant(sim={"start_seconds": 600})}}
    path, body, _ = encoded(name, bodies.QUEUED[name])
    head = (
        f"POST {path} HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-length: {len(body)}\r\n\r\n".encode()
    )
    with gateway_with({"chat": never}, max_queued_bytes=QUEUE_MIB * MIB) as gateway:
        process = psutil.Process(gateway.process.pid)
        before, queued = process.memory_info().rss, 0

        def settled(client):
            with suppress(BlockingIOError):
                return client.recv(12, socket.MSG_DONTWAIT)
            return gateway.status()["models"][0]["queued"] > queued

        with ExitStack() as clients:
            while True:
                client = clients.enter_context(
                    socket.create_connection(("127.0.0.1", gateway.port))
                )
                client.sendall(head + body)
                if (outcome := eventually(partial(settled, client))) is not True:
                    break
                queued += 1
            assert outcome.endswith(b"429"), outcome
            grown = (process.memory_info().rss - before) / MIB
    what = f"memory over the limit, with {queued} requests of {name} queued"
    targets.at_most(what, grown / QUEUE_MIB, QUEUE_SLACK, ".2f")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a pattern for the cases to run")
    parser.add_argument("--by-cpu", action="store_true", help="judge `held`, and not the pause")
    options, targets = parser.parse_args(), Targets()
    wanted = re.compile(options.only).search
    with sink() as model:
        if names := [name for name in REQUESTS if wanted(name)]:
            embedder = model(task="embedding", accept_token_ids=True)
            models = {"chat": model(), "embedder": embedder, "reranker": model(task="rerank")}
            with streaming(models) as running:
                pauses(targets, *running, names, options.by_cpu)
        if readings := [name for name in READINGS if wanted(name)]:
            models = {f"model-{number}": model() for number in range(MODELS)}
            with streaming(models) as (gateway, beside):
                for name in models:  # A model that has served has many more series.
                    gateway.chat(model=name).raise_for_status()
                pauses(targets, gateway, beside, readings, options.by_cpu)
    for name in bodies.QUEUED:
        if wanted(f"queued {name}"):
            full_queue(targets, name)
    targets.exit()


if __name__ == "__main__":
    main()
