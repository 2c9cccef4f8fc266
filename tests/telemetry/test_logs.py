import asyncio
import io
import json
import logging
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.runtime.events import Changed, FailedOver, Notice, Served, Shifted
from gateway.scheduling.types import Reason, Why
from gateway.telemetry.history import KEPT_REQUESTS, History
from gateway.telemetry.logs import configure, log_event, printable

FASTEST = Reason(Why.FASTEST, "fastest for 8 at once")
ANSWERED = Served(
    id="req_1",
    model="m",
    variant="batch",
    engine="vllm",
    reason=FASTEST,
    outcome="ok",
    client="alice",
    prompt_tokens=30,
    cached_tokens=10,
    output_tokens=120,
    wait_seconds=0.004,
    first_token_seconds=0.12,
    total_seconds=2.14,
)
UNRULY = "a\nb\r\x1b[2J\x9b\u2028\u202e\udcff"


def log_now(event):
    async def one_turn():
        log_event(event)
        await asyncio.sleep(0)

    asyncio.run(one_turn())


def configure_alone(format):
    """pytest's own handlers would put a lone surrogate in a report, which xdist cannot send."""
    logging.root.handlers.clear()
    configure("info", format)


@pytest.fixture(autouse=True)
def _logging_as_it_was():
    handlers, level = logging.root.handlers[:], logging.root.level
    yield
    logging.captureWarnings(False)
    logging.root.handlers[:] = handlers
    logging.root.setLevel(level)
    for package in ("gateway", "engines"):
        logging.getLogger(package).setLevel(logging.NOTSET)


@pytest.mark.parametrize(
    ("event", "line"),
    [
        (
            ANSWERED,
            "info    req_1 ok m on batch (vllm), fastest for 8 at once | wait 4 ms, "
            "first token 120 ms, total 2.1 s | 30 in (10 cached), 120 out | key alice",
        ),
        (
            Served(id="r", model="m", outcome="queue_timeout", wait_seconds=9, total_seconds=9),
            "warning r queue_timeout m | wait 9.0 s, total 9.0 s",
        ),
        (
            Changed(model="m", variant="v", engine="e", what="started", reason=FASTEST, seconds=4),
            "info    m: v (e) started in 4.0 s: fastest for 8 at once",
        ),
        (
            Shifted(model="m", source="a", target="b", reason=FASTEST),
            "info    m: shifted from a to b: fastest for 8 at once",
        ),
        (
            FailedOver(id="r", model="m", variant="v", engine="e", continued=True, cause="died"),
            "warning m: v (e) failed request r, continuing its answer: died",
        ),
        (Notice(level="warning", message="100% full"), "warning 100% full"),
    ],
)
def test_each_event_is_one_readable_line(capsys, event, line):
    configure("info", "text")
    log_now(event)
    assert capsys.readouterr().err.partition(" ")[2] == line + "\n"


def test_json_has_the_fields_of_the_event(capsys):
    configure("info", "text")
    configure("info", "json")
    log_now(ANSWERED)
    line = json.loads(capsys.readouterr().err)
    assert line["time"].endswith("Z")
    assert (line["type"], line["level"], line["id"]) == ("request", "info", "req_1")
    assert (line["variant"], line["first_token_seconds"]) == ("batch", 0.12)
    assert line["reason"] == {"why": "fastest", "text": "fastest for 8 at once"}


@pytest.mark.parametrize("format", ["text", "json"])
def test_no_text_can_break_a_line_or_drive_the_terminal(capsys, format):
    configure_alone(format)
    log_now(Notice(level="info", message=UNRULY))
    logging.getLogger("engines.any").warning("%s", UNRULY)
    lines = capsys.readouterr().err.removesuffix("\n").split("\n")
    assert len(lines) == 2
    assert all(line.isprintable() for line in lines)


@given(st.text(st.characters()))
def test_escaping_leaves_only_printable_text_and_keeps_what_was(text):
    assert printable(text).isprintable()
    assert printable(f"größe 大小{text}").startswith("größe 大小")


def test_a_traceback_cannot_pass_for_other_lines(capsys):
    configure_alone("text")
    logging.getLogger("gateway.any").error("It broke", exc_info=ValueError(UNRULY))
    first, *rest = capsys.readouterr().err.removesuffix("\n").split("\n")
    assert first.endswith("It broke")
    assert "ValueError" in rest[0]
    assert all(line.startswith("    ") and line.isprintable() for line in rest)


def test_the_level_silences_requests_that_went_well(capsys):
    configure("warning", "text")
    log_now(ANSWERED)
    assert capsys.readouterr().err == ""


def test_debug_does_not_let_libraries_log_what_they_send(capsys):
    configure("debug", "text")
    logging.getLogger("httpx").info("POST /?token=secret")
    logging.getLogger("gateway.any").debug("ours")
    assert capsys.readouterr().err.partition(" ")[2] == "debug   ours\n"


def test_lines_go_to_whatever_has_replaced_stderr(monkeypatch):
    configure("info", "text")
    monkeypatch.setattr(sys, "stderr", stand_in := io.StringIO())
    log_now(ANSWERED)
    assert "req_1" in stand_in.getvalue()


async def test_the_events_of_one_loop_iteration_share_a_write_in_the_next(monkeypatch):
    configure("info", "text")
    writes = []
    monkeypatch.setattr(sys, "stderr", SimpleNamespace(write=writes.append, flush=lambda: None))
    for turn in (["one", "two"], ["three"]):
        for message in turn:
            log_event(Notice(level="info", message=message))
        await asyncio.sleep(0)
        assert [line.split()[-1] for line in writes.pop().splitlines()] == turn
    assert not writes


async def test_no_other_line_overtakes_an_event(capsys):
    configure("info", "text")
    log_event(Notice(level="info", message="one"))
    logging.getLogger("gateway.any").warning("two")
    await asyncio.sleep(0)
    assert [line.split()[-1] for line in capsys.readouterr().err.splitlines()] == ["one", "two"]


def request(number):
    return Served(id=str(number), model="m", outcome="ok")


def test_a_reader_of_the_history_gets_each_event_once_and_in_order():
    history = History()
    history.record(request(1))
    cursor = history.cursor
    for event in (request(2), Notice(level="warning", message="Mind"), request(3)):
        history.record(event)

    assert [event.get("id") for event in history.since(0)] == ["1", "2", None, "3"]
    assert [event.get("id") for event in history.since(cursor)] == ["2", None, "3"]
    assert history.since(history.cursor) == []


def test_a_flood_of_requests_is_bounded_and_spares_the_decisions():
    history = History()
    history.record(Notice(level="info", message="Before"))
    for number in range(3 * KEPT_REQUESTS):
        history.record(request(number))

    notice, *requests = history.since(0)
    assert notice["message"] == "Before"
    assert len(requests) == KEPT_REQUESTS
    assert requests[-1]["id"] == str(3 * KEPT_REQUESTS - 1)
