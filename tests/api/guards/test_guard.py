"""Requests go straight into the ASGI callable: the names and addresses here are only labels."""

import asyncio

import httpx
import pytest
from starlette.responses import JSONResponse

from gateway.api.guards import Guard, client_of
from gateway.config.schema import Config
from gateway.runtime.events import EventBus
from gateway.runtime.keys import Keyring
from tests.support.gateway import sim_variant

KEYS = ["plain-secret", {"key": "admin-secret", "name": "ops", "admin": True}]
PLAIN, ADMIN = {"x-api-key": "plain-secret"}, {"x-api-key": "admin-secret"}
PAGE = {"origin": "https://chat.example.org"}
PREFLIGHT = PAGE | {
    "access-control-request-method": "POST",
    "access-control-request-headers": "authorization,content-type",
}


class Site:
    """A guarded app that says who called. Some paths wait for `go`, and one fails."""

    def __init__(self, **server):
        self.reload(**server)
        self.entries, events = [], EventBus()
        events.subscribe(self.entries.append)
        self.guarded = Guard(self.app, lambda: self.config, Keyring(events), events)
        self.waiting, self.go = asyncio.Event(), asyncio.Event()

    def reload(self, **server):
        self.config = Config(server=server, models={"m": {"variants": {"v": sim_variant()}}})

    async def app(self, scope, receive, send):
        if scope["path"] == "/v1/broken":
            raise ZeroDivisionError
        if scope["path"] == "/v1/slow":
            await self.pause()
        client = client_of(scope)
        await JSONResponse({"client": client and client.name})(scope, receive, send)
        if scope["path"] == "/v1/slow-to-tidy-up":
            await self.pause()

    async def pause(self):
        self.waiting.set()
        await self.go.wait()

    async def call(self, path="/v1/models", headers=None, *, method="GET", peer="127.0.0.1"):
        transport = httpx.ASGITransport(self.guarded, client=(peer, 1))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1:8000") as http:
            return await http.request(method, path, headers=headers)

    async def begin(self, path):
        task = asyncio.create_task(self.call(path, PLAIN))
        await self.waiting.wait()
        return task


def assert_refused(reply, status, code, naming):
    error = reply.json()["error"]
    assert (reply.status_code, error["code"]) == (status, code)
    assert naming in error["message"]
    assert "secret" not in reply.text


@pytest.mark.parametrize(
    ("headers", "name"),
    [
        ({"authorization": "Bearer plain-secret"}, "key1"),
        ({"authorization": "bearer  admin-secret"}, "ops"),
        (ADMIN, "ops"),
        (ADMIN | {"authorization": "Bearer placeholder"}, "ops"),
    ],
)
async def test_a_key_is_taken_from_either_header_and_known_by_its_name(headers, name):
    assert (await Site(api_keys=KEYS).call(headers=headers)).json() == {"client": name}


@pytest.mark.parametrize(
    "value", ["", "Bearer", "Bearer plain-secre", "Bearer plain-secrets", "Basic plain-secret"]
)
async def test_a_wrong_key_is_refused_and_not_repeated(value):
    reply = await Site(api_keys=KEYS).call(headers={"authorization": value})
    assert_refused(reply, 401, "invalid_api_key", "API key")


async def test_only_health_and_the_static_pages_are_open():
    site = Site(api_keys=KEYS)
    for path in ("/health", "/ready", "/", "/docs", "/openapi.json", "/static/page.js"):
        assert (await site.call(path)).status_code == 200
    for path in ("/v1/models", "/metrics", "/admin/status", "/healthz", "/health/x", "/new"):
        assert (await site.call(path)).status_code == 401


async def test_metrics_take_any_key_or_can_be_opened():
    assert (await Site(api_keys=KEYS).call("/metrics", PLAIN)).status_code == 200
    assert (await Site(api_keys=KEYS, open_metrics=True).call("/metrics")).status_code == 200


async def test_with_keys_admin_routes_need_an_admin_wherever_it_is():
    site = Site(api_keys=KEYS)
    for path in ("/admin/status", "/%61dmin%2Fstatus"):
        assert_refused(await site.call(path, PLAIN), 403, "forbidden", "admin: true")
    assert (await site.call("/admin/status", ADMIN, peer="192.0.2.1")).status_code == 200


@pytest.mark.parametrize("peer", ["127.0.0.1", "::1", "::ffff:127.0.0.1"])
async def test_without_keys_admin_routes_answer_this_machine(peer):
    own_page = {"host": "localhost:8000", "origin": "http://localhost:8000"}
    assert (await Site().call("/admin/status", own_page, peer=peer)).status_code == 200


@pytest.mark.parametrize(
    ("peer", "headers"),
    [
        ("192.0.2.1", {}),
        ("192.0.2.1", {"x-forwarded-for": "127.0.0.1"}),
        ("127.0.0.1", {"x-forwarded-for": "192.0.2.1"}),
        ("127.0.0.1", {"forwarded": "for=192.0.2.1"}),
        ("127.0.0.1", {"x-real-ip": "192.0.2.1"}),
        ("127.0.0.1", {"host": "llm.example.org"}),
        ("127.0.0.1", {"host": "host.docker.internal:8000"}),
        ("127.0.0.1", PAGE),
    ],
)
async def test_without_keys_admin_routes_refuse_other_machines_proxies_and_sites(peer, headers):
    site = Site(allowed_hosts="llm.example.org", cors_origins="*")
    assert (await site.call("/v1/models", headers, peer=peer)).status_code == 200
    reply = await site.call("/admin/status", headers, peer=peer)
    assert_refused(reply, 403, "forbidden", "server.api_keys")


