"""A simulated engine with every quirk seen in a real one, all at once.

It refuses what the strictest engine refuses, and answers as oddly as the oddest. Its tokens are
words. A prompt with `[think]` gets reasoning first, one with `[calls]` gets a call to each tool,
and one with `[cut]` gets a stream that just stops.
"""

import argparse
import asyncio
import json
import random
import sys
import uuid
import zlib

from aiohttp import web

CONTEXT = 2048
WORDS = [" the", " café", " 猫", " sat", " 🙂", " on", " a", " mat", ",", " and", " slept", " well"]
ANSWER_TOKENS = 40
THOUGHT = ["Let", " me", " think."]


def quirky_variant(**settings):
    command = [sys.executable, __file__, "--socket", "{socket}"]
    variant = {"engine": "command", "command": command, "remote_model": "quirky.gguf"}
    return variant | {"context": CONTEXT, "supports": {"continuation": True}, **settings}


def complaint(body):
    messages = body.get("messages", [])
    faults = {
        "null is not a value": any(None in each.values() for each in (body, *messages)),
        "`tools` must not be empty": body.get("tools") == [],
        "`tool_choice` needs `tools`": "tool_choice" in body and "tools" not in body,
        "`n` must be 1": body.get("n", 1) != 1,
        "`top_p` must be above 0": body.get("top_p") == 0,
        "`stop` must be a list of texts": not all(body.get("stop", [])) or body.get("stop") == "",
        "`stream_options` needs `stream`": "stream_options" in body and not body.get("stream"),
        "unknown role": any(message["role"] == "developer" for message in messages),
        "content must be a string": any(not isinstance(m.get("content"), str) for m in messages),
        "`continue_final_message` needs `add_generation_prompt: false`": (
            body.get("continue_final_message") and body.get("add_generation_prompt", True)
        ),
    }
    return next((message for message, found in faults.items() if found), None)


def instance_of(schema):
    if "enum" in schema:
        return schema["enum"][0]
    if schema.get("type", "object") == "object":
        return {name: instance_of(each) for name, each in schema.get("properties", {}).items()}
    return {"string": "café", "integer": 7, "boolean": True}[schema["type"]]


def in_pieces(value):
    text = json.dumps(value, ensure_ascii=False)
    return [text[start : start + 4] for start in range(0, len(text), 4)]


def prose(body, prompt, written):
    """Repeatable if it is greedy or has a seed."""
    greedy = body.get("temperature", 0.8) == 0 or body.get("top_k") == 1
    dice = random.Random(zlib.crc32(prompt.encode()) if greedy else body.get("seed"))
    forced = [int(token) for token, bias in body.get("logit_bias", {}).items() if bias == 100]
    words = [WORDS[token % len(WORDS)] for token in forced] or WORDS
    return [dice.choice(words) for _ in range(ANSWER_TOKENS)][written:]


def calls(body, prompt):
    """Without indexes; without ids after the first."""
    choice = body.get("tool_choice", "auto")
    functions = [tool["function"] for tool in body.get("tools", [])]
    if isinstance(choice, dict):
        functions = [each for each in functions if each["name"] == choice["function"]["name"]]
    elif "[calls]" not in prompt:
        functions = functions[:1] if choice == "required" else []
    for number, function in enumerate(functions):
        first = {"function": {"name": function["name"]}} | ({} if number else {"id": "0"})
        yield {"tool_calls": [first]}
        for piece in in_pieces(instance_of(function["parameters"])):
            yield {"tool_calls": [{"function": {"arguments": piece}}]}


def answer(body, prompt, written):
    thinks = "[think]" in prompt and body.get("chat_template_kwargs", {}).get("enable_thinking", 1)
    deltas = [{"reasoning": word} for word in THOUGHT] if thinks else []
    if made := list(calls(body, prompt)):
        return deltas + made
    if wanted := body.get("response_format"):
        tokens = in_pieces(instance_of(wanted.get("json_schema", {}).get("schema", {})))
    else:
        tokens = prose(body, prompt, written)
    return deltas + [{"content": token} for token in tokens]


