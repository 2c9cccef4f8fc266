"""Constraints on real engines. llama.cpp runs a model that throws dice, and vLLM runs SmolLM2."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from random import Random

import openai
import pytest

from tests.support import asking, real
from tests.support.dice import END_OF_TEXT, FIRST_PHRASE, dice_gguf
from tests.support.gateway import one_model, read_stream, running_gateway, sim_variant
from tests.support.launching import launch_of, started
from tests.support.schemas import broken_keywords, generated_schema

FULL = [pytest.mark.full, pytest.mark.timeout(3600)]  # The first run compiles the engine.
CALL = b'<tool_call>\n{"name": "tide", "arguments": {"port": "%b"}}\n</tool_call>'
PHRASES = {
    "call": b"Let me look.\n" + CALL % b"Hull",
    "misfit": CALL % b"Leeds",
    "prose": b"It is low.",
    "bad byte": b" It is \xfflow.",
    "thought": b"<think>\nThe tide is {out}.\n</think>\n\n",
    "bad byte in thought": b"<think>\nHm\xff.\n</think>\n\nLow.",
}
HEIGHT = {
    "type": "object",
    "properties": {"metres": {"type": "number", "minimum": 1, "maximum": 2}},
    "required": ["metres"],
    "additionalProperties": False,
}
PORT = {"properties": {"port": {"type": "string", "pattern": r"^H\w{3}$"}}, "required": ["port"]}
# With these, the dice soon close what they have opened.
CLOSING = {str(ord(character)): 4 for character in '"}]@.'}
# llama.cpp's grammar lets bad UTF-8 that starts so through. Dice write it, and models do not.
CLOSING |= dict.fromkeys(map(str, (0xC0, 0xC1, 0xE0, 0xED, 0xF0, *range(0xF4, 0x100))), -100)


@pytest.fixture(
    scope="module",
    params=["llamacpp", pytest.param("tuned", marks=FULL), pytest.param("vllm", marks=FULL)],
)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def gateway(engine, tmp_path_factory):
    folder = tmp_path_factory.mktemp(engine)
    if engine == "vllm":
        variant = real.vllm_variant(chat_template=str(real.tool_template()))
    else:
        variant = real.llamacpp_variant(
            weights=str(dice_gguf(folder / "dice.gguf", PHRASES.values())),
            executable=str(
                real.native_llama_server() if engine == "tuned" else real.llama_server()
            ),
            chat_template=str(real.llamacpp_tree() / "models/templates/Qwen-Qwen3-0.6B.jinja"),
            context=8192,
        )
    with running_gateway(folder, one_model(v=variant | {"preload": True})) as gateway:
        gateway.wait_until_ready("v")
        yield gateway


@pytest.fixture
def ask(gateway, engine):
    """The dice do not begin to reason, since they would never finish."""
    steering = {"chat_template_kwargs": {"enable_thinking": False}, "logit_bias": CLOSING}
    defaults = {"max_tokens": 150} if engine == "vllm" else {"max_tokens": 1500, **steering}
    return lambda **fields: gateway.chat("Answer briefly.", **{"seed": 0} | defaults | fields)


@pytest.fixture
def saying(engine):
    """The fields that make the dice say these phrases in turn, unless a grammar stops them."""
    if engine == "vllm":
        pytest.skip("Only the dice can be made to say a phrase.")

    def fields(*names):
        bias = {FIRST_PHRASE + [*PHRASES].index(name): 9.9 - n / 10 for n, name in enumerate(names)}
        bias |= {END_OF_TEXT: 9} | {ord(character): 4 for character in "}{"}
        return {"logit_bias": bias, "temperature": 0, "presence_penalty": 2, "max_tokens": 60}

    return fields


def as_format(schema, **envelope):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, **envelope}}


def tool(parameters, name="tide", **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def choice_of(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


def text_of(response):
    return choice_of(response)["message"]["content"]


def arguments_of(response):
    [call] = choice_of(response)["message"]["tool_calls"]
    return json.loads(call["function"]["arguments"])


def test_each_generated_schema_is_enforced_or_refused_by_name(ask, engine):
    def outcome(seed):
        schema, refused = generated_schema(Random(seed))
        response = ask(response_format=as_format(schema, strict=True), seed=seed)
        if refused:
            assert response.status_code == 400
            assert any(f"`{keyword}`" in response.text for keyword in refused), response.text
            return "refused"
        if (reason := choice_of(response)["finish_reason"]) == "stop":
            assert not broken_keywords(schema, text_of(response)), seed
        return reason

    seeds = range({"llamacpp": 40, "tuned": 300, "vllm": 40}[engine])
    with ThreadPoolExecutor(16 if engine == "vllm" else 1) as pool:
        outcomes = list(pool.map(outcome, seeds))
    assert "refused" in outcomes and outcomes.count("stop") > 0.7 * len(seeds)


@pytest.mark.parametrize("route", ["chat", "completions"])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"structured_outputs": {"choice": ["Zig", 'A "b"']}}, 'Zig|A "b"'),
        ({"guided_regex": r"\d{2}-[^\W\d]"}, r"\d\d-[A-Za-z_]"),
        (
            {"grammar": 'root ::= # Two.\n  (my_x\n | "b"){2} [c]{0,2001}"!"\nmy_x ::= "a"'},
            "[ab]{2}c*!",
        ),
        ({"json_schema": {"const": [1]}}, r"\[1\]"),
        ({"response_format": {"type": "json_object", "schema": {"enum": ["é"]}}}, '"é"'),
    ],
)
def test_every_form_of_constraint_is_enforced(gateway, ask, route, fields, expected):
    if route == "chat":
        text = text_of(ask(**fields))
    else:
        body = {"model": "m", "prompt": "Say:", "seed": 0, "max_tokens": 40, **fields}
        text = choice_of(gateway.http.post("/v1/completions", json=body))["text"]
    assert re.fullmatch(expected, text)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"grammar": 'root ::= "a" missing'}, "`missing`"),
        ({"grammar": "root ::= <unheard-of>"}, "token"),
        ({"guided_regex": "(a"}, "`regex`"),
        ({"json_schema": {"type": "text"}}, "#/type"),
        (
            {
                "json_schema": {
                    "items": {"const": [1]},
                    "minItems": 2,
                    "uniqueItems": True,
                    "maxItems": 2,
                }
            },
            "`uniqueItems`",
        ),
        ({"json_schema": {"const": "a;b"}, "stop": ";"}, "`stop`"),
        ({"grammar": 'root ::= "a;b"', "stop": ";"}, "`stop`"),
    ],
)
def test_what_is_not_enforced_is_a_400_that_names_it(ask, fields, named):
    response = ask(**fields)
    assert response.status_code == 400 and named in response.json()["error"]["message"]


def test_a_stream_whose_answer_does_not_fit_ends_with_an_error(gateway):
    schema = {"oneOf": [{"const": 12}, {"enum": [12]}]}
    body = {"chat_template_kwargs": {"enable_thinking": False}}
    with pytest.raises(openai.APIError, match="`oneOf`"):
        read_stream(gateway.stream(response_format=as_format(schema), extra_body=body))


DISLIKED = {
    "unanchored": {"type": "string", "pattern": "[a-z]+"},
    "escapes": {"type": "string", "pattern": r"^\d\s\w(?=a)\b$"},
    "broken": {"type": "string", "pattern": "^(a$"},
    "long": {"type": "string", "minLength": 1, "maxLength": 100_000},
    "many": {"type": "array", "maxItems": 5000, "items": True},
    "remote": {"$ref": "urn:example:elsewhere"},
    "missing": {"$ref": "#/definitions/missing"},
    "circular": {"$ref": "#/properties/circular"},
    "root": {"$ref": "#"},
    "python": {"type": "float", "description": None},
    "draft4": {"type": "integer", "minimum": 0, "exclusiveMinimum": True, "required": True},
    "empty": {"enum": []},
    "only_described": {"description": "Anything."},
    "negated": {"not": {"type": "null"}},
    "impossible": {"type": "integer", "minimum": 2, "maximum": 1},
    "boolean": False,
}


@pytest.mark.parametrize("name", DISLIKED)
def test_no_offered_tools_schema_fails_a_request(ask, name):
    tools = [tool({"type": "object", "properties": {name: DISLIKED[name]}}, strict=True)]
    assert choice_of(ask(tools=tools, max_tokens=1))
    forced = choice_of(ask(tools=[*tools, tool({}, "rest")], tool_choice="required", max_tokens=1))
    assert forced["finish_reason"] == "length"


def test_a_demanded_call_fits_its_schema(ask):
    response = ask(tools=[tool(PORT, strict=True), tool(PORT, "ebb")], tool_choice="required")
    assert re.fullmatch(r"H\w{3}", arguments_of(response)["port"])


def test_an_older_client_gets_a_function_call(gateway):
    fields = {"functions": [tool(PORT)["function"]], "function_call": {"name": "tide"}, "seed": 0}
    fields["extra_body"] = {"chat_template_kwargs": {"enable_thinking": False}}
    _, chunks = read_stream(gateway.stream(**fields))
    choices = [chunk.choices[0] for chunk in chunks if chunk.choices]
    pieces = [choice.delta.function_call for choice in choices if choice.delta.function_call]
    assert (pieces[0].name, choices[-1].finish_reason) == ("tide", "function_call")
    assert not broken_keywords(PORT, "".join(piece.arguments for piece in pieces))


def test_beside_a_schema_a_tool_can_be_called(gateway, saying):
    response = gateway.chat(tools=[tool(PORT)], response_format=as_format(HEIGHT), **saying("call"))
    assert (arguments_of(response), text_of(response)) == ({"port": "Hull"}, None)


def test_beside_tools_the_answer_fits_its_schema(ask):
    response = ask(tools=[tool(PORT)], response_format=as_format(HEIGHT), max_tokens=40)
    assert not broken_keywords(HEIGHT, text_of(response))


def test_a_strict_tools_call_that_does_not_fit_is_written_again(gateway, saying):
    loose = gateway.chat(tools=[tool(PORT)], **saying("misfit"))
    strict = gateway.chat(tools=[tool(PORT, strict=True)], **saying("misfit"))
    assert arguments_of(loose) == {"port": "Leeds"}
    assert re.fullmatch(r"H\w{3}", arguments_of(strict)["port"])


def test_a_model_may_reason_before_it_is_held_to_a_constraint(gateway, saying):
    message = choice_of(gateway.chat(guided_choice=["Low"], **saying("thought")))["message"]
    assert (message["reasoning"].strip(), message["content"]) == ("The tide is {out}.", "Low")


def test_a_bad_byte_costs_neither_the_answer_nor_a_retry(gateway, saying):
    response = gateway.chat(**saying("prose", "bad byte"))
    assert text_of(response) == "It is low. It is \ufffdlow."
    assert choice_of(response)["finish_reason"] == "stop"
    assert response.json()["usage"]["prompt_tokens"] > 0

    message = choice_of(gateway.chat(**saying("bad byte in thought")))["message"]
    assert (message["reasoning"].strip(), message["content"]) == ("Hm\ufffd.", "Low.")

    cut = choice_of(gateway.chat(logit_bias={0xB5: 100}, temperature=0, max_tokens=3))
    assert (cut["message"]["content"], cut["finish_reason"]) == (3 * "\ufffd", "length")
    assert gateway.metric("gearshift_failovers_total") == 0


@pytest.mark.parametrize(
    "build", [real.llama_server, pytest.param(real.native_llama_server, marks=FULL)]
)
async def test_an_answer_that_breaks_its_templates_format_is_not_lost(build, tmp_path):
    """gpt-oss must name a channel first, and the dice do not."""
    variant = real.llamacpp_variant(
        weights=str(dice_gguf(tmp_path / "dice.gguf", [PHRASES["prose"]])),
        executable=str(build()),
        chat_template=str(real.llamacpp_tree() / "models/templates/openai-gpt-oss-120b.jinja"),
    )
    bias = {str(FIRST_PHRASE): 10, str(END_OF_TEXT): 9}
    request = asking.chat("Hi", logit_bias=bias, presence_penalty=2, max_tokens=99)
    async with started(launch_of(variant, tmp_path)) as instance:
        reply = await asking.ask(instance, request)
    assert (reply.text, reply.finish.reason) == ("It is low.", "stop")


def test_a_grammar_goes_to_a_variant_that_can_enforce_it(tmp_path):
    dice = real.llamacpp_variant(
        weights=str(dice_gguf(tmp_path / "dice.gguf")),
        chat_template=str(real.tool_template()),
        role="fallback",
    )
    with running_gateway(tmp_path, one_model(sim=sim_variant(), dice=dice)) as gateway:
        response = gateway.chat(grammar='root ::= "Low"')
        assert (text_of(response), response.headers["x-gearshift-variant"]) == ("Low", "dice")
        for refused in (
            gateway.chat(grammar='root ::= "Low"', pin="sim"),
            gateway.chat(grammar='start: "Low"'),
        ):
            assert refused.status_code == 400 and "`grammar`" in refused.text


def test_what_llamacpp_could_not_begin_or_finish_is_refused_with_its_cause(tmp_path):
    begun = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Sure"}]
    continued = {"messages": begun, "continue_final_message": True}
    refused = [
        ({"guided_choice": ["a\0"]}, "U+0000"),
        ({"guided_regex": r"a\x04"}, "U+0004"),  # SmolLM2 has no token for this byte.
        ({"guided_json": {"const": "\U00050000"}}, "U+50000"),
        ({"grammar": "root ::= <[999999]>"}, "not a token"),
        ({"grammar": "root ::= <tide>"}, "not a token"),
        ({"grammar": 'root ::= "a" <|im_end|>'}, "ends an answer"),
        ({"grammar": 'root ::= "a" <[0]>'}, "ends an answer"),
        ({**continued, "guided_json": HEIGHT}, "start of the JSON"),
        ({**continued, "guided_json": {"const": "\U00050000"}}, "U+50000"),
        ({**continued, "tools": [tool(PORT)], "tool_choice": "required"}, "`tool_choice`"),
    ]
    variant = real.llamacpp_variant(chat_template=str(real.tool_template()))
    with running_gateway(tmp_path, one_model(v=variant)) as gateway:
        for fields, cause in refused:
            response = gateway.chat(max_tokens=5, **fields)
            assert response.status_code == 400 and cause in response.text, response.text
        served = 'root ::= "é猫\U0001f431" <[81]> <repo_name> !<|im_end|>'
        assert text_of(gateway.chat(max_tokens=20, grammar=served)).startswith("é猫\U0001f431a")
