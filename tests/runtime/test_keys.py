import json
import time
from pathlib import Path

import pytest

from gateway.config.errors import ConfigError
from gateway.config.load import parse_config
from gateway.errors import GatewayError
from gateway.runtime.events import EventBus, Served
from gateway.runtime.key_store import KeyStore
from gateway.runtime.keys import Keyring

REMOTE = {"engine": "openai", "url": "http://127.0.0.1:9"}
TUNED = {"engine": "llamacpp", "weights": "a/b", "lora": {"sql": "a/c"}}
MODELS = {
    "qwen": {"aliases": ["gpt-4o"], "presets": {"terse": {}}, "variants": {"v": TUNED}},
    "qwen.5": {"variants": {"v": REMOTE}},
    "llama:8b": {"variants": {"v": REMOTE}},
}


class Run:
    """The keys of one run of a gateway."""

    def __init__(self, *keys):
        self.events, self.entries = EventBus(), []
        self.events.subscribe(self.entries.append)
        self.keyring = Keyring(self.events)
        self.reload(*keys)

    def reload(self, *keys):
        self.config = parse_config({"server": {"api_keys": keys}, "models": MODELS})
        self.keyring.update(self.config.server.api_keys)

    def holder(self, key="secret"):
        return self.keyring.holder(key.encode())

    def serve(self, name):
        tokens = {"prompt_tokens": 3, "output_tokens": 2}
        self.events.publish(
            Served(id="r", model="m", variant="v", outcome="ok", client=name, **tokens)
        )

    def statuses(self):
        return {each.name: each for each in self.keyring.statuses(self.config)}


def budgeted(key="secret", **settings):
    return {"key": key, "tokens": "1k/day", **settings}


@pytest.mark.parametrize(
    ("models", "names"),
    [
        ("qwen", "qwen gpt-4o terse sql"),
        (["qwen:latest"], "qwen gpt-4o terse sql"),
        (["terse", "sql"], "terse sql"),
        (["gpt-4o", "llama:*"], "gpt-4o llama:8b"),
        (["qwen.*"], "qwen.5"),
        (["llama", "qwen?5"], ""),
    ],
)
def test_a_model_brings_its_other_names_and_they_bring_nothing(models, names):
    run = Run({"key": "secret", "models": models})
    assert set(run.holder().names(run.config)) == set(names.split())


def test_a_model_that_is_not_there_gets_a_warning():
    run = Run({"key": "secret", "models": ["qwen", "lama:8b"]})
    run.keyring.warn_of_unknown_models(run.config)
    [notice] = run.entries
    assert "did you mean `llama:8b`" in notice.message


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"models": []}, "at least one"),
        ({"models": "qwen", "admin": True}, "every model"),
        ({"priority": "urgent"}, "'high', 'normal' or 'low'"),
        *(
            ({"tokens": text}, "2M/day")
            for text in (2000, "2M", "0/day", "2M/0s", "2x/day", "1,5M/d")
        ),
    ],
)
def test_a_mistake_in_a_key_is_named(settings, named):
    with pytest.raises(ConfigError, match=named):
        Run({"key": "secret", **settings})


@pytest.mark.parametrize(
    ("text", "tokens", "hours"),
    [
        ("2M/day", 2e6, 24),
        ("1.5m / week", 1.5e6, 168),
        ("500K per 12h", 5e5, 12),
        ("1,000,000 tokens/month", 1e6, 720),
        ("1_000/hour", 1e3, 1),
    ],
)
def test_a_budget_is_read_as_people_write_it(text, tokens, hours):
    limit = Run(budgeted(tokens=text)).holder().quota.limit
    assert (limit.tokens, limit.seconds) == (tokens, hours * 3600)


async def test_use_follows_the_key_through_renaming_reordering_and_withdrawal():
    run = Run(budgeted(), budgeted("other"))
    run.holder().quota.charge(600)
    run.reload(budgeted("other"))
    await run.keyring.save()
    run.reload(budgeted("other"), budgeted(name="renamed", tokens="2k/week"))
    for each in (run, Run(budgeted("other"), budgeted())):
        assert [each.holder(key).quota.used_tokens for key in ("secret", "other")] == [600, 0]


def test_keys_of_one_name_share_their_counts_and_not_their_budgets():
    run = Run(budgeted(name="ci"), budgeted("other", name="ci"), "third")
    run.holder().quota.charge(5)
    run.serve("ci")
    statuses = run.statuses()
    assert [quota.used_tokens for quota in statuses["ci"].quotas] == [5, 0]
    assert {name: each.requests for name, each in statuses.items()} == {"ci": {"ok": 1}, "key3": {}}


async def test_a_restart_keeps_a_rate_in_little_room():
    key, now = {"key": "secret", "rate": "5001/day"}, time.time()
    run = Run(key)
    for ago in range(5000, 0, -1):
        run.holder().enter(now - ago)
    await run.keyring.save()
    assert KeyStore().file.stat().st_size < 4000

    again = Run(key).holder()
    again.enter(now)
    with pytest.raises(GatewayError) as caught:
        again.enter(now)
    assert caught.value.retry_seconds == pytest.approx(86400 - 5000, abs=50)


async def test_gateways_that_share_a_folder_keep_each_others_keys():
    runs = {name: Run(budgeted(f"{name}-secret", name=name)) for name in ("a", "b")}
    for name, run in runs.items():
        run.serve(name)
        await run.keyring.save()
    stored = json.loads(text := KeyStore().file.read_text())
    assert (stored["format"], set(stored["counts"])) == (1, {"a", "b"})
    assert "secret" not in text


async def test_a_server_that_has_counted_nothing_writes_nothing():
    await Run(budgeted()).keyring.save()
    assert not KeyStore().file.parent.exists()


@pytest.mark.parametrize(
    ("content", "kept_as"),
    [
        (b'{"format": 1, "cou', "usage.damaged"),
        (b'{"format": 1, "spent": {"\xff": 1}}', "usage.damaged"),
        (b'{"format": 2, "spent": 7}', "usage.json"),
    ],
)
async def test_a_file_that_cannot_be_read_is_reported_once_and_kept(caplog, content, kept_as):
    file = KeyStore().file
    file.parent.mkdir()
    file.write_bytes(content)
    run = Run(budgeted())
    run.holder().quota.charge(5)
    await run.keyring.save()
    assert file.with_name(kept_as).read_bytes() == content
    assert len(caplog.records) == 1 and kept_as in caplog.text


@pytest.mark.parametrize(
    "lose", [Path.unlink, lambda file: file.write_text("{")], ids=["gone", "cut"]
)
@pytest.mark.parametrize("last", [False, True])
async def test_a_file_that_is_lost_under_a_running_gateway_is_written_whole(lose, last):
    keys = budgeted(), budgeted("other")
    run = Run(*keys)
    run.holder().quota.charge(600)
    await run.keyring.save()
    lose(KeyStore().file)
    if not last:
        run.holder("other").quota.charge(1)
    await run.keyring.save(last=last)
    assert Run(*keys).holder().quota.used_tokens == 600


async def test_a_file_that_cannot_be_written_is_a_problem_until_it_can():
    (obstacle := KeyStore().file.parent).write_text("not a folder")
    run = Run(budgeted())
    run.holder().quota.charge(600)
    await run.keyring.save()
    assert "A restart will reset" in run.keyring.problems[0]
    obstacle.unlink()
    await run.keyring.save()
    assert (run.keyring.problems, Run(budgeted()).holder().quota.used_tokens) == ([], 600)