def cut_short(deltas, body):
    """Tool calls finish as `stop`, and `max_completion_tokens` is ignored."""
    text = ""
    for count, delta in enumerate(deltas[: body.get("max_tokens")]):
        before, text = len(text), text + delta.get("content", "")
        for stop in body.get("stop", []):
            if stop in text:
                last = {"content": text[before : text.index(stop)]}
                return [*deltas[:count], last], {"finish_reason": "stop", "stop_reason": stop}
    reason = "length" if len(deltas) > body.get("max_tokens", CONTEXT) else "stop"
    return deltas[: body.get("max_tokens")], {"finish_reason": reason, "stop_reason": None}


def logprobs(token):
    """Twenty alternatives, whatever was asked; in the chat form, whatever the route."""
    others = [{"id": rank, "token": f"t{rank}", "logprob": -1.0 - rank} for rank in range(19)]
    scored = {"id": 0, "token": token, "logprob": -0.5}
    return {"content": [scored | {"top_logprobs": [*others, scored]}]}


def chunks(body, deltas, ending, prompt_tokens):
    """The last token shares a chunk with the finish, and usage comes unasked."""
    chat = "messages" in body
    if chat:
        yield {"choices": [{"index": 0, "delta": {"role": "assistant", "content": None}}]}
    for delta in deltas:
        choice = {"delta": delta} if chat else {"text": delta["content"]}
        if "logprobs" in body and delta.get("content"):
            choice["logprobs"] = logprobs(delta["content"])
        choice |= ending if delta is deltas[-1] else {"finish_reason": None}
        yield {"choices": [{"index": 0, "token_ids": None, **choice}]}
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": len(deltas)}
    yield {"choices": [], "usage": usage, "timings": {"predicted_ms": 1.0}}


def refuse(message, status=400):
    error = {"object": "error", "message": message, "type": "BadRequestError", "code": status}
    return web.json_response(error, status=status)


async def generate(request):
    body = await request.json()
    if body["model"] != "quirky.gguf":
        return refuse("No such model.", 404)
    if message := complaint(body):
        return refuse(message)
    texts = [message["content"] for message in body.get("messages", [])] or [str(body["prompt"])]
    written = 0
    if body.get("continue_final_message"):
        begun = texts.pop()
        written = len(begun.replace(",", " ,").split())
    prompt = " ".join(texts)
    prompt_tokens = len(prompt.split()) + len(texts) + written
    prompt_tokens += len(json.dumps(body.get("tools", ""))) // 4
    if prompt_tokens + body.get("max_tokens", 1) > CONTEXT:
        return refuse(
            f"This model's maximum context length is {CONTEXT} tokens. However, you requested "
            f"more ({prompt_tokens} in the messages, {body.get('max_tokens')} in the completion)."
        )

    sent = list(chunks(body, *cut_short(answer(body, prompt, written), body), prompt_tokens))
    wire = b": warming up\r\n\r\n"
    for chunk in sent[:4] if "[cut]" in prompt else sent:  # There is never a [DONE].
        chunk |= {"id": uuid.uuid4().hex, "model": "/models/quirky.gguf", "system_fingerprint": "b"}
        wire += b"data:%b\r\n\r\n" % json.dumps(chunk, ensure_ascii=False).encode()
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    for start in range(0, len(wire), 61):  # Splits lines, line ends and characters.
        await response.write(wire[start : start + 61])
        await asyncio.sleep(0)
    return response


async def models(request):
    return web.json_response({"data": [{"id": "quirky.gguf"}]})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--socket", required=True)
    app = web.Application()
    app.router.add_post("/v1/chat/completions", generate)
    app.router.add_post("/v1/completions", generate)
    app.router.add_get("/v1/models", models)
    web.run_app(app, path=parser.parse_args().socket, handler_cancellation=True, access_log=None)


if __name__ == "__main__":
    main()
