import json
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest
from huggingface_hub import constants, hf_hub_download

from engines.errors import BadWeights
from engines.progress import Progress
from engines.weights import locate
from engines.weights.listing import explained
from engines.weights.reference import Reference
from tests.support.progress import Recorder

REPO, NAME = "acme/m-GGUF", "m-Q4_K_M.gguf"
CONTENT = random.Random(0).randbytes(5 << 20)


@pytest.fixture(autouse=True)
def _published(hub):
    hub.publish(REPO, {NAME: CONTENT, "m-Q8_0.gguf": b"eight", "mmproj-F16.gguf": b"eyes"})


def fetch(source=REPO):
    return locate(source).fetch(Progress())


def test_only_the_chosen_file_is_downloaded_and_every_byte_is_reported(hub):
    progress = Recorder()
    assert locate(REPO).fetch(progress).read_bytes() == CONTENT
    assert hub.downloaded() == {NAME}
    assert progress.counted == progress.totals == {f"Downloading {NAME}": len(CONTENT)}


def test_shards_arrive_side_by_side(hub):
    shards = {f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf": b"part %d" % n for n in (1, 2)}
    hub.publish("acme/big", shards)
    first = fetch("acme/big:q8_0")
    assert first.read_bytes() == b"part 1"
    assert first.with_name("m-Q8_0-00002-of-00002.gguf").read_bytes() == b"part 2"


def test_a_configuration_can_be_had_without_the_tensors(hub):
    hub.publish("acme/m", {"config.json": b"{}", "vocab.txt": b"", "model.safetensors": b"123"})
    folder = locate("acme/m").fetch(Progress(), tensors=False)
    assert sorted(path.name for path in folder.iterdir()) == ["config.json", "vocab.txt"]
    assert (fetch("acme/m") / "model.safetensors").read_bytes() == b"123"


def test_a_second_start_asks_the_hub_nothing_and_takes_no_update(hub):
    before = locate(REPO)
    path = before.fetch(Progress())
    hub.publish(REPO, {NAME: b"retrained"})
    hub.requests.clear()
    assert (fetch(), locate(REPO).identity) == (path, before.identity)
    assert hub.requests == []


@pytest.mark.parametrize("revision", ["v2", "refs/pr/7"])
def test_a_revision_is_a_branch_or_a_commit(hub, revision):
    commit = hub.publish(REPO, {NAME: b"second"}, revision=revision)
    assert fetch(f"{REPO}@{revision}").read_bytes() == b"second"
    assert fetch(f"{REPO}@{commit}").read_bytes() == b"second"
    assert fetch().read_bytes() == CONTENT


def test_revisions_share_a_file_that_did_not_change(hub):
    hub.publish(REPO, {NAME: CONTENT, "README.md": b"new"}, revision="v2")
    assert fetch().samefile(fetch(f"{REPO}@v2"))
    assert hub.sent_bytes == len(CONTENT)


def test_the_hubs_own_client_finds_what_was_downloaded():
    assert fetch() == Path(hf_hub_download(REPO, NAME, local_files_only=True))


def test_what_another_client_saved_serves_while_the_hub_is_down(hub, tmp_path):
    path = fetch()
    shutil.rmtree(tmp_path / "cache")
    hub.status = 503
    assert fetch() == path


def test_a_damaged_record_is_asked_for_again(hub, tmp_path):
    path = fetch()
    next((tmp_path / "cache").rglob("*.json")).write_text("{")
    assert fetch() == path
    assert hub.sent_bytes == len(CONTENT)


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_file_on_the_hub_can_be_read_anywhere(hub, honours_ranges):
    hub.honours_ranges = honours_ranges
    with locate(REPO).open(NAME) as file:
        assert file.read(10) == CONTENT[:10]
        file.seek(-7, os.SEEK_END)
        assert (file.tell(), file.read(), file.read(1)) == (len(CONTENT) - 7, CONTENT[-7:], b"")
    assert not honours_ranges or hub.sent_bytes < len(CONTENT) / 2


def test_a_connection_that_keeps_dropping_still_delivers(hub):
    hub.cut_after_bytes = 1 << 20
    assert fetch().read_bytes() == CONTENT
    assert hub.sent_bytes == len(CONTENT)


def test_an_interrupted_download_is_never_served_and_later_resumes(hub):
    hub.allowance_bytes = 3 << 20
    with pytest.raises(BadWeights, match="cannot be reached"):
        fetch()
    assert not list(Path(constants.HF_HUB_CACHE).rglob("*.gguf"))
    hub.allowance_bytes = None
    assert fetch().read_bytes() == CONTENT
    assert hub.sent_bytes == len(CONTENT)


def test_a_file_that_fails_its_checksum_is_not_kept(hub):
    files = hub.commits[hub.revisions[REPO]["main"]]
    files[NAME] = CONTENT[::-1]
    with pytest.raises(BadWeights, match="arrived damaged"):
        fetch()
    files[NAME] = CONTENT
    assert fetch().read_bytes() == CONTENT


def test_simultaneous_starts_share_one_download(hub):
    with ThreadPoolExecutor(4) as threads:
        (path,) = set(threads.map(fetch, [REPO] * 4))
    assert path.read_bytes() == CONTENT
    assert hub.sent_bytes == len(CONTENT)


def test_a_download_that_cannot_fit_is_not_begun(hub, monkeypatch):
    nearly_full = shutil.disk_usage(".")._replace(free=1 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    with pytest.raises(BadWeights, match=r"needs 5(\.0)? MiB.* has 1(\.0)? MiB free.*HF_HOME"):
        fetch()
    assert hub.sent_bytes == 0


def test_a_gated_repository_says_how_to_get_in_and_a_token_does(hub, monkeypatch):
    hub.publish("acme/gated", {NAME: b"secret"}, token="hf_test")
    with pytest.raises(BadWeights, match=f"gated. Accept its terms at {hub.url}/acme/gated"):
        fetch("acme/gated")
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    assert fetch("acme/gated").read_bytes() == b"secret"


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("acme/typo", "neither a path on this machine nor a repository"),
        (f"{REPO}:Q3_K", "It has Q4_K_M, Q8_0."),
        ("acme/exl2@5bpw", r"no revision 5bpw.*: 4\.0bpw, 6\.0bpw, main\."),
        ("acme/exl2", r"holds no GGUF or safetensors.*@REVISION: 4\.0bpw, 6\.0bpw\."),
    ],
)
def test_what_is_missing_is_explained_with_the_choices(hub, source, complaint):
    for branch in ("main", "4.0bpw", "6.0bpw"):
        hub.publish("acme/exl2", {"README.md": branch.encode()}, revision=branch)
    with pytest.raises(BadWeights, match=complaint):
        locate(source)


