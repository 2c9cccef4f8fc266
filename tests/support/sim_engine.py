"""A simulated engine: an OpenAI server with a chosen speed curve, and faults on request.

Every answer counts words, " w0 w1 w2", up to `max_tokens`, so a test can see a token lost or
repeated. Given the start of an answer to continue, it counts on from there. With
`[think:5]` in the prompt, the first five words are reasoning.

A prompt may ask for a fault before a given token: `[die:NAME@5]`, and likewise `hang`, `cut`
(the stream just ends) and `error`. Only the engine called NAME obeys; `*` means every engine.
"""

import argparse
import asyncio
import bisect
import json
import mmap
import os
import re
import struct
import sys
import time
from pathlib import Path

from aiohttp import web

FAULT = re.compile(r"\[(die|hang|cut|error):([^@\]]+)@(\d+)\]")
THINK = re.compile(r"\[think:(\d+)\]")
DEFAULT_TOKENS = 16


class Device:
    """Compute that several engine processes share, in equal time slices, through a file."""

    SEATS = 256

    def __init__(self, path):
        with Path(path).open("a+b") as file:
            file.truncate(8 * self.SEATS)
            self.busy_until = mmap.mmap(file.fileno(), 0)

    def stretch(self, seconds):
        """How long work of this length takes, given the other engines now at work."""
        now, seat = time.monotonic(), 8 * (os.getpid() % self.SEATS)
        struct.pack_into("d", self.busy_until, seat, 0)
        seconds *= 1 + sum(until > now for until in struct.unpack("256d", self.busy_until))
        struct.pack_into("d", self.busy_until, seat, now + 1.5 * seconds)
        return seconds


class Batch:
    """Continuous batching: each step gives every running request one token."""

    def __init__(self, speed, device):
        self.loads, self.speeds = zip(*sorted(speed.items()), strict=True)
        self.device = device
        self.members = set()
        self.prefill_seconds = 0.0
        self.task = None

    def tokens_per_second(self, load):
        right = bisect.bisect_left(self.loads, load)
        if right in (0, len(self.loads)):
            return self.speeds[min(right, len(self.loads) - 1)]
        share = (load - self.loads[right - 1]) / (self.loads[right] - self.loads[right - 1])
        return self.speeds[right - 1] + share * (self.speeds[right] - self.speeds[right - 1])

    def join(self, ticket, prefill_seconds):
        self.members.add(ticket)
        self.prefill_seconds += prefill_seconds
        if self.task is None or self.task.done():
            self.task = asyncio.create_task(self.run())

    async def run(self):
        due = time.monotonic()
        while members := list(self.members):
            seconds = self.prefill_seconds + len(members) / self.tokens_per_second(len(members))
            self.prefill_seconds = 0.0
            due += self.device.stretch(seconds) if self.device else seconds
            await asyncio.sleep(due - time.monotonic())
            for ticket in members:
                ticket.release()


def text_of(content):
    if isinstance(content, list):
        return " ".join(p.get("text", "") if isinstance(p, dict) else str(p) for p in content)
    return content or ""


def event(value):
    return b"data: %b\n\n" % json.dumps(value).encode()


