"""Splits off reasoning that vLLM leaves in the content, where none of its parsers is right."""

from contextlib import aclosing

from msgspec.structs import replace

from engines.base import Loaded
from engines.http import EngineServer
from engines.http.forced_call import Events
from engines.messages import Delta, Generation
from engines.templates.markup import Markup
from engines.templates.parser import Parser
from engines.vllm.instance import VllmInstance


class SplittingInstance(VllmInstance):
    def __init__(self, server: EngineServer, model: str, loaded: Loaded, markup: Markup) -> None:
        super().__init__(server, model, loaded)
        self._markup = markup

    def generate(self, request: Generation) -> Events:
        events = super().generate(request)
        is_free = request.kind == "chat" and not request.prefix and not request.constraint
        return split_reasoning(events, self._markup) if is_free else events


async def split_reasoning(events: Events, markup: Markup) -> Events:
    parser, usage = Parser(markup), None
    async with aclosing(events):
        async for event in events:
            if not isinstance(event, Delta):
                if last := parser.feed("", last=True, cut_off=event.reason == "length"):
                    yield last
                yield event
                continue
            read, usage = parser.feed(event.text) or Delta(), event.usage or usage
            reasoning = event.reasoning + read.reasoning
            if read.text or reasoning or event.tool_calls or event.logprobs:
                yield replace(event, text=read.text, reasoning=reasoning, usage=usage)
                usage = None
