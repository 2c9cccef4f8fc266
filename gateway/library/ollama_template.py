"""Rewrites a Modelfile's TEMPLATE in Jinja, if it is of the kind that describes one turn.

Such a template has `.System`, `.Prompt` and `.Response`, and conditions on them. Ollama fills it
once for each turn, and cuts the last at the answer. One that ranges over `.Messages` is a program
in Go's language, and is not read.
"""

import json
import re
from dataclasses import dataclass
from typing import Self

_ACTION = re.compile(r"\{\{(-\s)?(.*?)(\s-)?\}\}", re.DOTALL)
_VARIABLE = re.compile(r"\$?\.(System|Prompt|Response)")
_CONDITION = re.compile(r"(if|else if) (?:(and|or|not) )?(.+)")
_ANSWER = "{{ turn.Response }}"
_ROLES = frozenset({"system", "user", "assistant", "model"})  # Jinja has these in its messages.

_CHAT = """\
{%- set turn = namespace(System='', Prompt='', Response='') -%}
{%- for message in messages -%}
{%- if message.role != 'assistant' and (turn.Response or (message.role == 'system' and turn.Prompt)) -%}
WHOLE
{%- set turn.System = '' %}{% set turn.Prompt = '' %}{% set turn.Response = '' -%}
{%- endif -%}
{%- if message.role == 'system' -%}
{%- set turn.System = turn.System + ('\\n\\n' if turn.System else '') + message.content -%}
{%- elif message.role == 'assistant' -%}
{%- set turn.Response = turn.Response + ('\\n\\n' if turn.Response else '') + message.content -%}
{%- else -%}
{%- set turn.Prompt = turn.Prompt + ('\\n\\n' if turn.Prompt else '') + message.content -%}
{%- endif -%}
{%- endfor -%}
{%- if turn.Response %}WHOLE{% else %}OPEN{% endif -%}
"""  # noqa: E501


@dataclass(frozen=True)
class TurnTemplate:
    jinja: str
    words: frozenset[str]
    """Those of its own text."""

    @classmethod
    def parse(cls, source: str) -> Self | None:
        """`None` if it is of another kind."""
        tags: list[str] = []
        words: set[str] = set()
        position, trims, depth, opening = 0, False, 0, ""
        # Ollama ends it with the answer unless it has one. An empty action collects the last text.
        source += "{{}}" if ".Response" in source else "{{ .Response }}"
        for action in _ACTION.finditer(source):
            text = source[position : action.start()]
            text = text.lstrip() if trims else text
            text = text.rstrip() if action[1] else text
            position, trims = action.end(), bool(action[3])
            words.update(re.findall(r"\w+", text))
            if (tag := _tag(" ".join(action[2].split()))) is None:
                return None
            tags += [f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if text else "", tag]
            depth += tag.startswith("{% if") - (tag == "{% endif %}")
            if tag == _ANSWER and not opening:
                opening = "".join(tags) + "{% endif %}" * depth
        if depth or "{{ turn.Prompt }}" not in tags or not opening:
            return None
        parts = {"WHOLE": "".join(tags), "OPEN": opening}
        return cls(re.sub("WHOLE|OPEN", lambda name: parts[name[0]], _CHAT), frozenset(words))

    def adds_to(self, published: str) -> bool:
        """True if it says something that the weights' own template does not, like an instruction.

        Otherwise it only restates that one, which also knows of tools and reasoning.
        """
        return any(word not in published for word in self.words if word.lower() not in _ROLES)


def _tag(action: str) -> str | None:
    if variable := _VARIABLE.fullmatch(action):
        return f"{{{{ turn.{variable[1]} }}}}"
    if condition := _CONDITION.fullmatch(action):
        keyword, operator, operands = condition.groups()
        if not all(map(_VARIABLE.fullmatch, operands.split())):
            return None
        names = [f"turn.{name}" for name in _VARIABLE.findall(operands)]
        test = f" {operator} ".join(names) if operator in ("and", "or") else names[0]
        return f"{{% {'if' if keyword == 'if' else 'elif'} {'not ' * (operator == 'not')}{test} %}}"
    if not action or action.startswith("/*"):
        return ""
    return {"else": "{% else %}", "end": "{% endif %}"}.get(action)
