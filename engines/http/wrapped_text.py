"""A choice or a regex for a server that takes only a schema: the text is asked for within JSON."""

import re
from collections.abc import Callable
from contextlib import aclosing

import msgspec
from msgspec.structs import replace

from engines.constraints.compiler import read_regex
from engines.constraints.expressions import without_assertions
from engines.constraints.patterns import write_pattern
from engines.http.forced_call import Events
from engines.messages import ChoiceConstraint, Delta, Generation, RegexConstraint, SchemaConstraint

_OPENING = re.compile(r'\s*\{\s*"answer"\s*:\s*"')
# Half of a surrogate pair waits for the other half.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}'
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})*"
)


async def as_json_string(
    generate: Callable[[Generation], Events],
    request: Generation,
    wanted: ChoiceConstraint | RegexConstraint,
) -> Events:
    if isinstance(wanted, ChoiceConstraint):
        answer = {"type": "string", "enum": list(wanted.choices)}
    else:
        expression, _ = without_assertions(read_regex(wanted.pattern))
        answer = {"type": "string", "pattern": f"^{write_pattern(expression)}$"}
    schema = {
        "type": "object",  # OpenAI takes nothing else at the root.
        "properties": {"answer": answer},
        "required": ["answer"],
        "additionalProperties": False,
    }
    wrapped = replace(request, constraint=SchemaConstraint(schema, envelope={"strict": True}))
    held, begun = "", False
    async with aclosing(generate(wrapped)) as events:
        async for event in events:
            if isinstance(event, Delta):
                held, text = held + event.text, ""
                if not begun and (opening := _OPENING.match(held)):
                    held, begun = held[opening.end() :], True
                if begun and (ready := _WHOLE_CHARACTERS.match(held)):
                    held, text = held[ready.end() :], msgspec.json.decode(f'"{ready[0]}"')
                if not (text or event.reasoning or event.tool_calls or event.logprobs):
                    continue
                event = replace(event, text=text)
            yield event
