"""A running vLLM, and its departures from what other engines do."""

from typing import Any

from msgspec import Struct

from engines.errors import ContextOverflow, Fault
from engines.http import ServerInstance, plain
from engines.messages import Generation

_PROMPT_FIELDS = (
    *("model", "prompt", "messages", "tools", "chat_template_kwargs"),
    *("continue_final_message", "add_generation_prompt"),
)


class _Count(Struct):
    count: int


class VllmInstance(ServerInstance):
    enforces_tool_choice = False  # Whether it holds a call to its schema depends on the release.

    def payload(self, request: Generation) -> dict[str, Any]:
        body = super().payload(request)
        body["top_k"] = body.get("top_k") or -1  # Before 0.9, zero was refused.
        if "repeat_penalty" in body:
            body.setdefault("repetition_penalty", body.pop("repeat_penalty"))
        if request.early_usage:
            body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
        # What is not said, it takes from the weights' generation_config.json.
        return {"min_p": 0.0, "repetition_penalty": 1.0} | body

    async def count_tokens(self, request: Generation) -> int | None:
        body = self.payload(request)
        if request.kind == "completion" and isinstance(prompt := plain(body["prompt"]), list):
            return len(prompt)
        asked = {name: body[name] for name in _PROMPT_FIELDS if name in body}
        try:
            return (await self.client.call("/tokenize", asked, _Count)).count
        except ContextOverflow as overflow:
            return overflow.prompt_tokens
        except Fault:  # A proxy before it may pass only /v1.
            return None

    async def sleep(self) -> None:
        # Level 1 keeps the weights in RAM. After level 2, some releases wake to write gibberish.
        await self._set_asleep("/sleep?level=1", asleep=True)

    async def wake(self) -> None:
        await self._set_asleep("/wake_up", asleep=False)

    async def _set_asleep(self, path: str, *, asleep: bool) -> None:
        (await self.client.post(path, None)).close()
        # It answers 200 whatever happened, and a request to a sleeping engine waits for ever.
        if (await self.client.look_up("/is_sleeping")).get("is_sleeping") is not asleep:
            raise Fault(f"vLLM did not {'go to sleep' if asleep else 'wake up'}. See its log.")
