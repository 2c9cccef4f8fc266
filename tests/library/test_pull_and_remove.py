import itertools
import json
import mmap
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import scan_cache_dir, try_to_load_from_cache

from engines.errors import BadWeights
from engines.headers import read_model_info
from engines.llamacpp import convert
from engines.llamacpp.conversions import conversions_of
from engines.progress import Progress
from engines.weights import locate, transfer
from gateway.errors import GatewayError
from gateway.library.in_use import Lease
from gateway.library.pull import hub_reference, plan_pull, sources_of
from gateway.library.records import record_file
from gateway.library.removal import remove
from tests.support import made_up
from tests.support.library import everything_in, files_of, in_hub_cache, library_of, pull, tiny
from tests.support.made_up import TINY

REPO = "acme/tiny-GGUF"
Q4, Q8 = f"{REPO}:Q4_K_M", f"{REPO}:Q8_0"


@pytest.fixture
def downloads(tmp_path, cache):
    """Gives every file that pulls have downloaded or converted."""

    def files():
        folders = [*(tmp_path / "hf" / "hub").glob("models--*"), *cache.glob("converted/[!.]*")]
        return [path for folder in folders for path in everything_in(folder)]

    return files


@pytest.fixture
def quick_converter(monkeypatch):
    monkeypatch.setattr(convert, "converter", lambda *_: [])
    monkeypatch.setattr(convert, "write", lambda command, target, *_: tiny(target))


def served_bytes(name):
    [variant] = library_of().models[name].config.variants.values()
    return locate(variant.weights).paths[0].read_bytes()


def update(hub, tmp_path, mark="new"):
    newer = tiny(tmp_path / f"{mark}.gguf", mark=mark)
    hub.publish(REPO, {"tiny-Q4_K_M.gguf": newer})
    return newer.read_bytes()


def test_a_pulled_model_needs_the_hub_no_more_and_its_removal_leaves_nothing(hub, downloads):
    assert pull(Q4)
    hub.requests.clear()

    model = library_of().models[Q4]
    assert hub.requests == [] and locate(Q4).paths == list(model.files)
    assert json.loads(record_file(Q4).read_text())["format"] == 1

    removal = remove(Q4)
    assert (removal.freed_bytes, removal.kept) == (model.size_bytes, [])
    assert not (downloads() or library_of().models or library_of().unfinished)


@pytest.mark.parametrize(
    "text", [Q4, f"hf.co/{REPO}:q4_k_m", f"{Q4}:latest", f" https://huggingface.co/{Q4}"]
)
def test_a_reference_has_one_spelling(text):
    assert hub_reference(text) == Q4


def test_pulling_again_updates_and_frees_the_old_version(hub, tmp_path):
    pull(Q4)
    hub.publish(REPO, {**hub.commits[hub.revisions[REPO]["main"]], "README.md": b"A new card."})
    sent_bytes = hub.sent_bytes
    assert not pull(Q4) and hub.sent_bytes == sent_bytes

    newer = update(hub, tmp_path)
    assert pull(*sources_of(Q4), name=Q4)

    assert served_bytes(Q4) == locate(Q4).paths[0].read_bytes() == newer
    report = scan_cache_dir(tmp_path / "hf" / "hub")
    assert (report.size_on_disk, report.warnings) == (len(newer), [])


def test_an_update_spares_the_version_that_a_running_server_names(hub, tmp_path):
    pull(Q4, name="pulled")
    [older], lease = locate(Q4).paths, Lease()
    lease.hold([Q4])
    update(hub, tmp_path)

    assert pull(Q4, name="pulled") and older.exists()
    lease.release()
    assert not pull(Q4, name="pulled") and not older.exists()


def test_a_projector_comes_with_its_model_and_goes_with_the_last(hub, tmp_path, downloads):
    keys = {"clip.has_vision_encoder": True, "clip.vision.projection_dim": TINY.width}
    projector = made_up.write_gguf(tmp_path / "p", {"general.type": "mmproj", **keys}, {})
    hub.publish(REPO, {**hub.commits[hub.revisions[REPO]["main"]], "mmproj-F16.gguf": projector})
    pull(Q4), pull(Q8)

    remove(Q4)
    assert {"mmproj-F16.gguf", "tiny-Q8_0.gguf"} == {p.name for p in downloads() if p.is_symlink()}
    remove(Q8)
    assert not downloads()


def test_an_interrupted_update_leaves_the_old_model_and_resumes(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "_RETRY_SECONDS", ())
    pull(Q4), pull(Q8)
    older, newer = served_bytes(Q4), update(hub, tmp_path)
    plan_pull(Q4, [Q4])  # The header is read once.
    hub.allowance_bytes = len(newer) // 2
    with pytest.raises(BadWeights):
        pull(Q4)
    remove(Q8)
    assert served_bytes(Q4) == older

    hub.allowance_bytes = len(newer) // 2 + 1
    assert pull(Q4) and served_bytes(Q4) == newer


