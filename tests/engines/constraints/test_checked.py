import pytest

from engines.constraints.checked import checked
from engines.errors import Refused
from engines.messages import (
    Delta,
    Finish,
    Generation,
    GrammarConstraint,
    SchemaConstraint,
    ToolCallDelta,
    Usage,
)
from tests.support.asking import Reply

NUMBER = SchemaConstraint({"type": "number"})
STRICT = {"f": {"required": ["a"]}}
CALLED = Finish("tool_calls")


class Script:
    """An engine that gives these answers in turn."""

    def __init__(self, *answers):
        self.answers, self.requests, self.held = list(answers), [], 0

    async def generate(self, request):
        self.requests.append(request)
        for event in self.answers.pop(0):
            yield Delta(event) if isinstance(event, str) else event

    def working(self):
        self.held += 1

    async def ask(self, prefix="", constraint=None, strict_tools=None, **body):
        request = Generation(
            "chat", body, prefix, constraint=constraint, strict_tools=strict_tools or {}
        )
        return Reply([event async for event in checked(self.generate, request, self.working)])


def call(index, name, arguments):
    first = ToolCallDelta(index, f"id{index}", name, arguments[:1])
    return Delta(tool_calls=(first,)), Delta(
        tool_calls=(ToolCallDelta(index, arguments=arguments[1:]),)
    )


def arguments(reply):
    return [(each["name"], each["arguments"]) for each in reply.calls]


async def test_only_a_finished_answer_must_fit():
    assert (await Script(["1.", Finish("length")]).ask(constraint=NUMBER)).text == "1."
    assert (await Script([".5", Finish("stop")]).ask("1", NUMBER)).text == ".5"
    with pytest.raises(Refused, match="is not JSON"):
        await Script(["1.", Finish("stop")]).ask(constraint=NUMBER)


@pytest.mark.parametrize(
    "grammar",
    [
        GrammarConstraint('root ::= pair (";" pair)*\npair ::= [a-zé] "=" [0-9]'),
        GrammarConstraint('start: pair (";" pair)*\npair: /[a-zé]/ "=" /[0-9]/', "lark"),
    ],
    ids=["gbnf", "lark"],
)
@pytest.mark.parametrize("named", [True, False], ids=["engine names the stop", "it does not"])
async def test_an_answer_that_a_stop_has_cut_must_still_complete_its_grammar(grammar, named):
    def cut(text, stop):
        script = Script([text, Finish("stop", stop=stop if named else None)])
        return script.ask(constraint=grammar, stop=[stop])

    assert (await cut("é=1", ";")).text == "é=1"
    for text in ("a", "a=1;b", ""):
        with pytest.raises(Refused, match="`stop` cut it short"):
            await cut(text, "=")


async def test_a_grammar_that_cannot_be_checked_is_refused_only_if_its_answer_was_cut():
    asked = {"constraint": GrammarConstraint('root ::= "a" <[9000]> "b"'), "stop": ["b"]}
    assert (await Script(["a?", Finish("stop")]).ask(**asked)).text == "a?"
    with pytest.raises(Refused, match="cannot be shown to fit"):
        await Script(["a?", Finish("stop", stop="b")]).ask(**asked)


async def test_a_model_that_makes_no_call_answers_again_under_its_constraint():
    thought = Delta(reasoning="Hm")
    engine = Script([thought, *["Long. "] * 500], ["7", Finish("stop", Usage(9, 1))])
    reply = await engine.ask(constraint=NUMBER, tools=[], max_tokens=900)
    free, held = engine.requests
    assert (reply.reasoning, reply.text, reply.usage) == ("Hm", "7", Usage(9, 2))
    assert (free.constraint, held.constraint) == (None, NUMBER)
    assert held.body == {"tools": [], "tool_choice": "none", "max_tokens": 899}
    assert engine.held == 100


async def test_one_that_is_still_reasoning_is_not_asked_again():
    engine = Script([Delta(reasoning="Hm"), Finish("length")])
    assert (await engine.ask(constraint=NUMBER, tools=[])).finish.reason == "length"


async def test_a_strict_call_that_does_not_fit_is_replaced_before_it_is_sent():
    first = [*call(0, "g", "{}"), *call(1, "f", "{}"), *call(2, "g", "[]"), CALLED]
    engine = Script(first, [*call(0, "f", '{"a": 1}'), CALLED])
    reply = await engine.ask(strict_tools=STRICT, tools=[])
    assert arguments(reply) == [("g", "{}"), ("f", '{"a": 1}'), ("g", "[]")]
    assert engine.requests[1].body["tool_choice"]["function"] == {"name": "f"}


@pytest.mark.parametrize(
    ("choice", "answers"),
    [
        ("required", [[*call(0, "f", "{}"), CALLED]]),
        ("auto", [[*call(0, "f", "{}"), CALLED]] * 2),
        ("auto", [[*call(0, "f", '{"a": 1}'), *call(1, "f", "{}"), CALLED]]),
    ],
    ids=["demanded", "twice", "one of two"],
)
async def test_one_that_cannot_be_replaced_is_an_error(choice, answers):
    with pytest.raises(Refused, match="`f` breaks its schema's `required`"):
        await Script(*answers).ask(strict_tools=STRICT, tools=[], tool_choice=choice)


@pytest.mark.parametrize(
    ("schemas", "finish"), [(STRICT, Finish("length")), ({"f": {"type": 1}}, CALLED)]
)
async def test_a_cut_call_or_one_with_a_broken_schema_goes_as_it_is(schemas, finish):
    reply = await Script([*call(0, "f", "{}"), finish]).ask(strict_tools=schemas, tools=[])
    assert (arguments(reply), reply.finish) == ([("f", "{}")], finish)
