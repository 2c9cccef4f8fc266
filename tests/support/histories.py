"""Generated chat histories, and the prompt that an engine is given for one."""

import json
import random
import re
from itertools import count

from llguidance import LLTokenizer
from msgspec import Raw

from engines.base import Instance
from engines.messages import Generation
from engines.spec import Feature, Task
from gateway.api.chat.prompt import ChatPrompt
from gateway.runtime.prompts import Prompter
from gateway.runtime.request import Job, Model
from tests.support import real

WORD = {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks.", "parameters": WORD}}
    for name in ("find", "read_file")
]


def history(seed, *, broken=False):
    """OpenAI's API accepts it, unless it is `broken`: then calls and results need not match."""
    rng, numbers = random.Random(seed), count()

    def text():
        return f"Text{next(numbers)}x"

    def content():
        kind = rng.random()
        if kind < 0.1:
            return [{"type": "text", "text": text()} for _ in range(rng.randint(1, 2))]
        return "" if kind < 0.15 else text()

    def call():
        id = rng.choice(["call_{:024x}", "toolu_01{:x}", "{:09}"]).format(next(numbers))
        arguments = rng.choice(['{{"word": "{}"}}'] * 4 + ['{{"word": "{}', '["{}"]', ""])
        function = {
            "name": rng.choice(["find", "read_file"]),
            "arguments": arguments.format(text()),
        }
        return {"id": id, "type": "function", "function": function}

    def round_of_calls():
        calls = [call() for _ in range(rng.choice([1, 1, 2, 3]))]
        said = {"role": "assistant", "content": rng.choice([None, content()]), "tool_calls": calls}
        if rng.random() < 0.3:
            said["reasoning_content"] = "Hmm."
        results = [{"role": "tool", "tool_call_id": c["id"], "content": content()} for c in calls]
        rng.shuffle(results)
        return [said, *results]

    messages = [{"role": "system", "content": content()} for _ in range(rng.choice([0, 1, 1, 2]))]
    for _ in range(rng.randint(0 if messages else 1, 6)):
        role = rng.choices(["user", "assistant", "calls", "system", "developer"], [8, 4, 5, 1, 1])[
            0
        ]
        messages += round_of_calls() if role == "calls" else [{"role": role, "content": content()}]
    if broken and len(messages) > 1:
        moved = messages.pop(rng.randrange(len(messages)))
        if rng.random() < 0.5:
            messages.insert(rng.randrange(len(messages)), moved)
    return messages


def texts_in(value):
    return set(re.findall(r"Text\d+x", json.dumps(value)))


def smol_encoder(*, special):
    """Unless `special`, this tokenizer has no control tokens, and so reads them as plain text."""
    document = json.loads((real.smol_folder() / "tokenizer.json").read_bytes())
    document["added_tokens"] = document["added_tokens"] if special else []
    return LLTokenizer(json.dumps(document), eos_token=0).tokenize_str


def job_for(prompt, *, needs=(), **fields):
    model = Model(name="m", adapter=None, task=Task.CHAT, defaults={}, features=frozenset(Feature))
    needs = frozenset([*needs, Feature.VISION] if prompt.has_media else needs)
    known = {"size_bytes": len(prompt.json), "prompt_tokens": prompt.tokens}
    return Job(id="1", model=model, needs=needs, outline=prompt.outline, **known | fields)


def read(messages):
    return ChatPrompt.read(Raw(json.dumps(messages).encode()), may_fetch=False, continued=False)


class Rendering(Instance):
    """An engine that only renders. It keeps the last prompt that it was asked to count."""

    def __init__(self, render):
        self.render = render

    async def count_tokens(self, request):
        self.request, self.prompt = request, await self.render(request)

    generate = wait = stop = None


async def prompt_for(messages, engine, rules, *, tools):
    """What a `Rendering` engine makes of a client's messages, once the gateway has fitted them."""
    prompt = read(messages)
    request = Generation("chat", {"messages": prompt.json} | ({"tools": TOOLS} if tools else {}))
    prompter = Prompter(engine, rules, job_for(prompt), frozenset(Feature))
    await prompter.learn(request)
    await prompter.count_tokens(request)
    return engine.prompt