def test_a_hub_that_is_gone_is_not_mistaken_for_a_missing_repository(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(BadWeights, match=r"not downloaded yet.*cannot be reached"):
        locate(REPO)


def test_a_listing_cannot_name_a_file_outside_the_cache(hub):
    hub.publish("acme/odd", {"../m.gguf": b"x"})
    with pytest.raises(BadWeights, match="malformed"):
        locate("acme/odd")


def test_a_failure_that_has_no_message_is_named_by_its_kind():
    with pytest.raises(BadWeights, match=r"\(TimeoutError\)"), explained(Reference(REPO)):
        raise TimeoutError


@pytest.fixture
def waits(monkeypatch):
    waits = []
    monkeypatch.setattr("engines.weights.listing.time", Mock(time=lambda: 0, sleep=waits.append))
    return waits


def test_a_rate_limit_is_waited_out_for_as_long_as_the_hub_says(hub, waits):
    hub.refusals = [{"retry-after": "120"}, {"ratelimit": '"api";r=0;t=55'}]
    weights = locate(REPO)
    hub.refusals = [{"retry-after": "Thu, 01 Jan 1970 00:03:00 GMT"}, {}, {"retry-after": "soon"}]
    assert weights.fetch(Progress()).read_bytes() == CONTENT
    assert waits == [120, 56, 180, 30, 30]


def test_a_rate_limit_that_is_too_long_is_reported_at_once(hub, waits):
    hub.refusals = [{"retry-after": "3600"}]
    with pytest.raises(BadWeights, match=r"HF_TOKEN raises the limit.* in 3600 s"):
        locate(REPO)
    assert not waits


def test_an_older_record_learns_its_neighbours_once_and_keeps_its_commit(hub, tmp_path):
    path, record = fetch(), next((tmp_path / "cache").rglob("*.json"))
    older = {key: value for key, value in json.loads(record.read_text()).items() if key != "ggufs"}
    record.write_text(json.dumps(older))
    hub.publish(REPO, {NAME: b"retrained", "mmproj-F16.gguf": b"other eyes"})
    assert locate(REPO).nearby(["mmproj-F16.gguf"]).fetch(Progress()).read_bytes() == b"eyes"
    assert "mmproj-F16.gguf" in json.loads(record.read_text())["ggufs"]
    assert fetch() == path
