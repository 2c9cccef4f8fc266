"""Loads a proxy, checks every reply, and takes the CPU time that the proxy spent."""

import asyncio
import time
from dataclasses import dataclass, field

import aiohttp

from benchmarks.accounting import cpu_seconds, peak_mb
from benchmarks.overhead import mock


@dataclass(frozen=True)
class Workload:
    concurrency: int
    requests: int
    stream: bool = False
    history_bytes: int = 0
    muster: bool = False
    """The engine lets no stream end until all have begun."""
    pin: str = ""

    @property
    def body(self) -> bytes:
        turn = 'Here\'s the café code:\n  print("hello")\n' + "Plain words follow it. " * 85
        messages = [
            {"role": ("user", "assistant")[i % 2], "content": f"{i}. {turn}"}
            for i in range(self.history_bytes // len(turn))
        ]
        question = mock.PACED_PROMPT if self.stream else "Say something short."
        if self.muster:
            question += " " + mock.MUSTER_PROMPT.format(self.concurrency - 1)
        messages.append({"role": "user", "content": question})
        fields = {"max_tokens": mock.CHUNKS, "stream": self.stream}
        return mock.dumps({"model": mock.MODEL, "messages": messages, **fields})


@dataclass
class Run:
    answered: int = 0
    reads: int = 0
    streaming: int = 0
    most_at_once: int = 0
    """Streams whose tokens were flowing. Those that a proxy holds in a queue do not count."""
    chunk_delays_us: list[int] = field(default_factory=list)
    cpu_us: float = 0
    peak_mb: float = 0

    @property
    def cost_us(self) -> float:
        """For each chunk of a stream, its set-up included; otherwise for each request."""
        return self.cpu_us / (len(self.chunk_delays_us) or self.answered)

    @property
    def chunks_per_read(self) -> float:
        """Well above 1, something fell behind and batched, which flatters the cost of a chunk."""
        return len(self.chunk_delays_us) / self.reads


async def measure(url: str, pid: int, work: Workload, seconds: float = 5) -> Run:
    """No request starts after `seconds`. Raises if any reply is not what the mock sent."""
    async with aiohttp.ClientSession(
        url,
        headers={"content-type": "application/json", "accept-encoding": "identity"}
        | {"authorization": f"Bearer {mock.KEY}"}
        | ({"x-gearshift-variant": work.pin} if work.pin else {}),
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_read=120),  # a hang, and not just a slow proxy
    ) as session:
        await _load(session, work, max(64, work.concurrency), seconds)  # code paths, and pools
        before = cpu_seconds(pid)
        run = await _load(session, work, work.requests, seconds)
        await asyncio.sleep(0.1)  # for what the proxy does after replying
        run.cpu_us, run.peak_mb = (cpu_seconds(pid) - before) * 1e6, peak_mb(pid)
        return run


async def _load(session, work: Workload, requests: int, seconds: float) -> Run:
    run, body = Run(), work.body
    tickets, deadline = iter(range(requests)), time.monotonic() + seconds

    async def user(index: int) -> None:
        if work.stream:  # so that streams do not tick in step
            await asyncio.sleep(0.1 * index / work.concurrency)
        while time.monotonic() < deadline and next(tickets, None) is not None:
            async with session.post(mock.CHAT_PATH, data=body, allow_redirects=False) as reply:
                assert reply.status == 200, await reply.text()
                if work.stream:
                    await _read_stream(reply, run)
                else:
                    assert mock.REPLY.encode() in await reply.read(), "the text is missing"
            run.answered += 1

    await asyncio.gather(*map(user, range(work.concurrency)))
    return run


async def _read_stream(reply, run: Run) -> None:
    """Every token must arrive once and in order, and then [DONE]."""
    expected, pending, done = 0, b"", False
    async for data in reply.content.iter_any():
        arrived = mock.now_us()
        lines, _, pending = (pending + data).rpartition(b"\n")
        tokens = mock.TOKEN.findall(lines)
        run.reads += bool(tokens)
        if tokens and not expected:  # A stream that is kept waiting gets its headers too.
            run.streaming += 1
            run.most_at_once = max(run.most_at_once, run.streaming)
        for position, sent in tokens:
            assert not done and int(position) == expected, f"chunk {expected} is out of place"
            run.chunk_delays_us.append(arrived - int(sent))
            expected += 1
        done = done or b"[DONE]" in lines
    run.streaming -= 1
    assert expected == mock.CHUNKS and done, f"a stream ended after {expected} chunks"
