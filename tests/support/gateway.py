"""A real gateway process for a test or a benchmark, and simulated variants to put in it."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import openai
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

SIM_ENGINE = Path(__file__).with_name("sim_engine.py")
GEARSHIFT = [sys.executable, "-m", "gateway"]


def sim_variant(name="sim", sim=None, **settings):
    """A `command` variant that runs sim_engine.py. `sim` holds its flags, such as `speed`."""
    command = [sys.executable, str(SIM_ENGINE), "--socket", "{socket}", "--name", name]
    for flag, value in (sim or {}).items():
        text = json.dumps(value) if isinstance(value, dict) else str(value)
        command += [f"--{flag.replace('_', '-')}", text]
    return {"engine": "command", "command": command, "supports": {"continuation": True}, **settings}


def sim_events(path, what):
    """What the simulated engines given `events=path` have noted."""
    lines = Path(path).read_text().split("\n")[:-1] if Path(path).exists() else []
    return [event for event in map(json.loads, lines) if event["what"] == what]


def words(count):
    """A simulated engine's whole answer."""
    return "".join(f" w{position}" for position in range(count))


def eventually(condition, seconds=60):
    """Wait for a true value, and return it."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(0.05)
    return value


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Gateway:
    """`http` is an httpx client and `openai` the SDK's, both with the key, if there is one."""

    def __init__(self, process, folder, key):
        self.process = process
        self.config_file = folder / "gearshift.yaml"
        self._log_file = folder / "gateway.log"
        self.port = int(eventually(self._announced_port, 240))
        self.url = f"http://127.0.0.1:{self.port}"
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=280, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "-", max_retries=0)

    def _announced_port(self):
        assert self.process.poll() is None, f"the gateway exited:\n{self.log()}"
        port = re.search(r"Listening on http://\S+:(\d+)", self.log())
        return port and port[1]

    def log(self):
        return self._log_file.read_text()

    def status(self):
        return self.http.get("/admin/status").raise_for_status().json()

    def variant(self, name, model=None):
        """A variant's entry in /admin/status, or an empty one while weights are being read."""
        models = [m for m in self.status()["models"] if model in (None, m["name"])]
        return next((v for m in models for v in m["variants"] if v["name"] == name), {})

    def wait_until_ready(self, *variants, seconds=280):
        """Wait for /ready, and for each variant named."""

        def ready():
            states = [self.variant(name).get("state") for name in variants]
            assert not {"failed", "unavailable"} & set(states), self.log()
            return set(states) <= {"ready"} and self.http.get("/ready").is_success

        eventually(ready, seconds)

    def metric(self, name, **labels):
        """The sum of a metric's samples that have these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def chat(self, prompt="Hi", *, model="m", pin=None, headers=None, **fields):
        """One plain request; gives the httpx response."""
        body = {"model": model, "messages": [{"role": "user", "content": prompt}], **fields}
        pinned = {"x-gearshift-variant": pin} if pin else {}
        return self.http.post("/v1/chat/completions", json=body, headers=pinned | (headers or {}))

    def stream(self, prompt="Hi", *, model="m", **fields):
        """One streamed request, with usage; gives the SDK's stream."""
        return self.openai.chat.completions.create(
            model=model,
            messages=[{"role": "user", "content": prompt}],
            stream=True,
            stream_options={"include_usage": True},
            **fields,
        )

    def rewrite_config(self, config):
        self.config_file.write_text(yaml.safe_dump(config, sort_keys=False))

    def descendants(self):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.process.pid).children(recursive=True)
        return []

    def stop(self):
        """Shut down as an operator would, and check that no process is left."""
        self.http.close()
        self.openai.close()
        if self.process.poll() is None:
            descendants = self.descendants()
            self.process.terminate()
            assert self.process.wait(90) == 0, self.log()
            eventually(lambda: not any(map(alive, descendants)), 10)


@contextmanager
def running_gateway(folder, config=None, *, args=(), env=None, key=None, program=GEARSHIFT):
    """Run `gearshift serve` on a free port, with a configuration (a dict) or with `args`."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    command = [*program, "serve", "--port", "0", *args]
    if config:
        (folder / "gearshift.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        command += ["--config", "gearshift.yaml"]
    env = {**os.environ, "GEARSHIFT_STATE_DIR": str(folder / "state"), **(env or {})}
    with (folder / "gateway.log").open("w") as log:
        process = subprocess.Popen(
            command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
    try:
        gateway = Gateway(process, folder, key)
        try:
            yield gateway
        finally:
            gateway.stop()
    finally:
        process.kill()
        process.wait()


def one_model(limits=None, server=None, **variants):
    """A configuration that serves these variants under the name `m`."""
    return {"server": server, "limits": limits, "models": {"m": {"variants": variants}}}


def read_stream(stream, on_chunk=None):
    """The text of one of the SDK's chat streams, and its chunks. `on_chunk` gets their count."""
    chunks = []
    for chunk in stream:
        chunks.append(chunk)
        if on_chunk:
            on_chunk(len(chunks))
    return "".join(c.choices[0].delta.content or "" for c in chunks if c.choices), chunks
