import os
from dataclasses import replace

import pytest

from engines import saved_prompts
from engines.llamacpp import saved_slots
from engines.llamacpp.conversations import History
from engines.llamacpp.parsers import LlamaCppParser
from engines.messages import Generation, Usage
from engines.saved_prompts import PromptStore, SavedFile
from engines.spec import Task
from tests.support import real
from tests.support.launching import launch_of, started


@pytest.fixture
def open_store(tmp_path, monkeypatch):
    stores = []

    def open_one(limit_bytes=2**30):
        with monkeypatch.context() as patch:
            patch.setenv("GEARSHIFT_CACHE_DIR", str(tmp_path))
            stores.append(PromptStore(lambda: limit_bytes))
        return stores[-1]

    yield open_one
    for store in stores:
        store.close()


async def saving(store, *sizes):
    share = store.share_for(None)
    await share.make_folder()
    for size in sizes:
        (path := share.folder / str(size)).write_bytes(bytes(size))
        await share.keep(SavedFile(path, size, 100))
    return share


async def test_the_replica_that_saved_longest_ago_loses_its_least_useful_file(open_store):
    store = open_store(100)
    first, second = await saving(store, 40, 30), await saving(store, 50)
    assert [path.name for path in first.folder.iterdir()] == ["40"]
    assert await second.has_room(50) and not await second.has_room(51)


async def test_the_last_of_a_disk_is_left_alone(open_store, monkeypatch):
    monkeypatch.setattr(saved_prompts, "SPARE_DISK_BYTES", 2**60)
    assert not await (await saving(open_store())).has_room(1)


async def test_a_start_removes_only_what_dead_gateways_have_left(open_store, tmp_path):
    neighbour = await saving(open_store(), 10)
    (dead := tmp_path / "prompts" / "dead" / "0").mkdir(parents=True)
    (dead / "file").touch()
    open_store().remove_abandoned()
    assert list((tmp_path / "prompts").iterdir()) == [neighbour.folder.parent]
    assert neighbour.files[0].path.exists()


def turn(history, *texts, cached_tokens=0):
    answer = LlamaCppParser(None)
    answer.usage = Usage(1000, 10, cached_tokens)
    messages = [{"role": "user", "content": text} for text in texts]
    history.remember(Generation("chat", {"messages": messages}), answer)


def test_a_conversation_is_kept_once_and_outlasts_short_requests():
    history = History(None)
    turn(history, "a" * 2000)
    turn(history, "a" * 2000, "b")
    for number in range(40):
        turn(history, str(number))
    assert len(history.conversations) == 16
    assert [len(c.request.body["messages"]) for c in history.conversations].count(2) == 1
    assert sum(len(each.text) > 2000 for each in history.conversations) == 1


@pytest.mark.parametrize(
    "cached_tokens, copy_seconds, problem",
    [(990, 1, None), (0, 1, "read the restored prompts again"), (990, 9, "copying took 9.0 s")],
)
def test_a_restore_is_judged_by_its_effect_and_its_time(cached_tokens, copy_seconds, problem):
    history = History(None, read_tokens=500, read_seconds=1)
    turn(history, "a")
    history.conversations[0].saved_tokens = history.restored_tokens = 1000
    history.copy_seconds = copy_seconds
    turn(history, "a", "b", cached_tokens=cached_tokens)
    verdict = history.judge_restore()
    assert verdict is None if problem is None else problem in verdict


@pytest.mark.full
async def test_an_engine_whose_restore_hangs_is_started_again_without(
    open_store, tmp_path, monkeypatch
):
    monkeypatch.setattr(saved_slots, "CALL_SECONDS", 0.5)
    share = open_store().share_for(None)
    launch = replace(launch_of(real.llamacpp_variant(), tmp_path), saved_prompts=share)
    async with started(launch):
        os.mkfifo(pipe := share.folder / "pipe")  # Opening it waits for a writer.
        await share.keep(SavedFile(pipe, 0, 100))
    async with started(launch) as instance:
        await instance.try_out(Task.CHAT)
    assert not pipe.exists()
