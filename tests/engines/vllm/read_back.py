"""Run by vLLM's Python: streams answers through its real parsers, and says which read them back.

Its arguments are a JSON file of trials, and a file for the results.
"""

import json
import re
import sys
from functools import cache
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager


def tokenizer_of(trial):
    """A token for each byte, and one for each marker."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({char: n for n, char in enumerate(alphabet)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_tokens([AddedToken(marker, normalized=False) for marker in trial["markers"]])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=trial["template"])
    tokenizer.get_vocab = cache(tokenizer.get_vocab)
    # Hunyuan's tokenizer_config.json names the suffix of its markers.
    if suffix := re.search(r"<think(:\w+)>", "".join(trial["markers"])):
        tokenizer.init_kwargs["token_suffix"] = suffix[1]
    return tokenizer


def read(kind, tokenizer, trial, answer):
    request = ChatCompletionRequest(
        messages=[], tools=trial["tools"], chat_template_kwargs=answer["variables"]
    )
    parser = kind(tokenizer, request.tools, chat_template_kwargs=dict(answer["variables"]))
    prompt = tokenizer.encode(answer["prompt"])
    markers = sorted(map(re.escape, trial["markers"]), key=len, reverse=True)
    pieces = re.findall("|".join([*markers, r"\w+", "."]), answer["text"], re.S)
    reasoning, content, calls = "", "", {}
    for place, piece in enumerate([*pieces, ""]):
        delta = parser.parse_delta(
            piece, tokenizer.encode(piece), request, prompt, finished=place == len(pieces)
        )
        reasoning += (delta and delta.reasoning) or ""
        content += (delta and delta.content) or ""
        for call in (delta and delta.tool_calls) or ():
            name, arguments = calls.get(call.index, ("", ""))
            function = call.function
            calls[call.index] = (name or function.name, arguments + (function.arguments or ""))
    return [reasoning.strip(), content.strip(), [[n, json.loads(a)] for n, a in calls.values()]]


def fault(tools, reasoning, tokenizer, trial, answers):
    """`None` if the two parsers read every answer back."""
    try:
        kind = ParserManager.get_parser(tools, reasoning, True, tokenizer=tokenizer)
        for answer in answers:
            if (found := read(kind, tokenizer, trial, answer)) != answer["parts"]:
                return f"{answer['variables']} {answer['text']!r} gave {found}"
    except Exception as error:
        return repr(error)
    return None


def judge(trial):
    """The chosen parsers' fault. Where none was chosen, the parsers that would have served."""
    tokenizer, (tools, reasoning) = tokenizer_of(trial), trial["chosen"]
    plain, calls, thoughts = trial["plain"], trial["calls"], trial["thoughts"]
    missed = []
    if calls and not tools:
        names = ToolParserManager.list_registered()
        missed += [n for n in names if not fault(n, reasoning, tokenizer, trial, calls[:1])]
    if thoughts and not reasoning:
        names = ReasoningParserManager.list_registered()
        missed += [n for n in names if not fault(None, n, tokenizer, trial, thoughts + plain)]
    answers = plain + (thoughts if reasoning else []) + (calls if tools else [])
    answers = [answer for answer in answers if reasoning or not answer["parts"][0]]
    wrong = fault(tools, reasoning, tokenizer, trial, answers) if tools or reasoning else None
    return {"wrong": wrong, "missed": missed}


if __name__ == "__main__":
    trials = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps({name: judge(t) for name, t in trials.items()}))
