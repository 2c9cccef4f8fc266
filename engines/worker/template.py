"""Renders a request through a model's chat template."""

import hashlib
import json
from contextlib import suppress
from typing import Any

from engines.errors import Refused
from engines.templates.jinja import compile_template
from engines.worker.markup import call_form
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
        self.call_form = call_form(source)
        self._template = compile_template(source)

    def render(self, request: RequestFields, *, bos: str, eos: str) -> str:
        """The prompt, up to where the answer begins."""
        variables = dict(request.chat_template_kwargs)
        if request.reasoning_effort:
            variables.setdefault("reasoning_effort", request.reasoning_effort)
            variables.setdefault("enable_thinking", request.reasoning_effort != "none")
        try:
            return self._template.render(
                variables,
                messages=[self._message(message) for message in request.messages],
                tools=request.tools or None,
                add_generation_prompt=True,
                bos_token=bos,
                eos_token=eos,
            )
        except Refused:
            raise
        except Exception as error:  # A template can fail in any way that Python can.
            raise Refused(f"The model's chat template rejects these messages: {error}") from None

    def _message(self, message: dict[str, Any]) -> dict[str, Any]:
        # Templates test whether a key is there, not whether it holds anything.
        message = {key: value for key, value in message.items() if value not in (None, [])}
        message["content"] = _text(message.get("content", ""))
        if message.get("role") == "developer":
            message["role"] = "system"
        if "tool_calls" in message:
            message["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        if "tool_call_id" in message:
            message["tool_call_id"] = self._call_id(message["tool_call_id"])
        return message

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"].get("arguments") or "{}"
        with suppress(ValueError, TypeError):
            arguments = json.loads(arguments)
        function = {**call["function"], "arguments": arguments}
        return {**call, "id": self._call_id(call.get("id", "")), "function": function}

    def _call_id(self, original: str) -> str:
        """Mistral's templates refuse an id that is not nine letters and digits."""
        if self.call_form and self.call_form.is_mistral:
            return hashlib.sha256(original.encode()).hexdigest()[:9]
        return original


def _text(content: str | list[dict[str, Any]]) -> str:
    if isinstance(content, str):
        return content
    if any(part["type"] not in ("text", "refusal") for part in content):
        raise Refused("This engine reads text only. Send images and audio to another variant.")
    return "\n".join(part[part["type"]] for part in content)
