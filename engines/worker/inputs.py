"""Turns a request into a job for a driver, and an `OutputProcessor` for its tokens."""

from collections.abc import Iterable

import msgspec

from engines.errors import ContextOverflow, Refused
from engines.messages import Generation, Tokenization, Tokens
from engines.templates.calls import Tools
from engines.templates.control_tokens import encode_apart, is_markup
from engines.templates.markup import Markup, ReasoningState
from engines.templates.parser import Parser
from engines.worker.driver import GenerationJob, GrammarMatcher, Vocabulary
from engines.worker.grammar import Grammar
from engines.worker.markers import Markers
from engines.worker.outputs import OutputProcessor
from engines.worker.request import RequestFields, SamplingParams, read_request
from engines.worker.stops import Stops
from engines.worker.template import Template


class InputProcessor:
    def __init__(self, vocabulary: Vocabulary, template: Template, context: int) -> None:
        self._vocabulary = vocabulary
        self._template = template
        self._context = context
        self._markers = Markers(vocabulary, template.markup)

    def count(self, generation: Generation) -> int:
        return len(self._prompt(generation, read_request(generation))[0])

    def tokenize(self, asked: Tokenization) -> Tokens:
        generation, vocabulary = asked.request, self._vocabulary
        if generation.kind == "chat":
            ids = self._prompt(generation, read_request(generation))[0]
        elif asked.add_special:
            ids = self._encode(generation.body["prompt"], generation.seam)
        else:
            ids = encode_apart(generation.body["prompt"], generation.seam, vocabulary.encode)
        return Tokens(ids, {id: vocabulary.bytes_of(id) for id in set(ids)} if asked.spelt else {})

    def detokenize(self, ids: list[int]) -> str:
        self._check_tokens(ids, "tokens")
        return b"".join(map(self._vocabulary.bytes_of, ids)).decode(errors="replace")

    def render(self, generation: Generation) -> str:
        return self._chat_prompt(generation, read_request(generation))[0]

    def control_tokens(self) -> list[str]:
        """The special tokens, and those of the other added ones that the template writes."""
        vocabulary = self._vocabulary
        written = map(vocabulary.text_of, set(vocabulary.encode(self._template.source)))
        return [*map(vocabulary.text_of, vocabulary.control), *filter(is_markup, written)]

    def prepare(self, generation: Generation) -> OutputProcessor:
        """Raises `Refused` for anything that a driver could not run."""
        request = read_request(generation)
        prompt, state = self._prompt(generation, request)
        room = self._context - len(prompt)
        if room < 1:
            raise ContextOverflow(
                f"The prompt has {len(prompt):,} tokens, and the maximum context length is "
                f"{self._context:,}.",
                len(prompt),
                self._context,
            )
        tools = self._tools(request) if generation.kind == "chat" else None
        constraint = self._constraint(generation, request, tools, state)
        end = self._markers.end if constraint or not request.ignore_eos else frozenset()
        job = GenerationJob(
            prompt=prompt,
            max_tokens=min(request.max_tokens or room, room),
            end_tokens=end.union(request.stop_token_ids),
            sampling=self._sampling(request),
            top_logprobs=request.alternatives,
            constraint=constraint,
        )
        stops = Stops([request.stop] if isinstance(request.stop, str) else request.stop)
        parser = Parser(
            self._template.markup if generation.kind == "chat" else None,
            state,
            tools,
            continuing=bool(generation.prefix or generation.reasoning)
            and not (tools and request.must_call),
            constrained=constraint is not None,
            control=self._markers.control if generation.kind == "chat" else frozenset(),
            endings=frozenset() if request.ignore_eos else self._markers.endings,
        )
        return OutputProcessor(
            job, self._vocabulary, stops, parser, early_usage=generation.early_usage
        )

    def _prompt(
        self, generation: Generation, request: RequestFields
    ) -> tuple[list[int], ReasoningState]:
        vocabulary, prefix, state = self._vocabulary, generation.prefix, ReasoningState.OVER
        if generation.kind == "chat":
            text, state = self._chat_prompt(generation, request)
            tokens = self._encode(text, generation.seam)
        elif isinstance(request.prompt, str):
            tokens = self._encode(request.prompt + prefix)
        else:
            self._check_tokens(request.prompt, "prompt")
            tokens = request.prompt + vocabulary.encode(prefix)
        if not tokens:
            raise Refused("The prompt is empty.")
        return tokens, state

    def _chat_prompt(
        self, generation: Generation, request: RequestFields
    ) -> tuple[str, ReasoningState]:
        """With as much of the answer as has been written."""
        markup, prompt = self._template.markup, self._render(request)
        state = markup.state_after(prompt)
        prompt += markup.turn_so_far(state, generation.reasoning, generation.prefix)
        if generation.prefix:
            return prompt, ReasoningState.OVER
        return prompt, ReasoningState.BEGUN if generation.reasoning else state

    def _render(self, request: RequestFields) -> str:
        bos, eos = map(self._vocabulary.text_of, (self._vocabulary.bos, self._vocabulary.eos))
        return self._template.render(request, bos=bos, eos=eos)

    def _encode(self, text: str, seam: str = "") -> list[int]:
        """Most templates write the first token themselves, and a second one harms the answer."""
        tokens, bos = encode_apart(text, seam, self._vocabulary.encode), self._vocabulary.bos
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
        parameters, calls = request.callable_tools(), self._template.markup.calls
        if request.must_call and not calls:
            raise Refused(
                "The model's chat template shows no tool calls that can be parsed. "
                "Set `chat_template` to one that does."
            )
        parallel = request.parallel_tool_calls and isinstance(request.tool_choice, str)
        return Tools(parameters, parallel) if parameters and calls else None

    def _constraint(
        self,
        generation: Generation,
        request: RequestFields,
        tools: Tools | None,
        state: ReasoningState,
    ) -> GrammarMatcher | None:
        if tools and request.must_call:
            lark = Grammar(self._markers, self._template.markup).for_calls(tools, state)
            return GrammarMatcher(self._vocabulary, lark)
        if generation.constraint is None:
            return None
        markup = self._template.markup if generation.kind == "chat" else Markup()
        lark = Grammar(self._markers, markup).for_answer(
            generation.constraint, state, begun=bool(generation.prefix)
        )
        return GrammarMatcher(
            self._vocabulary, lark, generation.prefix.replace(generation.seam, "")
        )
