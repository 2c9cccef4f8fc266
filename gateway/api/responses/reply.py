"""A response, whole or as events."""

from collections.abc import Sequence
from itertools import count
from typing import Any

from msgspec.structs import replace

from engines.messages import Delta, Finish, Usage
from gateway.api.blocks import Block, BlockReply, Kind, blocks_of
from gateway.api.chat.reply import token_logprobs
from gateway.api.errors import STATUS, in_openai_shape
from gateway.api.reply import event
from gateway.api.responses import output as out
from gateway.api.responses.tools import CUSTOM_ARGUMENT, Toolbox
from gateway.errors import GatewayError

_ID_PREFIXES = {Kind.TEXT: "msg", Kind.REASONING: "rs", Kind.CALL: "fc"}
_CUT_SHORT = {
    "length": out.Incomplete("max_output_tokens"),
    "content_filter": out.Incomplete("content_filter"),
}


class ResponseReply(BlockReply):
    def __init__(self, response: out.Response, toolbox: Toolbox) -> None:
        super().__init__()
        self._response = response
        self._toolbox = toolbox
        self._items: list[out.OutputItem] = []
        self._item_id = ""
        self._numbers = count()

    def whole(self, answers: Sequence[tuple[Delta, Finish]]) -> out.Response:
        [(answer, finish)] = answers
        blocks = list(blocks_of(answer))
        for block in blocks:
            self._items.append(self._item(block, _status(finish if block is blocks[-1] else None)))
        return self._final(finish)

    def begin(self) -> bytes:
        created = self._event("response.created", response=self._response)
        return created + self._event("response.in_progress", response=self._response)

    def fail(self, error: GatewayError) -> bytes:
        """The SDKs raise on the first event, by its `error`. Codex reads only the second."""
        problem = in_openai_shape(error).error
        failure = out.ResponseFailure("server_error", problem.message)
        if STATUS[error.code] < 500:
            failure.code = "rate_limit_exceeded" if STATUS[error.code] == 429 else "invalid_prompt"
        failed = replace(self._response, status="failed", output=self._items, error=failure)
        return (
            (b"" if self.variant else self.begin())
            + self._event("error", code=problem.code, message=problem.message, error=problem)
            + self._event("response.failed", response=failed)
        )

    def _start(self, block: Block) -> bytes:
        item = self._item(Block(block.kind, None, block.call_id, block.name), "in_progress")
        self._item_id = item.id
        if isinstance(item, out.OutputCall):
            return self._about_item("added", item)
        part = item.content.pop()
        added = self._about_item("added", item)
        return added + self._within_item("content_part.added", content_index=0, part=part)

    def _extend(self, block: Block, more: Block) -> bytes:
        if block.kind is Kind.TEXT:
            logprobs = token_logprobs(more.logprobs)
            return self._within_item(
                "output_text.delta", content_index=0, delta=more.text, logprobs=logprobs
            )
        if block.kind is Kind.REASONING:
            return self._within_item("reasoning_text.delta", content_index=0, delta=more.text)
        if self._toolbox.origin(block.name).custom:
            return b""  # Its text is inside JSON, and is sent once that is whole.
        return self._within_item("function_call_arguments.delta", delta=more.text)

    def _stop(self, block: Block, finish: Finish | None) -> bytes:
        item = self._item(block, _status(finish))
        if isinstance(item, out.OutputFunctionCall):
            events = self._within_item(
                "function_call_arguments.done", name=item.name, arguments=item.arguments
            )
        elif isinstance(item, out.OutputCustomCall):
            events = self._within_item("custom_tool_call_input.delta", delta=item.input)
            events += self._within_item("custom_tool_call_input.done", input=item.input)
        else:
            [part] = item.content
            name = f"{part.__struct_config__.tag}.done"
            logprobs = part.logprobs if isinstance(part, out.OutputText) else None
            events = self._within_item(name, content_index=0, text=part.text, logprobs=logprobs)
            events += self._within_item("content_part.done", content_index=0, part=part)
        events += self._about_item("done", item)
        self._items.append(item)
        return events

    def _conclude(self, finish: Finish) -> bytes:
        response = self._final(finish)
        return self._event(f"response.{response.status}", response=response)

    def _item(self, block: Block, status: out.ItemStatus) -> out.OutputItem:
        id = self._response.id.replace("resp", _ID_PREFIXES[block.kind]) + str(len(self._items))
        if block.kind is Kind.TEXT:
            part = out.OutputText(block.text, token_logprobs(block.logprobs))
            return out.OutputMessage(id, status, [part])
        if block.kind is Kind.REASONING:
            return out.OutputReasoning(id, status, [out.ReasoningText(block.text)])
        origin = self._toolbox.origin(block.name)
        call: dict[str, Any] = {
            "id": id,
            "status": status,
            "call_id": block.call_id,
            "name": origin.name,
            "namespace": origin.namespace,
        }
        if not origin.custom:
            return out.OutputFunctionCall(**call, arguments=block.text)
        text = (block.arguments() or {}).get(CUSTOM_ARGUMENT)
        return out.OutputCustomCall(**call, input=text if isinstance(text, str) else block.text)

    def _final(self, finish: Finish) -> out.Response:
        usage = finish.usage or Usage(0)
        return replace(
            self._response,
            status=_status(finish),
            output=self._items,
            incomplete_details=_CUT_SHORT.get(finish.reason),
            usage=out.ResponseUsage(
                usage.prompt_tokens,
                usage.completion_tokens,
                usage.prompt_tokens + usage.completion_tokens,
                out.InputDetails(usage.cached_tokens),
                out.OutputDetails(),
            ),
        )

    def _about_item(self, change: str, item: out.OutputItem) -> bytes:
        name = f"response.output_item.{change}"
        return self._event(name, output_index=len(self._items), item=item)

    def _within_item(self, name: str, /, **fields: Any) -> bytes:
        return self._event(
            f"response.{name}", output_index=len(self._items), item_id=self._item_id, **fields
        )

    def _event(self, name: str, /, **fields: Any) -> bytes:
        return event(name, out.ResponseEvent(name, next(self._numbers), **fields))


def _status(finish: Finish | None) -> out.ItemStatus:
    return "incomplete" if finish and finish.reason in _CUT_SHORT else "completed"
