import re
from urllib.parse import unquote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.api.headers import as_value
from gateway.runtime.request import Route
from gateway.scheduling.types import Reason, Why
from tests.support.scripted_app import STOP


@given(st.text(st.characters(exclude_categories=())))
def test_any_text_makes_a_legal_header_value(text):
    assert re.fullmatch(rb"([!-~]([ -~]*[!-~])?)?", as_value(text))


@pytest.mark.parametrize("stream", [False, True])
async def test_a_variants_name_and_reason_stay_text(api, stream):
    name = "快\r\nset-cookie: a=100%"
    api.runtime.script = [Route(name, Reason(Why.ONLY, f"only {name}")), STOP]
    headers = (await api.chat(stream=stream)).headers
    assert unquote(headers["x-gearshift-variant"]) == name
    assert unquote(headers["x-gearshift-reason"]) == f"only {name}"
    assert "set-cookie" not in headers


async def test_every_reply_has_an_id_of_its_own(api):
    replies = [
        await api.chat(),
        await api.chat(stream=True),
        await api.chat(n=0),
        await api.chat(headers={"host": "elsewhere.example"}),
        await api.http.get("/health"),
        await api.http.get("/nowhere"),
    ]
    assert [reply.status_code for reply in replies] == [200, 200, 400, 403, 200, 404]
    assert len({reply.headers["x-request-id"] for reply in replies}) == len(replies)


@pytest.mark.parametrize(
    ("sent", "kept"), [(b"trace-1.a", True), (b"a b", False), (b"\xff", False), (b"a" * 129, False)]
)
async def test_a_clients_id_is_kept_if_it_is_fit_for_a_log(api, sent, kept):
    returned = (await api.chat(headers={"x-request-id": sent})).headers["x-request-id"]
    assert (returned.encode() == sent) is kept
    assert api.runtime.job.id == returned


TRACE, SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.mark.parametrize(
    ("sent", "trace_id"),
    [
        (f"00-{TRACE}-{SPAN}-01", TRACE),
        (f"01-{TRACE.upper()}-{SPAN}-00-later-fields", TRACE),
        (f"ff-{TRACE}-{SPAN}-01", ""),
        (f"00-{'0' * 32}-{SPAN}-01", ""),
        (f"00-{TRACE[:-2]} x-{SPAN}-01", ""),
    ],
)
async def test_a_trace_id_is_taken_from_a_well_formed_traceparent(api, sent, trace_id):
    assert (await api.chat(headers={"traceparent": sent})).status_code == 200
    await api.chat(headers={"traceparent": sent}, model="unknown")
    assert api.runtime.job.trace_id == api.runtime.entries[-1].trace_id == trace_id
