"""Connections that show no valid token are short-lived and few, and cost those who have one nothing."""

import asyncio
import socket
from contextlib import suppress

import pytest

from interpreter.api.connections import client_of
from interpreter.common import limits
from tests.support.client import connect, server_sent, until
from tests.support.server import TOKEN

pytestmark = pytest.mark.in_memory

HALF = b"GET /v1/sessions HTTP/1.1\r\nHost: x\r\nAuthor"
HEALTH = b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n"
LISTING = f"GET /v1/sessions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n\r\n".encode()
SLOW_BODY = b"POST %s HTTP/1.1\r\nHost: x\r\nContent-Length: 1000\r\n\r\n{"


class Raw:
    def __init__(self, server, data, source):
        self.socket = socket.create_connection(("127.0.0.1", server.port), source_address=(source, 0))
        self.socket.sendall(data)
        self.socket.setblocking(False)
        self.received = b""

    @property
    def is_open(self):
        try:
            while data := self.socket.recv(1 << 20):
                self.received += data
        except BlockingIOError:
            return True
        except ConnectionError:
            pass
        return False

    def send(self, data):
        with suppress(ConnectionError):
            self.socket.sendall(data)


@pytest.fixture
def raw(server, clock):
    opened = []

    async def open_one(data=b"", source="127.0.0.1"):
        opened.append(Raw(server, data, source))
        await clock.settle()
        return opened[-1]

    yield open_one
    for connection in opened:
        connection.socket.close()


@pytest.mark.parametrize("sent", [b"", HALF, HEALTH, SLOW_BODY % b"/v1/sessions", SLOW_BODY % b"/nowhere"])
async def test_a_connection_with_no_token_is_closed_soon_though_it_trickles(raw, clock, sent):
    connection = await raw(sent)
    await clock.advance(limits.ANONYMOUS_TIMEOUT_S / 2)
    assert connection.is_open
    connection.send(b"i")
    await clock.advance(limits.ANONYMOUS_TIMEOUT_S / 2 + 1)
    assert not connection.is_open


async def test_a_connection_with_a_token_may_idle_but_each_request_owes_its_own(raw, clock):
    connection = await raw(LISTING)
    for request in (HEALTH, LISTING, SLOW_BODY % b"/v1/sessions"):
        await clock.advance(300)
        assert connection.is_open
        connection.send(request)
    await clock.advance(limits.ANONYMOUS_TIMEOUT_S + 1)
    assert not connection.is_open
    assert connection.received.count(b"200 OK") == 3


async def test_sockets_streams_polls_and_slow_uploads_outlast_the_deadline(api, box, clock):
    is_due = asyncio.Event()

    async def slowly():
        yield b"first "
        await is_due.wait()
        yield b"second"

    link = (await box.upload("old", b"linked") and await box.post("/links", path="old"))["url"]
    async with box.socket() as events, box.stream("GET", "/events") as stream:
        upload = asyncio.create_task(box.upload("slow", slowly()))
        cell = asyncio.create_task(box.text("import time; time.sleep(20); print('late')"))
        await clock.advance(25)
        is_due.set()
        assert (await cell, (await upload)["size"]) == ("late", 12)
        assert (await until(events, "output"))[-1]["output"]["text"] == "late\n"
        assert await anext(event async for event in server_sent(stream) if event["type"] == "output")
    async with connect(api.server, None) as stranger, stranger.http.get(link) as response:
        assert await response.read() == b"linked"


async def test_a_slow_download_of_a_public_file_has_longer(raw, clock):
    connection = await raw(b"GET /console/plotly.js HTTP/1.1\r\nHost: x\r\n\r\n" * 4)
    await clock.advance(limits.ANONYMOUS_TIMEOUT_S * 3)
    while connection.is_open and connection.received.count(b"200 OK") < 4:
        await clock.settle()
    assert connection.received.count(b"200 OK") == 4


async def test_at_the_cap_the_busiest_client_gives_way_and_a_token_gets_in(api, raw, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ANONYMOUS_CONNECTIONS", 20)
    kept, slow = await raw(LISTING), await raw(LISTING[:30], "127.0.0.2")
    flood = [await raw(HALF) for _ in range(60)]
    assert [connection.is_open for connection in flood] == [False] * 41 + [True] * 19
    assert (await api.request("GET", "/v1/sessions")).status == 200
    assert (kept.is_open, slow.is_open) == (True, True)


async def test_failures_are_rate_limited_and_a_right_token_still_gets_in(api, box, raw, clock):
    link = (await box.upload("file", b"x") and await box.post("/links", path="file"))["url"]
    async with connect(api.server, "wrong") as guesser, connect(api.server, None) as stranger:
        for _ in range(limits.FAILED_AUTHENTICATIONS_PER_MINUTE):
            assert (await guesser.request("GET", "/v1/sessions")).status == 401
        forged = {"X-Forwarded-For": "203.0.113.9"}
        while (refused := await guesser.request("GET", "/v1/sessions", headers=forged)).status == 401:
            pass
        assert (refused.refusal, refused.headers["Retry-After"]) == ((429, "too_many_failures"), "1")
        assert "token is wrong" in refused.message
        assert (await api.request("GET", "/v1/sessions")).status == 200
        assert (await stranger.request("GET", "/v1/sessions")).refusal == (401, "token_missing")
        async with stranger.http.get(link) as response:
            assert response.status == 200
        elsewhere = await raw(LISTING.replace(TOKEN.encode(), b"wrong"), "127.0.0.2")
        assert elsewhere.is_open
        assert b" 401 " in elsewhere.received
        await clock.advance(2)
        assert (await guesser.request("GET", "/v1/sessions")).status == 401


def test_an_ipv6_network_counts_as_one_client():
    assert client_of("2001:db8::1") == client_of("2001:db8::ffff:2") != client_of("2001:db8:0:1::1")
    assert client_of("::ffff:203.0.113.1") == client_of("203.0.113.1") != client_of("203.0.113.2")
    assert client_of("fe80::1%eth0") == "fe80::/64"
