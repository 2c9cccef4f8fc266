import tracemalloc

import pytest

from gateway.config.schema import Limits
from gateway.runtime.response_store import ResponseStore

KB = 1000


class Store(ResponseStore):
    now = 0.0

    def __init__(self, **limits):
        self.limits = Limits(**limits)
        super().__init__(lambda: self.limits, lambda: self.now)

    def add(self, id, *input, key="k", size=10 * KB):
        return self.put(key, id, [b"tools" * KB, id.encode()], input, [id.encode().ljust(size)])

    def holds(self, ids, key="k"):
        return [id for id in ids if self.get(key, id)]


def test_a_response_comes_back_as_it_was_put_and_only_to_its_key():
    store = Store()
    store.put("k", "a", [b"shared", b"own"], [b"1", b"1"], [b"2", b"3"])

    found = store.get("k", "a")
    assert (found.fields(), found.output) == ([b"shared", b"own"], [b"2", b"3"])
    assert found.items() == [b"1", b"1", b"2", b"3"]
    assert store.get("other", "a") is store.get("", "a") is None


def test_a_conversation_sent_whole_at_every_turn_takes_memory_in_proportion_to_its_length():
    store, history = Store(), []
    tracemalloc.start()
    for turn in range(200):
        store.add(str(turn), *(bytes(bytearray(item)) for item in history), size=100)
        history += store.get("k", str(turn)).output
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert used <= store.size_bytes < 200 * KB


def test_forgetting_a_response_leaves_later_ones_whole_and_the_last_frees_everything():
    store = Store()
    store.add("a", b"question")
    store.add("b", *store.get("k", "a").items())
    store.delete("k", "a")

    assert store.holds("ab") == ["b"]
    assert [item.strip() for item in store.get("k", "b").items()] == [b"question", b"a", b"b"]
    store.delete("k", "b")
    assert store.size_bytes == 0


def test_a_response_expires_by_the_time_since_its_last_use():
    store = Store(max_stored_age=60)
    store.add("a")
    store.add("b")
    store.now = 50
    store.get("k", "a")
    store.now = 100
    store.trim()

    assert store.holds("ab") == ["a"]


def test_the_least_recently_used_of_the_key_that_holds_most_gives_way():
    store = Store(max_stored_bytes=60 * KB)
    store.add("z", key="modest")
    for id in "abcdef":
        store.add(id)
        store.get("k", "a")

    assert store.size_bytes <= 60 * KB
    assert (store.holds("abcdef"), store.holds("z", "modest")) == (["a", "e", "f"], ["z"])


@pytest.mark.parametrize(("limit", "kept"), [(50 * KB, ["a"]), (0, [])])
def test_a_response_too_large_to_keep_displaces_nothing(limit, kept):
    store = Store(max_stored_bytes=limit)
    store.add("a")

    assert not store.add("b", size=50 * KB)
    assert store.holds("ab") == kept
