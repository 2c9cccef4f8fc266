"""An Ollama server, which cuts a long prompt short and answers as if nothing had happened.

Only its native API can be told not to. So a request that might not fit is tried there first, for
one token. That costs little, since the prompt is then in its cache.
"""

from collections.abc import Sequence
from typing import Any

import msgspec

from engines.constraints.compiler import as_plain_schema
from engines.constraints.tools import compilable_tools
from engines.errors import ContextOverflow, Refused, Unenforceable
from engines.http import HttpResponse, ServerInstance, plain
from engines.messages import Constraint, Embeddings, Generation, SchemaConstraint, Usage
from engines.offload import compute, if_large
from engines.templates.control_tokens import is_markup

_TEMPLATE_TOKENS = 1024  # An allowance for what its template and a Modelfile add to a prompt.
_CONTROL, _USER_DEFINED = 3, 4  # GGUF's types of token.


class _Trial(msgspec.Struct):
    prompt_eval_count: int = 0


class _Embedded(msgspec.Struct):
    embeddings: list[list[float]]
    prompt_eval_count: int = 0


class _Vocabulary(msgspec.Struct):
    tokens: list[str] | None = msgspec.field(name="tokenizer.ggml.tokens", default=None)
    types: list[int] | None = msgspec.field(name="tokenizer.ggml.token_type", default=None)


class _Shown(msgspec.Struct):
    template: str = ""
    model_info: _Vocabulary = msgspec.field(default_factory=_Vocabulary)


class OllamaInstance(ServerInstance):
    enforces_tool_choice = False

    def payload(self, request: Generation) -> dict[str, Any]:
        body = super().payload(request)
        if body.get("tool_choice") == "none" and request.constraint is None:
            body.pop("tools", None)
        template_values = plain(body.get("chat_template_kwargs"))
        if isinstance(template_values, dict) and template_values.get("enable_thinking") is False:
            body.setdefault("reasoning_effort", "none")
        return body

    async def constraint_fields(self, request: Generation, wanted: Constraint) -> dict[str, Any]:
        if request.kind == "completion":
            raise Unenforceable("Ollama enforces a schema only in chats. Use /v1/chat/completions.")
        if isinstance(wanted, SchemaConstraint):
            wanted = SchemaConstraint(await compute(as_plain_schema, wanted))
        return await super().constraint_fields(request, wanted)

    async def offered(self, tools: Any) -> Any:
        return await compilable_tools(tools)

    async def send(self, request: Generation) -> HttpResponse:
        body, context = await if_large(self.payload, request), await self._context()
        # A token is at least a byte. An answer that outgrows the context loses the prompt too.
        most_tokens = len(await if_large(msgspec.json.encode, body)) + _TEMPLATE_TOKENS
        if context and most_tokens + body.get("max_tokens", context) < context:
            return await super().send(request)

        if "tools" in body:
            body["tools"] = await self.offered(body["tools"])
        path = "/api/chat" if request.kind == "chat" else "/api/generate"
        try:
            trial = await self.client.call(path, await if_large(_native, body), _Trial)
        except ContextOverflow as overflow:
            raise _overflow(context or await self._context()) from overflow
        if context := context or await self._context():
            room = context - trial.prompt_eval_count
            if room <= 0:  # A release that ignores `truncate` gives itself away by a full context.
                raise _overflow(context)
            limit = {"max_tokens": min(room, body.get("max_tokens", room))}
            request = msgspec.structs.replace(request, body=request.body | limit)
        return await super().send(request)

    async def embed(self, inputs: Sequence[str | list[int]]) -> Embeddings:
        if not all(isinstance(text, str) for text in inputs):
            raise Refused("Ollama embeds text, not token ids.")
        body = {"model": self.model, "input": inputs, "truncate": False}
        reply = await self.client.call("/api/embed", body, _Embedded)
        return Embeddings(reply.embeddings, Usage(reply.prompt_eval_count))

    async def control_tokens(self) -> list[str]:
        shown = await self.client.call("/api/show", {"model": self.model, "verbose": True}, _Shown)
        vocabulary = zip(shown.model_info.tokens or (), shown.model_info.types or (), strict=False)
        return [
            token
            for token, type in vocabulary
            if type == _CONTROL
            or (type == _USER_DEFINED and is_markup(token) and token in shown.template)
        ]

    async def _context(self) -> int | None:
        """Known only while the model is loaded, and another client may load it differently."""
        for entry in (await self.client.look_up("/api/ps")).get("models") or ():
            if names_the_model(entry.get("name", ""), self.model):
                return int(entry.get("context_length") or 0) or None
        return None


def names_the_model(listed: str, model: str) -> bool:
    return listed.lower() in (model.lower(), f"{model.lower()}:latest")


def _overflow(context: int | None) -> ContextOverflow:
    return ContextOverflow(
        "The prompt is longer than Ollama's context, and Ollama would have cut it short. Shorten "
        "it, or raise OLLAMA_CONTEXT_LENGTH on that server.",
        context=context,
    )


def _native(body: dict[str, Any]) -> dict[str, Any]:
    trial: dict[str, Any] = {
        name: body[name] for name in ("model", "prompt", "suffix", "tools") if name in body
    }
    if "messages" in body:
        try:
            trial["messages"] = [_native_message(message) for message in plain(body["messages"])]
        except (msgspec.DecodeError, LookupError, TypeError) as error:
            raise Refused(f"Ollama cannot read one of the messages: {error!r}") from None
    if body.get("reasoning_effort") == "none":
        trial["think"] = False
    return trial | {"stream": False, "truncate": False, "options": {"num_predict": 1}}


def _native_message(message: Any) -> dict[str, Any]:
    message = plain(message)
    content = message.get("content") or ""
    parts: list[Any] = [{"text": content}] if isinstance(content, str) else content
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return {
        "role": message["role"],
        "content": "\n".join(part["text"] for part in parts if "text" in part),
        "images": [p["image_url"]["url"].partition(",")[2] for p in parts if "image_url" in p],
        "thinking": message.get("reasoning", ""),
        "tool_calls": [
            {"function": call | {"arguments": msgspec.json.decode(call["arguments"] or "{}")}}
            for call in calls
        ],
    }
