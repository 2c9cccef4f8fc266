from gateway.runtime.events import Notice, Served
from gateway.telemetry.history import KEPT_REQUESTS, History


def request(number):
    return Served(id=str(number), model="m", outcome="ok")


def test_a_reader_gets_each_entry_once_and_in_order():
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
