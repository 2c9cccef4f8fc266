"""Turns a request into a job for a driver, and an `OutputProcessor` for its tokens."""

from collections.abc import Iterable

import msgspec

from engines.errors import ContextOverflow, Refused
from engines.messages import Generation
from engines.worker.driver import Constraint, GenerationJob, Vocabulary
from engines.worker.grammar import Grammar
from engines.worker.markup import Reasoning, ReasoningState, reasoning_after
from engines.worker.outputs import OutputProcessor
from engines.worker.parser import Parser, Tools
from engines.worker.request import RequestFields, SamplingParams, read_request
from engines.worker.scanner import Stops
from engines.worker.template import Template


class InputProcessor:
    def __init__(self, vocabulary: Vocabulary, template: Template, context: int) -> None:
        self._vocabulary = vocabulary
        self._template = template
        self._context = context

    def count(self, generation: Generation) -> int:
        return len(self._prompt(generation, read_request(generation))[0])

    def prepare(self, generation: Generation) -> OutputProcessor:
        """Raises `Refused` for anything that a driver could not run."""
        request = read_request(generation)
        prompt, reasoning = self._prompt(generation, request)
        room = self._context - len(prompt)
        if room < 1:
            raise ContextOverflow(
                f"The prompt has {len(prompt):,} tokens, and the maximum context length is "
                f"{self._context:,}. Shorten it, or raise `context`.",
                len(prompt),
                self._context,
            )
        tools = self._tools(request) if generation.kind == "chat" else None
        constraint = self._constraint(request, tools, reasoning, generation.prefix)
        end = self._vocabulary.end if constraint or not request.ignore_eos else frozenset()
        job = GenerationJob(
            prompt=prompt,
            max_tokens=min(request.max_tokens or room, room),
            end_tokens=end.union(request.stop_token_ids),
            sampling=self._sampling(request),
            top_logprobs=request.alternatives,
            constraint=constraint,
        )
        stops = Stops([request.stop] if isinstance(request.stop, str) else request.stop)
        parser = Parser(reasoning, tools, continuing=bool(generation.prefix))
        return OutputProcessor(job, self._vocabulary, stops, parser)

    def _prompt(
        self, generation: Generation, request: RequestFields
    ) -> tuple[list[int], Reasoning | None]:
        vocabulary, prefix, reasoning = self._vocabulary, generation.prefix, None
        if request.suffix:
            raise Refused("This engine cannot fill in before a `suffix`.")
        if generation.kind == "chat":
            bos, eos = vocabulary.text_of(vocabulary.bos), vocabulary.text_of(vocabulary.eos)
            text = self._template.render(request, bos=bos, eos=eos)
            reasoning = reasoning_after(text, self._template.source)
            if prefix and reasoning.state is ReasoningState.BEGUN:
                text += f"\n{reasoning.closer}\n\n"  # The prefix is content, not more reasoning.
            tokens = self._encode(text + prefix)
        elif isinstance(request.prompt, str):
            tokens = self._encode(request.prompt + prefix)
        else:
            self._check_tokens(request.prompt, "prompt")
            tokens = request.prompt + vocabulary.encode(prefix)
        if not tokens:
            raise Refused("The prompt is empty.")
        return tokens, None if prefix else reasoning

    def _encode(self, text: str) -> list[int]:
        """Most templates write the first token themselves, and a second one harms the answer."""
        tokens, bos = self._vocabulary.encode(text), self._vocabulary.bos
        if self._vocabulary.adds_bos and bos is not None and tokens[:1] != [bos]:
            return [bos, *tokens]
        return tokens

    def _check_tokens(self, tokens: Iterable[int], field: str) -> None:
        # Out of range, an id would crash the library, and with it every other request.
        size = len(self._vocabulary)
        if any(not 0 <= token < size for token in tokens):
            raise Refused(f"`{field}` has a token id outside this model's 0 to {size - 1:,}.")

    def _sampling(self, request: RequestFields) -> SamplingParams:
        self._check_tokens(request.logit_bias, "logit_bias")
        # Libraries read a `top_p` of 0 as "off", and overflow on tiny temperatures.
        greedy = request.temperature < 1e-5 or request.top_p == 0
        asked = {name: getattr(request, name) for name in SamplingParams.__struct_fields__}
        return msgspec.structs.replace(
            SamplingParams(**asked),
            temperature=0.0 if greedy else request.temperature,
            top_k=request.top_k if 0 < request.top_k < len(self._vocabulary) else 0,
        )

    def _tools(self, request: RequestFields) -> Tools | None:
        names, form = request.callable_tools().keys(), self._template.call_form
        if request.must_call and not form:
            raise Refused(
                "The model's chat template has no form of tool call that this engine knows. "
                "Set `chat_template` to a Hermes, Llama 3 or Mistral one."
            )
        parallel = request.parallel_tool_calls and isinstance(request.tool_choice, str)
        return Tools(form, names, parallel) if names and form else None

    def _constraint(
        self, request: RequestFields, tools: Tools | None, reasoning: Reasoning | None, prefix: str
    ) -> Constraint | None:
        must_call = tools is not None and request.must_call
        if not must_call and request.schema is None:
            return None
        grammar = Grammar(self._vocabulary)
        if tools:
            grammar.allow_calls(tools, request.callable_tools())
        if not must_call and request.schema is not None:
            grammar.allow_json(request.schema)
        # Text may come before a call, so the prefix is checked only against a schema.
        return Constraint(self._vocabulary, grammar.lark(reasoning), "" if must_call else prefix)