class Engine:
    def __init__(self, options):
        self.options = options
        self.running = 0
        device = Device(options.device) if options.device else None
        speed = {int(load): rate for load, rate in json.loads(options.speed).items()}
        self.batch = Batch(speed, device) if speed else None

    def note(self, what, **details):
        if self.options.events:
            line = {"what": what, "name": self.options.name, "pid": os.getpid(), **details}
            with Path(self.options.events).open("a") as file:
                file.write(json.dumps({**line, "time": time.time()}) + "\n")

    async def generate(self, request):
        body = await request.json()
        chat = "messages" in body
        parts = [text_of(m.get("content")) for m in body["messages"]] if chat else [body["prompt"]]
        if chat and (thought := body["messages"][-1].get("reasoning_content")):
            parts[-1] = thought + parts[-1]
        prompt = " ".join(map(text_of, parts))
        prompt_tokens = len(prompt.split())
        self.note("request", body=body, headers=dict(request.headers))
        if prompt_tokens >= self.options.context:
            error = {"type": "exceed_context_size_error", "message": "The prompt is too long."}
            error |= {"code": 400, "n_prompt_tokens": prompt_tokens, "n_ctx": self.options.context}
            return web.json_response({"error": error}, status=400)

        continuing = body.get("continue_final_message") or not chat
        first = len(re.findall(r"\bw\d+", text_of(parts[-1]))) if continuing else 0
        count = body.get("max_tokens") or DEFAULT_TOKENS
        ours = (self.options.name, "*")
        faults = {int(at): kind for kind, name, at in FAULT.findall(prompt) if name in ours}

        thinks = int(found[1]) if (found := THINK.search(prompt)) else 0

        def chunk(text, finish=None, field="content"):
            choice = {"delta": {field: text}} if chat else {"text": text}
            return event({"choices": [{"index": 0, **choice, "finish_reason": finish}]})

        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        ticket = asyncio.Semaphore(0)
        self.running += 1
        try:
            await response.prepare(request)
            if self.batch:
                self.batch.join(ticket, prompt_tokens / self.options.prompt_speed)
            for position in range(first, first + count):
                if self.batch:
                    await ticket.acquire()
                if position in faults:
                    return await self.fail(faults[position], response)
                field = "reasoning_content" if position < thinks else "content"
                await response.write(chunk(f" w{position}", field=field))
            usage = {"prompt_tokens": prompt_tokens, "completion_tokens": count}
            finish = chunk("", "length" if body.get("max_tokens") else "stop")
            await response.write_eof(
                finish + event({"choices": [], "usage": usage}) + b"data: [DONE]\n\n"
            )
        except (asyncio.CancelledError, ConnectionError):
            self.note("cancelled")
        finally:
            self.running -= 1
            if self.batch:
                self.batch.members.discard(ticket)
        return response

    async def fail(self, kind, response):
        if kind == "die":
            print("CUDA error: a simulated crash", file=sys.stderr, flush=True)
            await asyncio.sleep(0.05)  # lets the tokens already written reach the gateway
            os._exit(1)
        if kind == "hang":
            await asyncio.Event().wait()
        if kind == "error":
            await response.write(event({"error": {"code": 500, "message": "simulated error"}}))
        return response

    async def embed(self, request):
        inputs = (await request.json())["input"]
        data = [{"index": i, "embedding": [len(text), 1.0]} for i, text in enumerate(inputs)]
        return web.json_response({"data": data, "usage": {"prompt_tokens": len(inputs)}})

    async def models(self, request):
        return web.json_response({"object": "list", "data": [{"id": self.options.name}]})

    async def metrics(self, request):
        running = self.running + self.options.outside_load
        return web.Response(
            text=f"vllm:num_requests_running {running}\nvllm:num_requests_waiting 0\n"
            f"vllm:kv_cache_usage_perc {min(1, running / 64)}\n"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--socket")
    parser.add_argument("--port", type=int)
    parser.add_argument("--name", default="sim")
    parser.add_argument("--speed", default="{}", help="total tokens/s by concurrency, as JSON")
    parser.add_argument("--prompt-speed", type=float, default=4000)
    parser.add_argument("--context", type=int, default=1 << 30, help="in words")
    parser.add_argument("--start-seconds", type=float, default=0)
    parser.add_argument("--fail-start", help="print this and exit")
    parser.add_argument("--outside-load", type=int, default=0, help="other clients' requests")
    parser.add_argument("--device", help="a file shared by the engines of one device")
    parser.add_argument("--events", help="a file to append what happens to, as JSON lines")
    options = parser.parse_args()

    engine = Engine(options)
    engine.note("start")
    time.sleep(options.start_seconds)
    if options.fail_start:
        sys.exit(options.fail_start)
    app = web.Application(client_max_size=1 << 26)
    app.router.add_post("/v1/chat/completions", engine.generate)
    app.router.add_post("/v1/completions", engine.generate)
    app.router.add_post("/v1/embeddings", engine.embed)
    app.router.add_get("/v1/models", engine.models)
    app.router.add_get("/metrics", engine.metrics)
    where = {"path": options.socket} if options.socket else {"host": "127.0.0.1"}
    web.run_app(
        app,
        **where,
        port=options.port,
        backlog=2048,
        handler_cancellation=True,
        shutdown_timeout=0.1,
        access_log=None,
    )
    engine.note("stop")


if __name__ == "__main__":
    main()
