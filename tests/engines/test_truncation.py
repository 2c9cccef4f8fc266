import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines.errors import ContextOverflow, Refused
from engines.messages import Delta, Embeddings, Finish, Generation, Ranking, Usage
from engines.truncation import Truncation, Truncator

CONTEXT = 100
PAIR_TOKENS = 7
SYSTEM = {"role": "system", "content": "Be brief."}


class Words:
    """A word is a token. Two more stand around a text, and before each message."""

    def __init__(self, counts=True):
        self.counts, self.counted, self.sent = counts, [], None

    async def count_tokens(self, request):
        self.counted.append(length(request))
        return self.counted[-1] if self.counts else None

    async def generate(self, request):
        self._take(request.body.get("messages") or request.body["prompt"], length(request))
        yield Delta("Hi")
        yield Finish("stop")

    async def embed(self, inputs):
        self._take(inputs, max(length(completion(each)) for each in inputs))
        return Embeddings([], Usage(0))

    async def rerank(self, query, documents):
        tokens = len(query.split()) + max(len(each.split()) for each in documents) + PAIR_TOKENS
        self._take((query, documents), tokens)
        return Ranking([], Usage(tokens))

    def _take(self, sent, tokens):
        if tokens > CONTEXT:
            raise ContextOverflow("Too long.", tokens if self.counts else None, CONTEXT)
        self.sent, self.tokens = sent, tokens


def length(request):
    if request.kind == "chat":
        return sum(len(str(each["content"]).split()) + 2 for each in request.body["messages"])
    prompt = request.body["prompt"]
    return len(prompt.split()) + 2 if isinstance(prompt, str) else len(prompt)


def words(count, start=0):
    return " ".join(f"w{number}" for number in range(start, start + count))


def completion(prompt):
    return Generation("completion", {"prompt": prompt})


def chat(messages, **fields):
    return Generation("chat", {"messages": messages, **fields})


def turns(count, size=8):
    roles = ("user", "assistant")
    return [{"role": roles[i % 2], "content": words(size, i * size)} for i in range(count)]


def cutting(engine, context=CONTEXT, **asked):
    return Truncator(engine, Truncation(**asked), context)


async def sent(request, engine=None, **asked):
    engine = engine or Words()
    events = [event async for event in cutting(engine, **asked).generate(request)]
    assert events == [Delta("Hi"), Finish("stop")]
    return engine.sent


@given(st.lists(st.integers(1, 40), max_size=150), st.integers(3, 120), st.booleans())
def test_a_text_keeps_as_many_tokens_as_it_may_and_one_that_fits_is_untouched(sizes, limit, left):
    text, engine = " ".join("x" * size for size in sizes), Words()
    side = "left" if left else "right"
    asyncio.run(cutting(engine, prompt_tokens=limit, side=side).embed([text]))
    [kept] = engine.sent
    assert engine.tokens == min(len(sizes) + 2, limit, CONTEXT)
    assert text.endswith(kept) if left else text.startswith(kept)
    assert kept == text or len(sizes) + 2 > engine.tokens


async def test_a_huge_text_takes_a_few_small_counts_and_a_short_one_none():
    engine = Words()
    await cutting(engine).embed([words(100_000), "A cat.", list(range(500))])
    assert len(engine.counted) <= 5
    assert max(engine.counted) < 2 * CONTEXT
    assert engine.sent[1:] == ["A cat.", list(range(CONTEXT))]


@pytest.mark.parametrize(
    ("query", "document", "asked", "kept"),
    [
        (3, 500, {}, (3, 90)),
        (3, 500, {"prompt_tokens": 30}, (3, 20)),
        (3, 500, {"document_tokens": 10, "query_tokens": 2}, (2, 10)),
        (3, 500, {"document_tokens": 4096}, (3, 90)),
        (500, 500, {}, (46, 47)),
        (500, 5, {}, (88, 5)),
        (60, 20, {}, (60, 20)),
    ],
)
async def test_a_query_and_a_document_share_the_room(query, document, asked, kept):
    engine = Words()
    await cutting(engine, **asked).rerank(words(query), [words(document), "cat"])
    asked_query, [long, short] = engine.sent
    assert (len(asked_query.split()), len(long.split()), short) == (*kept, "cat")


async def test_a_completion_keeps_its_end_and_leaves_room_for_the_answer():
    kept = await sent(completion(words(500)))
    assert (len(kept.split()), kept.split()[-1]) == (73, "w499")
    assert await sent(completion(list(range(500))), prompt_tokens=2) == [498, 499]


async def test_a_chat_that_fits_is_left_as_it_is():
    history = [SYSTEM, *turns(9)]
    assert await sent(chat(history, max_tokens=1)) == history


async def test_a_chat_loses_its_oldest_turns_and_keeps_its_system_message():
    history = [SYSTEM, *turns(41)]
    system, first, *rest = await sent(chat(history))
    assert (system, first["role"]) == (SYSTEM, "user")
    assert len(rest) > 1
    assert rest == history[-len(rest) :]


async def test_turns_in_a_row_begin_alike_so_that_the_cache_serves_them(monkeypatch):
    monkeypatch.setitem(globals(), "CONTEXT", 2000)
    histories = [[SYSTEM, *turns(count)] for count in range(401, 441, 2)]
    starts = {(await sent(chat(each), context=2000))[2]["content"] for each in histories}
    assert len(starts) <= 3


async def test_an_agent_keeps_its_task_and_each_result_keeps_its_call():
    task, history = {"role": "user", "content": "Mend it."}, []
    for number in range(30):
        history.append({"role": "assistant", "content": "", "tool_calls": [{"id": number}]})
        history.append({"role": "tool", "content": words(10), "tool_call_id": number})
    kept = await sent(chat([SYSTEM, task, *history]))
    assert kept[:2] == [SYSTEM, task]
    assert kept[2]["role"] == "assistant"
    assert kept[2:] == history[2 - len(kept) :]


async def test_a_last_turn_is_cut_only_if_it_cannot_fit_by_itself():
    assert await sent(chat([SYSTEM, *turns(1, size=90)])) == [SYSTEM, *turns(1, size=90)]
    system, user = await sent(chat([SYSTEM, *turns(3, size=500)]))
    assert system == SYSTEM
    assert (len(user["content"].split()), user["content"].split()[-1]) == (69, "w1499")


async def test_a_limit_that_leaves_no_text_is_refused():
    with pytest.raises(Refused, match="cannot be cut to 3 tokens"):
        await sent(chat([SYSTEM, *turns(1)]), prompt_tokens=3)
    with pytest.raises(Refused, match=f"cut to {PAIR_TOKENS} tokens.*no room"):
        await cutting(Words(), prompt_tokens=PAIR_TOKENS).rerank("q", [words(50)])


@pytest.mark.parametrize("context", [CONTEXT, None])
async def test_an_engine_that_cannot_count_is_sent_less_until_it_stops_refusing(context):
    engine, fitting = Words(counts=False), "long-winded " * 90
    await cutting(engine, context).embed([fitting])
    assert engine.sent == [fitting]
    await cutting(engine, context).embed(["a " * 500])
    assert CONTEXT * 0.7 < engine.tokens <= CONTEXT
    history = [SYSTEM, *turns(41)]
    assert (await sent(chat(history), engine, context=context))[-3:] == history[-3:]


async def test_an_engine_that_cannot_count_cannot_promise_a_number():
    with pytest.raises(Refused, match="cannot count"):
        await cutting(Words(counts=False), prompt_tokens=20).embed([words(50)])
