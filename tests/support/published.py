"""Published chat templates, from llama.cpp's source, and turns rendered through them."""

import json
from functools import cache

from engines.templates.markup import MARKER
from engines.worker.request import RequestFields
from engines.worker.template import Template
from tests.support import real

QUESTION = {"role": "user", "content": "What now?"}
THINKING = {"enable_thinking": True}

_STRING = {"type": "string"}
_PROPERTIES = {
    "code": _STRING,
    "zip": _STRING,
    "days": {"type": "integer"},
    "ratio": {"type": "number"},
    "dry_run": {"type": "boolean"},
    "tags": {"type": "array", "items": _STRING},
    "where": {"type": "object", "properties": {"city": _STRING, "floor": {"type": "integer"}}},
}
PARAMETERS = {
    "run_code": {
        "type": "object",
        "properties": {key: schema | {"description": key} for key, schema in _PROPERTIES.items()},
        "required": ["code"],
    },
    "get-time": {"type": "object", "properties": {}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": name, "parameters": schema}}
    for name, schema in PARAMETERS.items()
]
ARGUMENTS = {
    "code": 'if a < b["x"]:\n    print("é😀 </b> {}")\n\n# done',
    "zip": "02134",
    "days": -3,
    "ratio": 0.5,
    "dry_run": False,
    "tags": ["a b", "7"],
    "where": {"city": "Oslo", "floor": 2},
}


def all_names():
    return sorted(path.stem for path in real.tool_template().parent.glob("*.jinja"))


def source_of(name):
    return real.tool_template().with_name(f"{name}.jinja").read_text()


@cache
def template_of(name):
    return Template(source_of(name))


def markers_of(markup):
    return sorted({*MARKER.findall(" ".join(markup.texts())), *markup.endings})


def prompt_of(name, *turns, variables=THINKING):
    request = RequestFields(
        messages=[QUESTION, *turns], tools=TOOLS, chat_template_kwargs=variables
    )
    return template_of(name).render(request, bos="", eos="</s>")


def calls_message(*calls, content="", reasoning=None):
    tool_calls = [
        {"id": f"call0000{n}", "type": "function"}
        | {"function": {"name": name, "arguments": json.dumps(arguments)}}
        for n, (name, arguments) in enumerate(calls)
    ]
    fields = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)
    return {"role": "assistant", "content": content, "tool_calls": tool_calls, **fields}


def turn_of(name, message):
    """How the template prints a message as the last one, from where the model would begin."""
    template = template_of(name)
    text = template.compiled.render(
        THINKING,
        thinking=True,
        messages=template.messages([QUESTION, message]),
        tools=TOOLS,
        add_generation_prompt=False,
        bos_token="",
        eos_token="</s>",
    )
    turn = text.rpartition(QUESTION["content"])[2]
    assert turn.startswith(template.markup.header)
    return turn.removeprefix(template.markup.header).partition("</s>")[0]