def test_weights_share_a_name_only_if_they_can_be_one_model(hub, tmp_path):
    hub.publish("acme/other", {"o.gguf": tiny(tmp_path / "o.gguf", model=replace(TINY, layers=3))})
    pull(Q4, REPO, name="tiny")
    pull(Q8, name="tiny")
    with pytest.raises(GatewayError, match=r"different models: .*3 and 2 layers"):
        pull("acme/other", name="tiny")

    assert sources_of("tiny") == [Q4, Q8]
    assert list(library_of().models["tiny"].config.variants) == ["llamacpp", "llamacpp-2"]


def test_what_two_models_share_goes_with_the_last(hub, downloads, tmp_path, quick_converter):
    hub.publish("acme/tiny", files_of(made_up.folder(tmp_path / "tiny", TINY)))
    pull("acme/tiny", name="first"), pull("acme/tiny", name="second")
    before = downloads()
    assert any(path.suffix == ".gguf" for path in before)

    first = remove("first")
    assert (first.freed_bytes, downloads()) == (0, before) and "`second` uses" in first.kept[0]
    assert remove("second").freed_bytes and not downloads()


def test_of_a_users_own_folder_only_the_conversion_goes(tmp_path, downloads, quick_converter):
    folder = made_up.folder(tmp_path / "mine", TINY)
    before = everything_in(folder)
    pull(str(folder), name="mine")

    assert remove("mine").freed_bytes and not downloads()
    assert everything_in(folder) == before


def test_safetensors_are_quantised_unless_that_file_is_published(hub, tmp_path):
    files = files_of(made_up.folder(tmp_path / "8b", made_up.LLAMA_8B))
    hub.publish("acme/8b", {**files, "8b-Q8_0.gguf": tiny(tmp_path / "q8.gguf")})
    assert locate("acme/8b:Q8_0").is_gguf

    plan = plan_pull("8b", ["acme/8b:q4_k_m"])

    [weights] = plan.forms.values()
    true = read_model_info(locate(str(made_up.gguf(tmp_path / "8b.gguf", made_up.LLAMA_8B))))
    info = read_model_info(weights)
    assert (list(plan.config.variants), info.precision) == (["llamacpp"], "Q4_K_M")
    assert 1 <= info.weights_bytes / true.weights_bytes < 1.04
    assert conversions_of(weights)[0] not in conversions_of(weights.original)


