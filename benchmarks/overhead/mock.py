"""An engine that costs almost nothing, so that the proxy in front of it is what is measured."""

import asyncio
import json
import re
import sys
import time
from typing import ClassVar, cast

import uvloop

MODEL = "mock"
KEY = "sk-overhead-benchmark-only"
CHAT_PATH = "/v1/chat/completions"
CHUNKS = 100
REPLY = "The quick brown fox jumps over the lazy dog."
# Only this prompt gets paced tokens, so a proxy may stream from the engine for any request.
PACED_PROMPT = "Count slowly."
# With this too, answers stop after one token until that many have begun. A stream lasts only a
# second, so without it the first of a large crowd would end before the last had connected.
MUSTER_PROMPT = "Wait for {} others."
MUSTER = re.compile(MUSTER_PROMPT.format(r"(\d+)").encode())
MUSTER_SECONDS = 20  # after which those that are there go on, and the count shows it
DONE = b"data: [DONE]\n\n"
CHUNK_SECONDS = 0.01
LIFETIME_SECONDS = 3600  # in case whoever started it is killed
# Each streamed token holds its position and the monotonic time (us) it was sent at.
TOKEN = re.compile(rb"#(\d+)@(\d+);")


def dumps(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def now_us() -> int:
    return time.monotonic_ns() // 1000


def completion(kind: str, choice: dict[str, object], **extra: object) -> bytes:
    head = {"id": "chatcmpl-8f14e45fceea167a", "object": kind, "created": 1750000000}
    return dumps({**head, "model": MODEL, "choices": [{"index": 0, **choice}], **extra})


def event(delta: dict[str, str], finish: str | None = None, **extra: object) -> bytes:
    choice: dict[str, object] = {"delta": delta, "finish_reason": finish}
    return b"data: %b\n\n" % completion("chat.completion.chunk", choice, **extra)


def usage(tokens: int) -> dict[str, int]:
    return {"prompt_tokens": 9, "completion_tokens": tokens, "total_tokens": 9 + tokens}


def response(body: bytes, status: bytes = b"200 OK") -> bytes:
    head = b"HTTP/1.1 %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
    return head % (status, len(body)) + body


def http_chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


MESSAGE = {"role": "assistant", "content": REPLY}
MODELS = [{"id": MODEL, "object": "model", "created": 1750000000, "owned_by": "mock"}]
GET_ROUTES = {
    b"/health": response(dumps({"status": "ok"})),
    b"/v1/models": response(dumps({"object": "list", "data": MODELS})),
}
NOT_FOUND = response(dumps({"error": {"message": "not found"}}), b"404 Not Found")
WHOLE_REPLY = response(
    completion("chat.completion", {"message": MESSAGE, "finish_reason": "stop"}, usage=usage(10))
)
STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n"
    b"cache-control: no-cache\r\ntransfer-encoding: chunked\r\n\r\n"
) + http_chunk(event({"role": "assistant", "content": ""}))
STREAM_TOKEN = event({"content": "#%d@%d;"})
STREAM_TAIL = (
    http_chunk(event({}, "stop", usage=usage(CHUNKS))) + http_chunk(DONE) + http_chunk(b"")
)
SHORT_STREAM = (
    STREAM_HEAD
    + http_chunk(event({"content": REPLY}) + event({}, "stop", usage=usage(10)) + DONE)
    + http_chunk(b"")
)
CONTENT_LENGTH = re.compile(rb"\r\ncontent-length:\s*(\d+)", re.IGNORECASE)
WANTS_STREAM = re.compile(rb'"stream"\s*:\s*true')


class Engine(asyncio.Protocol):
    """Just enough HTTP/1.1: keep-alive, Content-Length bodies, no pipelining."""

    transport: asyncio.Transport
    mustered: ClassVar[list["Engine"]] = []

    def __init__(self) -> None:
        self.buffer = bytearray()
        self.loop = asyncio.get_running_loop()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.buffer += data
        head_end = self.buffer.find(b"\r\n\r\n")
        if head_end < 0:
            return
        head = bytes(self.buffer[:head_end])
        length = CONTENT_LENGTH.search(head)
        end = head_end + 4 + (int(length[1]) if length else 0)
        if len(self.buffer) < end:
            return
        method, _, rest = head.partition(b" ")
        path = rest.partition(b" ")[0]
        if method != b"POST" or path != CHAT_PATH.encode():
            self.transport.write(GET_ROUTES.get(path, NOT_FOUND))
        elif not WANTS_STREAM.search(self.buffer, head_end, end):
            self.transport.write(WHOLE_REPLY)
        elif self.buffer.find(PACED_PROMPT.encode(), head_end, end) < 0:
            self.transport.write(SHORT_STREAM)
        elif others := MUSTER.search(self.buffer, head_end, end):
            self.transport.write(STREAM_HEAD + http_chunk(STREAM_TOKEN % (0, now_us())))
            self.muster(int(others[1]))
        else:
            self.transport.write(STREAM_HEAD)
            self.loop.call_later(CHUNK_SECONDS, self.send_token, 0)
        del self.buffer[:end]

    def muster(self, others: int) -> None:
        self.mustered.append(self)
        self.patience = self.loop.call_later(MUSTER_SECONDS, self.set_off)
        if len(self.mustered) > others:
            self.set_off()

    def set_off(self) -> None:
        while self.mustered:
            engine = self.mustered.pop()
            engine.patience.cancel()
            self.loop.call_later(CHUNK_SECONDS, engine.send_token, 1)

    def send_token(self, position: int) -> None:
        if self.transport.is_closing():
            return
        if position == CHUNKS:
            self.transport.write(STREAM_TAIL)
            return
        self.transport.write(http_chunk(STREAM_TOKEN % (position, now_us())))
        self.loop.call_later(CHUNK_SECONDS, self.send_token, position + 1)


async def serve(port: int) -> None:
    await asyncio.get_running_loop().create_server(Engine, "127.0.0.1", port, backlog=2048)
    await asyncio.sleep(LIFETIME_SECONDS)


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
