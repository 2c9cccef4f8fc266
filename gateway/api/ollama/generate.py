"""/api/generate: one prompt, which becomes a chat or a text completion."""

import re
from collections.abc import Awaitable
from functools import partial
from typing import Annotated

from msgspec import Meta, field

from engines.spec import Task
from gateway.api.chat.forms import ClientPart, MessageReader
from gateway.api.chat.parts import Message, TextPart
from gateway.api.completions import translate_completion
from gateway.api.endpoint import RawRequest
from gateway.api.ollama.chat import as_chat
from gateway.api.ollama.context import Context, read_context
from gateway.api.ollama.keep_alive import keeping_alive, load_or_unload
from gateway.api.ollama.reply import GenerateReply, GenerateResponse
from gateway.api.ollama.request import AnswerRequest, check_task, ignore, read_settings
from gateway.api.reply import Responder, Translation, send_reply
from gateway.api.sampling import present
from gateway.api.validation import invalid, parse
from gateway.runtime.runtime import Runtime

_NO_TEMPLATE = "{{ .Prompt }}"
_VARIABLE = re.compile(r"\{\{ *\.(System|Prompt|Suffix) *\}\}")
_ANSWER = re.compile(r"\{\{ *\.Response *\}\}")
_MOST_VARIABLES = 8  # Each may stand for the whole of a large body.


class GenerateRequest(AnswerRequest, kw_only=True):
    """With no input, it loads the model or, with a `keep_alive` of 0, unloads it."""

    prompt: str = ""
    suffix: Annotated[str, Meta(description="The text after the answer.")] = ""
    system: str = ""
    images: Annotated[list[str | ClientPart], Meta(description="In base64.")] = field(
        default_factory=list
    )
    context: Annotated[Context, Meta(description="From the last reply.")] = field(
        default_factory=list
    )
    raw: Annotated[bool, Meta(description="The prompt gets no template.")] = False
    template: Annotated[
        str, Meta(description="Text with `{{ .System }}`, `{{ .Prompt }}` and `{{ .Suffix }}`.")
    ] = ""


def ollama_generate(runtime: Runtime, raw: RawRequest, responder: Responder) -> Awaitable[None]:
    """Answer one prompt, in Ollama's dialect."""
    reply = GenerateReply(raw.name)
    request = parse(GenerateRequest, raw.fields)
    if not (request.prompt or request.suffix or request.images):
        return load_or_unload(
            runtime,
            raw,
            request,
            responder,
            lambda what: GenerateResponse(model=raw.name, response="", done=True, done_reason=what),
        )
    check_task(raw, Task.CHAT)
    history, info = read_context(request.context), runtime.model_info(raw.model.name)
    base_model = info is not None and not (info.chat_template or request.images)
    if request.raw:
        if request.template or request.system or request.context:
            raise invalid("raw", "A raw prompt takes no `template`, `system` or `context`.")
        translation = _as_completion(raw, request, request.prompt, "", responder)
        ignore(responder, ["suffix"] if request.suffix else [])
    elif request.suffix and not request.template:
        translation = _as_completion(raw, request, request.prompt, request.suffix, responder)
        ignore(responder, [name for name in ("system", "context") if getattr(request, name)])
        reply.history = [Message("user", request.prompt)]
    elif request.template or base_model:
        text = _filled(request.template or _NO_TEMPLATE, request, raw, responder)
        reply.history = [*history, Message("user", text)]
        prompt = "".join(str(message.content) for message in reply.history)
        translation = _as_completion(raw, request, prompt, "", responder)
    else:
        if request.system:
            rest = [message for message in history if message.role != "system"]
            history = [Message("system", request.system), *rest]
        images = MessageReader(raw.may_fetch).images(request.images, "images")
        question = Message("user", [*images, TextPart(request.prompt)])
        translation = as_chat(raw, request, [*history, question], [], responder)
        reply.history = [*history, Message("user", request.prompt)]
    answer = partial(send_reply, runtime, translation, reply, responder)
    return keeping_alive(runtime, raw, request, responder, answer)


def _as_completion(
    raw: RawRequest, request: GenerateRequest, prompt: str, suffix: str, responder: Responder
) -> Translation:
    if request.images:
        raise invalid("images", "They need the model's template: no `raw`, `template` or `suffix`.")
    ignore(responder, ["think"] if request.thinking else [])
    fields = read_settings(raw, request, responder) | present(
        prompt=prompt,
        suffix=suffix,
        echo=False,
        logprobs=request.top_logprobs if request.logprobs else None,
    )
    return translate_completion(raw, fields)[1]


def _filled(template: str, request: GenerateRequest, raw: RawRequest, responder: Responder) -> str:
    """Go's templates are a language. Only its plain variables are read here."""
    template = _ANSWER.split(template, maxsplit=1)[0]
    rest = _VARIABLE.sub("", template, _MOST_VARIABLES)
    if "{{" in rest:
        raise invalid(
            "template",
            f"It may have only {{{{ .System }}}}, {{{{ .Prompt }}}} and {{{{ .Suffix }}}}, up to "
            f"{_MOST_VARIABLES} in all. Send the filled text with `raw: true`, or give the variant "
            "a `chat_template` in Jinja.",
        )
    given = {"System": request.system, "Prompt": request.prompt, "Suffix": request.suffix}
    unused = given.keys() - _VARIABLE.findall(template)
    ignore(responder, [name.lower() for name in unused if given[name]])
    given["System"] = request.system or raw.model.system or ""
    return _VARIABLE.sub(lambda variable: given[variable[1]], template)
