"""A response, whole or as events."""

import time
from collections.abc import Callable
from itertools import count
from typing import Any, Literal

from engines.messages import Finish
from engines.offload import offload
from gateway.api.blocks import Block, BlockReply, Kind
from gateway.api.chat.reply import token_logprobs
from gateway.api.conversation import Conversation
from gateway.api.errors import STATUS, in_openai_shape
from gateway.api.reply import event, is_large_after
from gateway.api.responses import output as out
from gateway.api.responses.stored import item_id
from gateway.api.responses.tools import CUSTOM_ARGUMENT, SEARCH, FlatTools
from gateway.errors import GatewayError

# OpenAI's, which it checks if a conversation moves there.
_ID_PREFIXES = {"function": "fc", "custom": "ctc", SEARCH: "tsc"}
_CUT_SHORT = {
    "length": out.Incomplete("max_output_tokens"),
    "content_filter": out.Incomplete("content_filter"),
}


class ResponseReply(BlockReply):
    """Reasoning streams as a summary: OpenAI and Open Responses name its other events apart."""

    def __init__(
        self,
        conversation: Conversation,
        tools: FlatTools,
        response: out.Response,
        keep: Callable[[out.Response], bool],
    ) -> None:
        """`keep` stores the response, before the client learns that it has ended."""
        super().__init__(conversation)
        self._tools, self._response, self._keep = tools, response, keep
        self._item_id = ""
        self._numbers = count()

    def begin(self) -> bytes:
        created = self._event("response.created", response=self._response)
        return created + self._event("response.in_progress", response=self._response)

    def fail(self, error: GatewayError) -> bytes:
        """The SDKs raise on the first event, by its `error`. Codex reads only the second."""
        start = b"" if self.variant else self.begin()
        problem = in_openai_shape(error).error
        failure = self._response.error = out.ResponseFailure("server_error", problem.message)
        if STATUS[error.code] < 500:
            failure.code = "rate_limit_exceeded" if STATUS[error.code] == 429 else "invalid_prompt"
        self._end("failed")
        return (
            start
            + self._event("error", code=problem.code, message=problem.message, error=problem)
            + self._event("response.failed", response=self._response)
        )

    async def abandon(self) -> None:
        """The client has gone. It may still refer to the items that it was sent."""
        if not self.variant or self._response.status != "in_progress":
            return
        if is_large_after(len(self._open.logprobs) if self._open else 0):
            await offload(self._end, "cancelled")
        else:
            self._end("cancelled")

    def _start(self, block: Block) -> bytes:
        item = self._item(Block(block.kind, None, block.call_id, block.name), "in_progress")
        self._item_id = item.id
        if isinstance(item, out.OutputMessage):
            part = item.content.pop()
            added = self._about_item("added", item)
            return added + self._within_item("content_part.added", content_index=0, part=part)
        if isinstance(item, out.OutputReasoning):
            [summary], item.summary, item.content = item.summary, [], []
            added = self._about_item("added", item)
            return added + self._within_summary("part.added", part=summary)
        return self._about_item("added", item)

    def _extend(self, block: Block, more: Block) -> bytes:
        if block.kind is Kind.TEXT:
            logprobs = token_logprobs(more.logprobs)
            return self._within_item(
                "output_text.delta", content_index=0, delta=more.text, logprobs=logprobs
            )
        if block.kind is Kind.REASONING:
            return self._within_summary("text.delta", delta=more.text)
        if self._tools.origin(block.name).tool.type == "function":
            return self._within_item("function_call_arguments.delta", delta=more.text)
        return b""  # What the other calls carry is inside JSON, and is sent once that is whole.

    def _stop(self, block: Block, finish: Finish | None) -> bytes:
        item, events = self._item(block, _status(finish)), b""
        match item:
            case out.OutputMessage(content=[part]):
                events = self._within_item(
                    "output_text.done", content_index=0, text=part.text, logprobs=part.logprobs
                )
                events += self._within_item("content_part.done", content_index=0, part=part)
            case out.OutputReasoning(summary=[summary]):
                events = self._within_summary("text.done", text=summary.text)
                events += self._within_summary("part.done", part=summary)
            case out.OutputFunctionCall():
                events = self._within_item(
                    "function_call_arguments.done", name=item.name, arguments=item.arguments
                )
            case out.OutputCustomCall():
                events = self._within_item("custom_tool_call_input.delta", delta=item.input)
                events += self._within_item("custom_tool_call_input.done", input=item.input)
        events += self._about_item("done", item)
        self._response.output.append(item)
        return events

    def _conclude(self, finish: Finish) -> bytes:
        response, usage = self._response, self._usage
        response.usage = out.ResponseUsage(
            usage.prompt_tokens,
            usage.completion_tokens,
            usage.prompt_tokens + usage.completion_tokens,
            out.InputDetails(usage.cached_tokens),
            out.OutputDetails(usage.reasoning_tokens),
        )
        response.incomplete_details = _CUT_SHORT.get(finish.reason)
        if not response.incomplete_details:
            response.completed_at = int(time.time())
        self._end(_status(finish))
        return self._event(f"response.{response.status}", response=response)

    def _so_far(self) -> out.Response:
        return self._response

    def _end(self, status: Literal["completed", "incomplete", "failed", "cancelled"]) -> None:
        response = self._response
        if self._open:
            response.output.append(self._item(self._open, "incomplete"))
        response.status = status
        response.store = response.store and self._keep(response)

    def _item(self, block: Block, status: out.ItemStatus) -> out.OutputItem:
        match block.kind:
            case Kind.TEXT:
                part = out.OutputText(block.text, token_logprobs(block.logprobs))
                return out.OutputMessage(self._next_id("msg"), status, [part])
            case Kind.REASONING:
                content, summary = [out.ReasoningText(block.text)], [out.SummaryText(block.text)]
                return out.OutputReasoning(self._next_id("rs"), status, content, summary)
            case Kind.CALL:
                return self._call(block, status)
            case Kind.FOUND:
                tools = [self._tools.origin(name).definition for name in block.pieces]
                id = self._next_id("tso")
                return out.OutputSearchResult(id, status, block.call_id, "server", tools)

    def _call(self, block: Block, status: out.ItemStatus) -> out.OutputItem:
        origin = self._tools.origin(block.name)
        tool = origin.tool
        id = self._next_id(_ID_PREFIXES[tool.type])
        if tool.type == SEARCH:
            execution, arguments = tool.execution or "server", block.arguments() or {}
            return out.OutputSearchCall(id, status, block.call_id, execution, arguments)
        call: dict[str, Any] = {
            "id": id,
            "status": status,
            "call_id": block.call_id,
            "name": tool.name,
            "namespace": origin.namespace and origin.namespace.name,
        }
        if tool.type == "function":
            return out.OutputFunctionCall(**call, arguments=block.text)
        text = (block.arguments() or {}).get(CUSTOM_ARGUMENT)
        return out.OutputCustomCall(**call, input=text if isinstance(text, str) else block.text)

    def _next_id(self, prefix: str) -> str:
        return item_id(prefix, self._response.id, len(self._closed))

    def _about_item(self, change: str, item: out.OutputItem) -> bytes:
        name = f"response.output_item.{change}"
        return self._event(name, output_index=len(self._closed), item=item)

    def _within_summary(self, name: str, /, **fields: Any) -> bytes:
        return self._within_item(f"reasoning_summary_{name}", summary_index=0, **fields)

    def _within_item(self, name: str, /, **fields: Any) -> bytes:
        return self._event(
            f"response.{name}", output_index=len(self._closed), item_id=self._item_id, **fields
        )

    def _event(self, name: str, /, **fields: Any) -> bytes:
        return event(name, out.ResponseEvent(name, next(self._numbers), **fields))


def _status(finish: Finish | None) -> Literal["completed", "incomplete"]:
    return "incomplete" if finish and finish.reason in _CUT_SHORT else "completed"