@pytest.mark.parametrize(
    "host",
    [
        "localhost",
        "LOCALHOST.:8000",
        "app.localhost",
        "[::1]:8000",
        "192.0.2.1:8000",
        "host.docker.internal:8000",
        "llm.example.org",
        "a.lab.example.org:443",
    ],
)
async def test_local_and_listed_names_are_answered(host):
    site = Site(allowed_hosts=["LLM.example.org:8000", "*.lab.example.org"])
    assert (await site.call(headers={"host": host})).status_code == 200


@pytest.mark.parametrize(
    "host", ["example.org", "localhost.example.org", "127.0.0.1.example.org", "notlocalhost"]
)
async def test_other_names_are_refused_unless_a_key_protects_the_server(host):
    rebound = {"host": host, "origin": f"http://{host}"}
    assert_refused(await Site().call(headers=rebound), 403, "forbidden", "server.allowed_hosts")
    assert (await Site(api_keys=KEYS).call(headers=rebound | PLAIN)).status_code == 200


@pytest.mark.parametrize(
    "origin", ["null", "http://127.0.0.1:3000", "https://chat.example.org.test", "http://1"]
)
async def test_an_unlisted_page_cannot_reach_a_keyless_server(origin):
    site = Site(cors_origins=[PAGE["origin"], "http://[::1]"])
    reply = await site.call(headers={"origin": origin}, method="POST")
    assert_refused(reply, 403, "forbidden", "server.cors_origins")
    assert "access-control-allow-origin" not in reply.headers


@pytest.mark.parametrize(
    ("listed", "origin"),
    [
        ("HTTPS://Chat.example.org/", "https://chat.example.org"),
        ("http://localhost:*", "http://localhost:5173"),
        ("http://[::1]:3000", "http://[::1]:3000"),
    ],
)
async def test_a_listed_page_may_read_the_reply(listed, origin):
    reply = await Site(cors_origins=listed).call(headers={"origin": origin})
    assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, origin)


async def test_a_listed_page_passes_preflight_without_a_key_and_can_read_errors():
    site = Site(api_keys=KEYS, cors_origins=PAGE["origin"])
    reply = await site.call(headers=PREFLIGHT, method="OPTIONS")
    assert reply.status_code == 204
    assert reply.headers["access-control-allow-headers"] == "authorization,content-type"
    refused = await site.call(headers=PAGE)
    assert refused.status_code == 401
    assert refused.headers["access-control-allow-origin"] == PAGE["origin"]


async def test_with_keys_an_unlisted_origin_fails_preflight_but_a_desktop_app_works():
    site = Site(api_keys=KEYS)
    reply = await site.call(headers=PREFLIGHT, method="OPTIONS")
    assert_refused(reply, 403, "forbidden", "server.cors_origins")
    reply = await site.call(headers=PLAIN | {"origin": "app://notes"})
    assert reply.status_code == 200
    assert "access-control-allow-origin" not in reply.headers


async def test_a_rate_limit_says_when_to_return_and_touches_only_that_keys_api_calls():
    site = Site(api_keys=[{"key": "plain-secret", "rate": "1/h"}, KEYS[1]])
    assert (await site.call(headers=PLAIN)).status_code == 200
    reply = await site.call(headers=PLAIN)
    assert_refused(reply, 429, "rate_limit_exceeded", "`rate`")
    assert 3000 < int(reply.headers["retry-after"]) <= 3600
    assert (await site.call("/metrics", PLAIN)).status_code == 200
    assert (await site.call(headers=ADMIN)).status_code == 200


async def test_a_request_that_began_before_a_reload_counts_after_it():
    site = Site(api_keys=KEYS)
    running = await site.begin("/v1/slow")
    site.reload(api_keys=["new-secret", {"key": "plain-secret", "concurrency": 1}])
    reply = await site.call(headers=PLAIN)
    assert_refused(reply, 429, "rate_limit_exceeded", "`concurrency`")
    assert reply.headers["retry-after"] == "1"
    assert (await site.call(headers=ADMIN)).status_code == 401

    site.go.set()
    assert (await running).status_code == 200
    assert (await site.call(headers=PLAIN)).status_code == 200


async def test_a_place_is_given_back_after_a_failure_or_a_cancellation():
    site = Site(api_keys=[{"key": "plain-secret", "concurrency": 1}])
    with pytest.raises(ZeroDivisionError):
        await site.call("/v1/broken", PLAIN)
    running = await site.begin("/v1/slow")
    running.cancel()
    await asyncio.wait([running])
    assert (await site.call(headers=PLAIN)).status_code == 200


async def test_a_place_is_free_once_the_last_byte_is_sent():
    site = Site(api_keys=[{"key": "plain-secret", "concurrency": 1}])
    tidying = await site.begin("/v1/slow-to-tidy-up")
    assert (await site.call(headers=PLAIN)).status_code == 200
    site.go.set()
    await tidying


async def test_refused_api_requests_are_published_with_the_keys_name_and_nothing_sent():
    site = Site(api_keys=[{"key": "plain-secret", "name": "team", "rate": "1/min"}])
    for headers in ({"x-api-key": "wrong-secret"}, PLAIN, PLAIN):
        await site.call(headers=headers)
    await site.call("/admin/status")
    assert [(entry.outcome, entry.client) for entry in site.entries] == [
        ("invalid_api_key", ""),
        ("rate_limit_exceeded", "team"),
    ]
    assert "secret" not in repr(site.entries)
