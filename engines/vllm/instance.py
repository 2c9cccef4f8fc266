"""A running vLLM, and its departures from what other engines do."""

import re
from functools import cached_property, partial
from typing import Any

import msgspec
from msgspec import Raw, Struct, structs

from engines.constraints.compiler import as_gbnf
from engines.errors import ContextOverflow, Fault, Unenforceable
from engines.http import HttpResponse, ServerInstance, plain
from engines.http.failures import if_routed
from engines.messages import Constraint, Generation, GrammarConstraint, Tokenization, Tokens
from engines.offload import compute, decode, if_large
from engines.vllm.vocabulary import ExactPrompt, VllmTokenizer

_STRUCTURED_OUTPUTS = (0, 11)  # The release that renamed `guided_grammar`.


class _Tool(Struct):
    type: str
    function: dict[str, Raw]


class VllmInstance(ServerInstance):
    enforces_tool_choice = False  # Whether it holds a call to its schema depends on the release.
    takes_grammars = True
    _release: tuple[int, int] | None = None
    known_control_tokens: list[str] | None = None
    """From the files of its weights, if it was started here."""

    @cached_property
    def _tokenizer(self) -> VllmTokenizer:
        return VllmTokenizer(self.client, self.model)

    def payload(self, request: Generation) -> dict[str, Any]:
        body = super().payload(request)
        body["top_k"] = body.get("top_k") or -1  # Before 0.9, zero was refused.
        if "repeat_penalty" in body:
            body.setdefault("repetition_penalty", body.pop("repeat_penalty"))
        if request.early_usage:
            body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
        if isinstance(exact := request.body.get("kv_transfer_params"), ExactPrompt):
            body["kv_transfer_params"] = exact
        if request.strict_tools and "tools" in body:
            body["tools"] = _not_strict(body["tools"])
        # What is not said, it takes from the weights' generation_config.json.
        return {"min_p": 0.0, "repetition_penalty": 1.0} | body

    async def constraint_fields(self, request: Generation, wanted: Constraint) -> dict[str, Any]:
        """Always a grammar, because vLLM picks one library for all requests by its first schema.

        After that, it skips in silence what a schema has that the library lacks.
        """
        if request.prefix:
            raise Unenforceable("vLLM cannot hold an answer to a constraint from its middle.")
        if isinstance(wanted, GrammarConstraint) and wanted.syntax == "lark":
            grammar = wanted.grammar
        elif (gbnf := await compute(partial(as_gbnf, for_llamacpp=False), wanted)).tokens:
            raise Unenforceable("vLLM cannot enforce a `grammar` that names tokens, as `<think>`.")
        else:
            grammar = gbnf.text
        if await self._is_before(_STRUCTURED_OUTPUTS):
            return {"guided_grammar": grammar}
        return {"structured_outputs": {"grammar": grammar}}

    async def _is_before(self, release: tuple[int, int]) -> bool:
        if self._release is None:
            version = str((await self.client.look_up("/version")).get("version"))
            found = re.match(r"(\d+)\.(\d+)(?!.*dev)", version)
            self._release = (int(found[1]), int(found[2])) if found else release
        return self._release < release

    async def send(self, request: Generation) -> HttpResponse:
        if request.seam:
            exact = await self._tokenizer.exact(await if_large(self.payload, request), request.seam)
            request = structs.replace(request, body=request.body | {"kv_transfer_params": exact})
        return await super().send(request)

    async def render(self, request: Generation) -> str:
        return await self._tokenizer.text(
            await self._tokenizer.tokens(await if_large(self.payload, request))
        )

    async def control_tokens(self) -> list[str]:
        return self.known_control_tokens or await self._tokenizer.added_tokens()

    async def count_tokens(self, request: Generation) -> int | None:
        body = await if_large(self.payload, request)
        if request.kind == "completion" and isinstance(prompt := plain(body["prompt"]), list):
            return len(prompt)

        try:
            return len(await self._tokenizer.tokens(body, request.seam))
        except ContextOverflow as overflow:
            return overflow.prompt_tokens
        except Fault:  # A proxy before it may pass only /v1.
            return None

    async def tokenize(self, asked: Tokenization) -> Tokens | None:
        body, request = await if_large(self.payload, asked.request), asked.request
        if request.kind == "completion":
            body["add_special_tokens"] = asked.add_special
        return await if_routed(self._tokenizer.tokenize(body, request.seam, spelt=asked.spelt))

    async def detokenize(self, ids: list[int]) -> str | None:
        return await if_routed(self._tokenizer.text(ids))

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


def _not_strict(tools: Any) -> list[_Tool]:
    """vLLM fails on a strict tool that it cannot compile, and the gateway checks the calls."""
    decoded: list[_Tool] = decode(msgspec.json.encode(tools), list[_Tool])
    for tool in decoded:
        tool.function.pop("strict", None)
    return decoded
