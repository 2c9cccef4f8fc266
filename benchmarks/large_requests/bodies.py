"""Requests at the gateway's limits, in each dialect and shape. Each is made when it is sent."""

import base64
import io
import random

from PIL import Image

from benchmarks.large_requests.sink import CONTROL_TOKEN, SEARCH_FIRST
from gateway.api.chat.prompt import MAX_MESSAGES
from gateway.api.chat.request import MAX_TOOLS
from gateway.api.embeddings import MAX_INPUTS
from gateway.api.validation import MAX_VALUES
from gateway.config.schema import Limits

BYTES = Limits().max_body - 2**19  # The rest is room for the JSON around the filling.
VALUES = MAX_VALUES - 20_000

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"


def text(size=BYTES, unit="word "):
    return unit * (size // len(unit.encode()))


def said(content):
    return [{"role": "user", "content": content}]


def turns():
    content = text(BYTES // MAX_MESSAGES - 40)
    roles = ("user", "assistant")
    return [{"role": roles[at % 2], "content": content} for at in range(MAX_MESSAGES - 1)]


def parts(kind="text"):
    return [{"type": kind, "text": text(3 * BYTES // VALUES - 36)}] * (VALUES // 3)


def schema(properties):
    fields = {f"field_{at}": {"type": "string"} for at in range(properties)}
    return {"type": "object", "properties": fields}


def functions(key="parameters"):
    each = schema(VALUES // MAX_TOOLS // 2 - 8)
    return [{"name": f"tool_{at}", key: each} for at in range(MAX_TOOLS)]


def tools(functions):
    return [{"type": "function", "function": each} for each in functions]


def deferred_tools():
    deferred = {"type": "function", "defer_loading": True, "description": text(2**14)}
    return [{"type": "tool_search"}, *(deferred | each for each in functions())]


def image(size):
    """Noise, so that its file has about this size in base64."""
    side, file = int((size / 4.05) ** 0.5), io.BytesIO()
    noise = random.Random(0).randbytes(3 * side * side)
    Image.frombytes("RGB", (side, side), noise).save(file, "PNG", compress_level=0)
    return base64.b64encode(file.getvalue()).decode()


def images(count):
    url = f"data:image/png;base64,{image(BYTES // count)}"
    return [{"type": "image_url", "image_url": {"url": url}}] * count


def biases(count=VALUES):
    return {str(token): -1.5 for token in range(count)}


def chat(content="Hi", **fields):
    return CHAT, {"model": "chat", "messages": said(content), "max_tokens": 1} | fields


def completion(prompt, **fields):
    return COMPLETIONS, {"model": "chat", "prompt": prompt, "max_tokens": 1} | fields


def response(input="Hi", **fields):
    return RESPONSES, {"model": "chat", "input": input, "max_output_tokens": 1} | fields


def message(content="Hi", route=MESSAGES, **fields):
    return route, {"model": "chat", "messages": said(content), "max_tokens": 1} | fields


def ollama(route, **fields):
    return f"/api/{route}", {"model": "chat", "options": {"num_predict": 1}} | fields


def embeddings(input, route=EMBEDDINGS, **fields):
    return route, {"model": "embedder", "input": input} | fields


def batch():
    return [text(BYTES // MAX_INPUTS)] * MAX_INPUTS


def json_schema(schema):
    return {"type": "json_schema", "json_schema": {"schema": schema}}


EMBEDDING_BATCHES = {
    "embeddings as floats": lambda: embeddings(["word"] * MAX_INPUTS),
    "embeddings in base64": lambda: embeddings(["word"] * MAX_INPUTS, encoding_format="base64"),
    "embeddings, shortened": lambda: embeddings(["word"] * MAX_INPUTS, dimensions=4000),
    "embeddings for Ollama": lambda: embeddings(["word"] * MAX_INPUTS, "/api/embed"),
}

AT_THE_LIMIT = {
    "chat: one text": lambda: chat(text()),
    "chat: one text, in gzip": lambda: chat(text()),
    "chat: one text, with a broken byte": lambda: chat(text()),
    "chat: one text of Chinese": lambda: chat(text(unit="中文")),
    "chat: one text with an emoji": lambda: chat(text() + "😀"),
    "chat: one text of short lines": lambda: chat(text(2 * BYTES // 3, "a\n")),
    "chat: quoted control tokens": lambda: chat(text(unit=text(200) + CONTROL_TOKEN)),
    "chat: messages": lambda: chat(messages=turns()),
    "chat: messages, truncated": lambda: chat(messages=turns(), truncate=True),
    "chat: messages, continued": lambda: chat(messages=turns()[:-1], continue_final_message=True),
    "chat: parts": lambda: chat(parts()),
    "chat: tools": lambda: chat(tools=tools(functions())),
    "chat: tools, one required": lambda: chat(
        tools=tools(functions()[:32]), tool_choice="required"
    ),
    "chat: one tool": lambda: chat(tools=tools([{"name": "a", "parameters": schema(VALUES // 2)}])),
    "chat: a schema": lambda: chat(response_format=json_schema(schema(30_000))),
    "chat: one image": lambda: chat(images(1)),
    "chat: images": lambda: chat(images(500)),
    "chat: logit_bias": lambda: chat(logit_bias=biases()),
    "chat: an unknown field": lambda: chat(extra_body={"mine": [[]] * (VALUES // 2)}),
    "chat: template variables": lambda: chat(chat_template_kwargs={"a": [[]] * (VALUES // 2)}),
    "completions: one text": lambda: completion(text()),
    "completions: echoed": lambda: completion(text(), echo=True, stream=True),
    "completions: token ids": lambda: completion([12345] * VALUES),
    "completions: 32 answers": lambda: completion(text(), n=32),
    "responses: one text": lambda: response(text()),
    "responses: items": lambda: response(turns()),
    "responses: parts": lambda: response(said(parts("input_text"))),
    "responses: instructions, streamed": lambda: response(instructions=text(), stream=True),
    "responses: tools": lambda: response(tools=[{"type": "function"} | f for f in functions()]),
    "responses: items, abandoned": lambda: response(turns(), max_output_tokens=8192, stream=True),
    "responses: a search for tools": lambda: response(
        SEARCH_FIRST, tools=deferred_tools(), max_output_tokens=9, stream=True
    ),
    "messages: one text": lambda: message(text()),
    "messages: messages": lambda: message(messages=turns()),
    "messages: parts": lambda: message(parts()),
    "messages: tools": lambda: message(tools=functions("input_schema")),
    "messages: counting": lambda: message(text(), f"{MESSAGES}/count_tokens"),
    "ollama: one text": lambda: ollama("generate", prompt=text()),
    "ollama: messages": lambda: ollama("chat", messages=turns()),
    "ollama: tools": lambda: ollama("chat", messages=said("Hi"), tools=tools(functions())),
    "ollama: one image": lambda: ollama("generate", prompt="Hi", images=[image(BYTES)]),
    "tokenize: one text": lambda: ("/tokenize", {"model": "chat", "prompt": text()}),
    "embeddings: texts": lambda: embeddings(batch()),
    "embeddings: token ids": lambda: embeddings([[1234] * (VALUES // MAX_INPUTS)] * MAX_INPUTS),
    "rerank: documents": lambda: (RERANK, {"query": "Which?", "documents": batch()}),
}

LONG_REPLIES = {
    "chat: 8,192 logprobs": lambda: chat(max_tokens=8192, logprobs=True, top_logprobs=20),
    "chat: 32 long answers": lambda: chat(max_tokens=2048, n=32),
    "responses: 8,192 logprobs, streamed": lambda: response(
        max_output_tokens=8192, top_logprobs=20, stream=True
    ),
}

# Each is about 1 MB, and takes several times that once it is read.
QUEUED = {
    "logit_bias": lambda: chat(logit_bias=biases(70_000)),
    "token ids": lambda: completion([12345] * 160_000),
    "a text with an emoji": lambda: message(text(2**20) + "😀"),
    "tools": lambda: response(tools=[{"type": "function"} | f for f in functions()[:64]]),
}