def test_a_conversion_follows_the_contents_of_its_safetensors(tmp_path, quick_converter):
    tensors = made_up.folder(tmp_path / "mine", TINY) / "model.safetensors"

    def converted():
        return convert.as_gguf(locate(str(tensors.parent)), Progress())

    converted().write_text("the first")
    before = tensors.stat()
    while tensors.stat().st_ctime_ns == before.st_ctime_ns:
        tensors.chmod(0o600)
    assert converted().read_text() == "the first"

    tensors.write_bytes(tensors.read_bytes()[:-1] + b"x")
    os.utime(tensors, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert converted().read_bytes().startswith(b"GGUF")


def test_a_record_that_lists_a_users_files_deletes_none(tmp_path):
    pull(str(mine := tiny(tmp_path / "mine" / "t.gguf")), name="t")
    record = json.loads(record_file("t").read_text())
    record_file("t").write_text(json.dumps(record | {"owned": [str(mine), str(mine.parent)]}))

    assert remove("t").freed_bytes == 0 and mine.exists()


def test_what_another_client_downloaded_before_stays(hub, tmp_path):
    commit = hub.revisions[REPO]["main"]
    theirs = {"tiny-Q8_0.gguf": hub.commits[commit]["tiny-Q8_0.gguf"]}
    in_hub_cache(tmp_path / "hf" / "hub", REPO, theirs, commit)
    before = everything_in(tmp_path / "hf" / "hub" / "models--acme--tiny-GGUF").keys()
    pull(Q4, Q8, name="both")

    removal = remove("both")

    assert removal.freed_bytes and "before the pull" in removal.kept[0]
    assert everything_in(tmp_path / "hf" / "hub" / "models--acme--tiny-GGUF").keys() == before


def test_another_client_still_finds_its_older_revision_offline(hub, tmp_path):
    downloaded = tmp_path / "hf" / "hub"
    theirs = in_hub_cache(downloaded, REPO, {"old.gguf": tiny(tmp_path / "old.gguf", mark="old")})

    pull(Q4), remove(Q4)

    assert try_to_load_from_cache(REPO, "old.gguf", downloaded) == str(theirs / "old.gguf")


def test_a_conversion_stays_for_a_model_that_names_its_file(tmp_path, downloads, quick_converter):
    pull(str(made_up.folder(tmp_path / "mine", TINY)), name="mine")
    [made] = [path for path in downloads() if path.suffix == ".gguf"]
    pull(str(made), name="made")

    remove("mine"), pull(str(made), name="made")
    assert made.exists()
    assert remove("made").freed_bytes and not downloads()


def test_what_another_client_has_taken_since_stays(hub, downloads):
    pull(Q4)
    (locate(Q4).paths[0].parent / ".gitattributes").touch()
    before = downloads()

    assert "another program" in remove(Q4).kept[0] and downloads() == before


def test_what_a_running_server_is_set_to_use_stays_until_it_stops(hub, downloads):
    pull(Q4)
    before, lease = downloads(), Lease()
    lease.hold([Q4])
    assert "a running server" in remove(Q4).kept[0] and downloads() == before
    assert not library_of().models

    lease.release()
    assert remove(Q4).freed_bytes and not downloads()


@pytest.mark.skipif(sys.platform != "linux", reason="mappings are read from /proc")
def test_what_a_program_has_mapped_stays(hub, downloads):
    pull(Q4)
    with locate(Q4).paths[0].open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    with mapping:
        assert f"process {os.getpid()}" in remove(Q4).kept[0]
        (lease := Lease()).hold([])  # Now it is a server, whose engines may map what is removed.
        assert remove(Q4).freed_bytes and not downloads()
    lease.release()


def test_a_record_from_a_later_release_is_left_alone_with_all_that_it_may_use(hub, downloads):
    pull(Q4), pull(Q4, name="later")
    record_file("later").write_text(text := '{"format": 2}')
    before = downloads()

    assert "later Gearshift" in next(iter(library_of().unreadable.values()))
    for change in (lambda: remove("later"), lambda: pull(Q8, name="later")):
        with pytest.raises(GatewayError, match="later Gearshift"):
            change()
    assert remove(Q4).freed_bytes == 0
    assert (record_file("later").read_text(), downloads()) == (text, before)


def test_a_damaged_record_or_a_lost_file_is_reported_and_mended_by_a_pull(hub):
    pull(Q4), pull(Q8)
    record_file(Q4).write_text("{")
    locate(Q8).paths[0].resolve().unlink()
    assert len(library_of().unreadable) == 2 and not library_of().models

    pull(Q4), pull(Q8)
    assert list(library_of().models) == [Q4, Q8]


@pytest.mark.parametrize("name", ["../../x", "a" * 200, "Café ☕", ".", "A/b:C"])
def test_any_printable_name_will_do(hub, name):
    pull(Q4, name=name)
    assert list(library_of().models) == [name] and remove(name).freed_bytes


# Runs one piece of work in a fork for each line of input, and kills it at that change to a file.
KILLER = """
import os, signal, sys
from gateway.library.removal import remove
from tests.support.library import pull
from engines.registry import engine_named
import huggingface_hub.hf_api
engine_named("llamacpp")

def hook(event, args):
    global left
    writes = event == "open" and isinstance(args[2], int) and args[2] & os.O_CREAT
    if writes or event in ("os.rename", "os.remove", "os.symlink", "os.rmdir"):
        if (left := left - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)

for line in sys.stdin:
    if not (child := os.fork()):
        left = int(line)
        sys.addaudithook(hook)
        (remove if sys.argv[1] == "remove" else pull)(sys.argv[2])
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.mark.parametrize(
    "work",
    [
        pytest.param("pull", marks=pytest.mark.full),
        "remove",
        pytest.param("update", marks=pytest.mark.full),
    ],
)
def test_a_kill_at_any_point_leaves_the_library_whole(hub, tmp_path, downloads, work):
    original = hub.commits[hub.revisions[REPO]["main"]]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    command = [sys.executable, "-c", KILLER, work, Q4]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as killer:
        for point in itertools.count():
            hub.publish(REPO, original)
            versions = [original["tiny-Q4_K_M.gguf"].read_bytes()]
            if work != "pull":
                pull(Q4)
            if work == "update":
                versions.append(update(hub, tmp_path))

            killer.stdin.write(f"{point}\n")
            status = int(killer.stdout.readline())

            library = library_of()
            assert status in (0, -9) and not library.unreadable
            assert served_bytes(Q4) in versions if library.models else work != "update"
            if work != "remove":
                pull(Q4)
                assert served_bytes(Q4) == versions[-1]
            if library_of().models or library.unfinished:
                remove(Q4)
            assert not downloads()
            shutil.rmtree(tmp_path / "hf", ignore_errors=True)
            if status == 0:
                break
    assert point > 8
