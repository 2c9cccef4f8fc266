"""The main figure is CPU time, which varies less than wall time on a shared machine.

The proxies take turns within each round, and the median round is reported.
"""

import argparse
import os
import socket
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median, quantiles

import uvloop
import yaml

from benchmarks.accounting import cpu_seconds, rss_mb
from benchmarks.overhead.load import Workload, measure
from benchmarks.overhead.proxies import PROXIES, gearshift, gearshift_config
from benchmarks.targets import Targets
from gateway.listener import allow_many_connections
from tests.support import DEV_CACHE
from tests.support.gateway import GEARSHIFT
from tests.support.tools import ROOT, free_port, serving

REQUESTS, CHUNKS = "request, 32 at once", "chunk, 64 streams"
WORKLOADS = {
    "request, alone": Workload(concurrency=1, requests=2000),
    REQUESTS: Workload(concurrency=32, requests=4000),
    CHUNKS: Workload(concurrency=64, requests=192, stream=True),
    "400 kB request": Workload(concurrency=1, requests=200, history_bytes=400_000),
}
# Pinned, or the scheduler would keep a tenth of them waiting for the engine that is faster alone.
CROWD = Workload(concurrency=1000, requests=1000, stream=True, muster=True, pin="batch")
ONE_ROUND = {"LiteLLM"}  # its round takes longer than all the others' together
IDLE_SECONDS = 20


def compare(folder, upstream, names, rounds):
    runs = {(name, work): [] for name in names for work in WORKLOADS}
    with ExitStack() as stack:
        proxies = {name: stack.enter_context(PROXIES[name](folder, upstream)) for name in names}
        for number in range(rounds):
            for title, work in WORKLOADS.items():
                for name, (url, pid) in proxies.items():
                    if number and name in ONE_ROUND:
                        continue
                    print(f"{name}: {title}", file=sys.stderr)
                    runs[name, title].append(uvloop.run(measure(url, pid, work)))
    costs = {key: median(run.cost_us for run in found) for key, found in runs.items()}

    print(f"{'CPU, in µs, for each':24}", *(f"{name:>12}" for name in names))
    for title in WORKLOADS:
        print(f"{title:24}", *(f"{costs[name, title]:12,.0f}" for name in names))
    streams = [runs[name, CHUNKS] for name in names]
    batching = (median(run.chunks_per_read for run in found) for found in streams)
    delays = (quantiles([d for run in found for d in run.chunk_delays_us])[1] for found in streams)
    at_once = (min(run.most_at_once for run in found) for found in streams)
    print(f"{'streams at once':24}", *(f"{each:12}" for each in at_once))
    print(f"{'chunks in one read':24}", *(f"{each:12.2f}" for each in batching))
    print(f"{'median chunk delay, ms':24}", *(f"{each / 1000:12.2f}" for each in delays))
    print(f"load average {os.getloadavg()[0]:.1f}, on {os.cpu_count()} cores")
    return costs


def check_ratios(targets, costs):
    for title, most in ((REQUESTS, 4.5), (CHUNKS, 2)):
        ours = costs["Gearshift", title]
        if theirs := costs.get(("vllm-router", title)):
            targets.at_most(f"times vllm-router's CPU for each {title}", ours / theirs, most, ".2f")
        if theirs := costs.get(("LiteLLM", title)):
            what, ratio = f"times below LiteLLM's CPU for each {title}", theirs / ours
            targets.check(what, f"{ratio:.1f}", "at least 15", met=ratio >= 15)


def check_footprint(targets, folder, upstream):
    with gearshift(folder, upstream) as (url, pid):
        time.sleep(2)
        before = cpu_seconds(pid)
        time.sleep(IDLE_SECONDS)
        targets.at_most("idle CPU", (cpu_seconds(pid) - before) / IDLE_SECONDS, 0.01, ".2%")
        targets.at_most("idle memory, MB", rss_mb(pid), 100, ".0f")
        run = uvloop.run(measure(url, pid, CROWD, seconds=60))
        targets.check("whole streams", str(run.answered), "1000", met=run.answered == 1000)
        targets.check(
            "flowing at once", str(run.most_at_once), "1000", met=run.most_at_once == 1000
        )
        targets.at_most("peak memory with them, MB", run.peak_mb, 200, ".0f")


def seconds_to_health(folder, upstream):
    (folder / "start.yaml").write_text(yaml.safe_dump(gearshift_config(upstream)))
    port, began = free_port(), time.monotonic()
    command = [*GEARSHIFT, "serve", "--config", "start.yaml", "--port", str(port)]
    with (
        serving(command, port, folder / "start.log"),
        socket.create_connection(("127.0.0.1", port), timeout=60) as connection,
    ):
        connection.sendall(b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 200"
        return time.monotonic() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rivals", nargs="*", choices=PROXIES, default=list(PROXIES))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    names = [name for name in PROXIES if name in (*options.rivals, "Gearshift")]
    allow_many_connections()

    targets, port = Targets(), free_port()
    upstream = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ.update(GEARSHIFT_CACHE_DIR=str(DEV_CACHE / "cache"), GEARSHIFT_STATE_DIR=scratch)
        mock = [sys.executable, ROOT / "benchmarks/overhead/mock.py", str(port)]
        with serving(mock, port, folder / "mock.log"):
            check_ratios(targets, compare(folder, upstream, names, options.rounds))
            check_footprint(targets, folder, upstream)
            seconds = median(seconds_to_health(folder, upstream) for _ in range(3))
            targets.at_most("seconds from launch to /health", seconds, 2, ".2f")
    targets.exit()


main()
