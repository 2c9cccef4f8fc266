"""Works out a model's markup from its chat template, by rendering turns and parsing them back."""

import json
import re
from dataclasses import replace
from functools import lru_cache
from itertools import permutations

from engines.templates.call_analysis import CallSamples, candidates
from engines.templates.calls import Tools
from engines.templates.markup import MARKER, Delimiters, Markup, ReasoningState, atoms, shared_start
from engines.templates.parser import Parser
from engines.templates.samples import (
    ANSWER,
    ARGUMENTS,
    EOS,
    NAMES,
    PARAMETERS,
    THOUGHT,
    Message,
    Samples,
    assistant,
    tool_calls,
)

_PARTS = [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": ANSWER}]
_BLOCKS = [{"type": "thoughts", "text": THOUGHT}, {"type": "response", "text": ANSWER}]
# Templates take reasoning in several ways, and some print it only beside a call.
_THOUGHTFUL = (
    assistant(ANSWER, THOUGHT),
    assistant("", THOUGHT) | {"tool_calls": tool_calls([{}])},
    assistant(_PARTS),
    assistant({"blocks": _BLOCKS}),
)
_CUT = re.compile(rf"""split\(['"]({MARKER.pattern})['"]""")
_MOST_CUTS = 6  # Each pair costs a rendering, and published templates cut at three or fewer.


@lru_cache(maxsize=16)
def markup_of(source: str) -> Markup:
    """It takes about a tenth of a second. Raises `BadWeights` if the template is not Jinja."""
    samples = Samples(source)
    return replace(_learn(samples, source), needs_parts=samples.needs_parts)


def _learn(samples: Samples, source: str) -> Markup:
    prompt, plain = samples.prompt(), samples.turn(assistant(ANSWER))
    if ANSWER not in plain:
        return Markup(reasons=Markup.reasoning.closer in source, shows_tools=samples.shows_tools)
    markup = _with_reasoning(samples, source, prompt, plain)
    before, _, after = plain.partition(ANSWER)
    # If the prompt says more than a past turn does, the past is no guide to what the model writes.
    if _after_preamble(markup, prompt).strip():
        return replace(markup, endings=_written(_endings(samples, markup, after)))
    if (opener := _after_preamble(markup, before)).strip():
        reasoning = replace(markup.reasoning, closer=markup.reasoning.closer.removesuffix(opener))
        markup = replace(markup, reasoning=reasoning, content=Delimiters(opener))
    endings = _endings(samples, markup, after)
    content = replace(markup.content, closer=_before(endings, after).rstrip())
    markup = replace(markup, content=content, endings=endings)
    if samples.shows_tools and not _after_preamble(markup, samples.prompt(tools=True)).strip():
        markup = _with_calls(samples, markup, closes_last_turn=bool(after.strip()))
    return replace(markup, endings=_written(markup.endings))


def _written(endings: tuple[str, ...]) -> tuple[str, ...]:
    """The endings that the template spells out. Its `eos_token` is the tokenizer's to give."""
    return tuple(ending for ending in dict.fromkeys(endings) if ending != EOS)


def _with_reasoning(samples: Samples, source: str, prompt: str, plain: str) -> Markup:
    turns = (samples.turn(message) for message in _THOUGHTFUL)
    # A template that does not know a form of content may print it whole, in quotes.
    turn = next((turn for turn in turns if re.search(f"{THOUGHT}(?!['\"])", turn)), "")
    header = shared_start(prompt, plain, turn or plain)
    if turn:
        before, _, after = turn.partition(THOUGHT)
        closer = after.partition(ANSWER)[0] if ANSWER in after else _through_marker(after)
        opener = before[len(header) :]
        if not opener.strip():  # Then the prompt opens the reasoning, or else every turn does.
            opener = prompt[len(header) :].lstrip().removesuffix(closer)
            opener = opener or _last_marker(before, closer)
            header = header[: before.rindex(opener)] if opener and opener in before else header
        reasoning = Delimiters(opener, closer)
    else:
        # The past is printed without its reasoning. Then the template names a closer to cut it at.
        opener = _last_marker(prompt, "")
        closer = "</" + opener.strip()[1:]
        if not opener or closer not in source or closer in plain.partition(ANSWER)[2]:
            opener, closer = Markup.reasoning.opener, Markup.reasoning.closer
        reasoning = Delimiters(opener, f"\n{closer}\n\n")
        header = header.partition(opener.strip())[0]
        if closer not in source:
            reasoning = _cut_out(samples, source) or reasoning
    if not (reasoning.opener.strip() and reasoning.closer.strip()):
        reasoning, turn = Markup.reasoning, ""
    reasons = bool(turn) or any(d.strip() in source for d in (reasoning.opener, reasoning.closer))
    markup = Markup(
        header=header, reasoning=reasoning, reasons=reasons, shows_tools=samples.shows_tools
    )
    markup = replace(markup, opens_reasoning=markup.state_after(prompt) is ReasoningState.BEGUN)
    if (without := samples.prompt(thinking=False)) == prompt:
        return markup
    unasked = samples.prompt(thinking=None) != without
    return replace(markup, declined=without.removeprefix(header), thinks_unasked=unasked)


def _cut_out(samples: Samples, source: str) -> Delimiters | None:
    """The markers between which the template drops the text of a past answer."""
    markers = list(dict.fromkeys(_CUT.findall(source)))[:_MOST_CUTS]
    for opener, closer in permutations(markers, 2):
        turn = samples.turn(assistant(f"{opener}{THOUGHT}{closer}{ANSWER}"))
        if ANSWER in turn and THOUGHT not in turn:
            # The empty reasoning that switches it off shows any label that follows the opener.
            empty = re.escape(opener) + rf".*?(?={re.escape(closer)})"
            labelled = re.search(empty, samples.prompt(thinking=False), re.S)
            return Delimiters(labelled[0] if labelled else opener, closer)
    return None


def _through_marker(text: str) -> str:
    return text[: found.end()] if (found := MARKER.search(text)) else ""


def _last_marker(text: str, closer: str) -> str:
    """The marker that `text` ends with. One that the closer has too needs the words before it."""
    markers = list(MARKER.finditer(text))
    if not markers or text[markers[-1].end() :].strip():
        return ""
    shared = markers[-1][0] in closer and len(markers) > 1
    return text[markers[-2 if shared else -1].start() :]


def _after_header(markup: Markup, turn: str) -> str:
    header = markup.header
    return turn.removeprefix(header if turn.startswith(header) else header.rstrip())


def _after_preamble(markup: Markup, turn: str) -> str:
    """What is left of a turn after its header, and any empty reasoning and empty content."""
    rest = _after_header(markup, turn)
    reasoning, opener = markup.reasoning, markup.content.opener
    for part in (reasoning.opener, reasoning.closer, opener, reasoning.closer if opener else ""):
        if part.strip() and rest.lstrip().startswith(part.strip()):
            rest = rest.lstrip().removeprefix(part.strip())
    # One space may belong to the next word, as in ` to=functions`. More is layout.
    return rest.lstrip() if rest[:2].isspace() else rest.lstrip("\n")


def _endings(samples: Samples, markup: Markup, after: str) -> tuple[str, ...]:
    """What closes a turn of content, which `after` follows. It may stand nowhere inside a turn."""
    inside = "".join(markup.texts())
    following = samples.turn(assistant(ANSWER), followed=True).partition(ANSWER)[2]
    between_turns = found[0] if (found := MARKER.match(following.lstrip())) else ""
    if not after.strip():  # The last turn is left open, so see what begins the next.
        after = between_turns
    elif after.strip() == EOS and between_turns not in inside:
        return EOS, between_turns  # A model may end its turn as it would an earlier one.
    if not (markers := MARKER.findall(after)):
        return tuple(re.findall(r"^\s*([<\[]\S+)\s*$", after))
    unused = [marker for marker in markers if marker not in inside]
    # Content that has an opener has a closer too, before the turn's own.
    return tuple(unused[1:2] if markup.content.opener and unused[1:] else unused[:1])


def _before(endings: tuple[str, ...], text: str) -> str:
    return text.rpartition(endings[0])[0] if endings and endings[0] in text else text


def _with_calls(samples: Samples, markup: Markup, *, closes_last_turn: bool) -> Markup:
    def turn(message: Message) -> str:
        return _before(markup.endings, _after_preamble(markup, samples.turn(message))).rstrip()

    for calls, call_samples in candidates(turn):
        message = call_samples.message({})
        last = samples.turn(message)
        # A turn with calls may have an ending of its own, such as gpt-oss's `<|call|>`.
        if any(ending in _after_header(markup, last) for ending in markup.endings):
            own = []
        elif closes_last_turn:
            own = atoms(calls.closer)[-1:]
        else:
            own = atoms(samples.turn(message, followed=True).partition(last)[2].lstrip())[:1]
        endings = tuple(filter(MARKER.fullmatch, own))
        learnt = replace(
            markup,
            calls=replace(calls, closer=_before(endings, calls.closer)),
            sample_call=call_samples.one(),
            endings=markup.endings + endings,
        )
        ends_early = any(ending in text for ending in learnt.endings for text in learnt.texts())
        if not ends_early and _parses_back(samples, learnt, call_samples):
            return learnt
    return replace(markup, sample_call=CallSamples(turn).one())


def _parses_back(samples: Samples, markup: Markup, call_samples: CallSamples) -> bool:
    assert markup.calls
    sent = [ARGUMENTS, {}] if markup.calls.separator else [ARGUMENTS]
    turn = _after_header(markup, samples.turn(call_samples.message(*sent)))
    tools = Tools(dict.fromkeys(NAMES, PARAMETERS))
    parser = Parser(markup, tools=tools, endings=frozenset(markup.endings))
    delta = parser.feed(turn, last=True)
    if not delta or delta.text or delta.reasoning:
        return False
    try:
        read = [(call.name, json.loads(call.arguments)) for call in delta.tool_calls]
    except ValueError:
        return False
    return read == list(zip(NAMES, sent, strict=False))
