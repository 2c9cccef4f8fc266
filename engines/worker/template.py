"""Renders a request through a model's chat template."""

import json
from contextlib import suppress
from itertools import count
from typing import Any

from engines.errors import Refused
from engines.templates.analysis import markup_of
from engines.templates.jinja import compile_template
from engines.templates.samples import with_parts
from engines.worker.request import RequestFields

# For weights that have no template. llama-server falls back on the same form.
CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "<|im_start|>assistant\n"
)


class Template:
    def __init__(self, source: str) -> None:
        self.source = source
        self.markup = markup_of(source)
        self.compiled = compile_template(source)

    def render(self, request: RequestFields, *, bos: str, eos: str) -> str:
        """The prompt, up to where the answer begins."""
        variables = dict(request.chat_template_kwargs)
        if request.reasoning_effort:
            variables.setdefault("reasoning_effort", request.reasoning_effort)
            variables.setdefault("enable_thinking", request.reasoning_effort != "none")
        if "enable_thinking" in variables:  # DeepSeek's and Kimi's templates have another name.
            variables.setdefault("thinking", variables["enable_thinking"])
        variables |= {"add_generation_prompt": True, "bos_token": bos, "eos_token": eos}
        variables.pop("tools", None)
        try:
            messages = self.messages(request.messages)
            try:
                return self.compiled.render(
                    variables, messages=messages, tools=request.tools or None
                )
            except TypeError:
                if request.tools:
                    raise
                # A template that is only for tools loops over them, which llama.cpp leaves unset.
                return self.compiled.render(variables, messages=messages)
        except Refused:
            raise
        except Exception as error:  # A template can fail in any way that Python can.
            raise Refused(f"The model's chat template rejects these messages: {error}") from None

    def messages(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The messages in the form that the template reads."""
        ids: dict[str, str] = {}
        numbers = count()
        plain = [_plain(message) for message in messages]
        for message in plain:
            if "tool_calls" in message:
                message["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
            if self.markup.calls and self.markup.calls.named_by_id:
                for call in message.get("tool_calls", ()):
                    named = f"functions.{call['function']['name']}:{next(numbers)}"
                    ids[call.get("id", "")], call["id"] = named, named
                if message.get("tool_call_id") in ids:
                    message["tool_call_id"] = ids[message["tool_call_id"]]
        return list(map(with_parts, plain)) if self.markup.needs_parts else plain

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"].get("arguments") or "{}"
        if not (self.markup.calls and self.markup.calls.arguments_as_text):
            with suppress(ValueError, TypeError):
                arguments = json.loads(arguments)
        return {**call, "function": {**call["function"], "arguments": arguments}}


def _plain(message: dict[str, Any]) -> dict[str, Any]:
    # Templates test whether a key is there, not whether it holds anything.
    message = {key: value for key, value in message.items() if value not in (None, [])}
    message["content"] = _text(message.get("content", ""))
    if message.get("role") == "developer":
        message["role"] = "system"
    return message


def _text(content: str | list[dict[str, Any]]) -> str:
    if isinstance(content, str):
        return content
    if any(part["type"] not in ("text", "refusal") for part in content):
        raise Refused("This engine reads text only.")
    return "\n".join(part[part["type"]] for part in content)
