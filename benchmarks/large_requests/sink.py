"""A simulated llama-server that takes a request of any size, and reads it in no time.

It has the routes that the adapter asks about a vocabulary and a template, so that the gateway does
all that it would for a real one. Its vectors have 4,096 dimensions.
"""

import asyncio
import random
import sys

import msgspec
from aiohttp import web
from msgspec import Raw, Struct
from msgspec.json import encode

DIMENSIONS = 4096
STEP_TOKENS, STEP_SECONDS = 8, 0.008  # for each answer, which is faster than any engine writes
CONTROL_TOKEN = "<|im_end|>"
SEARCH_FIRST = "Search first."
"""As a chat's only message, it is answered with a search for tools, and then some text."""

_random = random.Random(0)
_VECTOR = Raw(encode([_random.gauss(0, 0.016) for _ in range(DIMENSIONS)]))
_SEARCH = {"id": "a", "function": {"name": "tool_search", "arguments": '{"query": "field"}'}}
_SCORED = {"token": " word", "logprob": -1.2345678, "bytes": list(b" word")}


class Asked(Struct):
    input: list[Raw] = []
    documents: list[Raw] = []
    content: Raw = Raw(b'""')
    parse_special: bool = True
    messages: Raw = Raw(b"[]")
    max_tokens: int = 1
    n_probs: int = 0


async def asked(request):
    return msgspec.json.decode(await request.read(), type=Asked)


def reply(value):
    return web.Response(body=encode(value), content_type="application/json")


async def generate(request):
    body = await asked(request)
    choice = {"delta": {"content": "1"}, "text": "1"}
    if body.n_probs:
        choice["logprobs"] = {"content": [_SCORED | {"top_logprobs": [_SCORED] * body.n_probs}]}
    usage = {"prompt_tokens": 1, "completion_tokens": body.max_tokens}
    last = {"choices": [{"delta": {}, "finish_reason": "length"}], "usage": usage}
    token = b"data: %b\n\n" % encode({"choices": [choice]})
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    if bytes(body.messages).endswith(b'"%b"}]' % SEARCH_FIRST.encode()):
        await response.write(
            b"data: %b\n\n" % encode({"choices": [{"delta": {"tool_calls": [_SEARCH]}}]})
        )
    for left in range(body.max_tokens, 0, -STEP_TOKENS):
        await response.write(token * min(left, STEP_TOKENS))
        await asyncio.sleep(STEP_SECONDS)
    await response.write_eof(b"data: %b\n\ndata: [DONE]\n\n" % encode(last))
    return response


async def embed(request):
    count = len((await asked(request)).input)
    data = [{"index": index, "embedding": _VECTOR} for index in range(count)]
    return reply({"data": data, "usage": {"prompt_tokens": count}})


async def rerank(request):
    count = len((await asked(request)).documents)
    return reply({"results": [{"index": i, "relevance_score": -1.0} for i in range(count)]})


async def tokenize(request):
    body = await asked(request)
    if b'"with_pieces"' in await request.read():
        return reply({"tokens": [{"piece": CONTROL_TOKEN}] if body.parse_special else []})
    return reply({"tokens": Raw(b"[%b1]" % (b"1234," * (len(body.content) // 4)))})


async def render(request):
    return reply({"prompt": bytes((await asked(request)).messages).decode()})


async def models(request):
    meta = {"n_vocab": 1, "n_ctx": 2**17}
    return reply({"data": [{"id": "sink", "owned_by": "llamacpp", "meta": meta}]})


def main():
    app = web.Application(client_max_size=0)
    app.router.add_get("/v1/models", models)
    app.router.add_post("/v1/chat/completions", generate)
    app.router.add_post("/v1/completions", generate)
    app.router.add_post("/v1/embeddings", embed)
    app.router.add_post("/v1/rerank", rerank)
    app.router.add_post("/tokenize", tokenize)
    app.router.add_post("/apply-template", render)
    options = {"access_log": None, "print": None, "handler_cancellation": True}
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), **options)


if __name__ == "__main__":
    main()
