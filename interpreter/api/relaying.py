"""Passes a request on over HTTP/1.1, and its reply back: to a session's port, or to another node."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import closing, suppress
from http.client import responses

import h11
from tornado.http1connection import HTTP1Connection
from tornado.httputil import HTTPServerRequest
from tornado.iostream import IOStream

from interpreter.api.base_handlers import BaseHandler
from interpreter.common import limits
from interpreter.egress import http1
from interpreter.egress.http1 import HttpConnection, Stream
from interpreter.errors import Invalid

_CHUNK_BYTES = 256 * limits.KIB
UPGRADE_HEADERS = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]


def raw_headers(request: HTTPServerRequest) -> http1.Headers:
    return [(name.encode("latin-1"), value.encode("latin-1")) for name, value in request.headers.get_all()]


def is_upgrade(request: HTTPServerRequest) -> bool:
    return request.headers.get("Upgrade", "").lower() == "websocket"


def build_request(method: str | None, target: str, headers: http1.Headers) -> h11.Request:
    try:
        return h11.Request(method=str(method), target=target.encode("latin-1"), headers=headers)
    except h11.LocalProtocolError:
        raise Invalid("invalid_request", "The URL or a header has characters that HTTP forbids.") from None


async def send_and_wait(upstream: HttpConnection, request: h11.Request, body: AsyncIterator[bytes]) -> None:
    """Send a request as its body arrives, and then wait to be cancelled. Race it with reading the reply."""
    # If the other end has hung up, its reply or the lack of one will say so.
    with suppress(OSError):
        await upstream.send(request)
        async for chunk in body:
            await upstream.send(h11.Data(chunk))
        await upstream.send(h11.EndOfMessage())
    await asyncio.Event().wait()


async def receive_reply(upstream: HttpConnection) -> h11.Response | h11.InformationalResponse:
    """Return the head of the final reply, or of a switch of protocols."""
    while (
        isinstance(reply := await upstream.receive(), h11.InformationalResponse) and reply.status_code != 101
    ):
        pass
    if not isinstance(reply, h11.Response | h11.InformationalResponse):
        raise ConnectionResetError
    return reply


def copy_head(handler: BaseHandler, reply: h11.Response, headers: http1.Headers) -> None:
    """Give the handler's reply this one's status and length, and only these headers."""
    for name in list(handler._headers):
        handler.clear_header(name)
    handler.set_status(reply.status_code, responses.get(reply.status_code, "Unknown"))
    length = http1.declared_length(reply.headers.raw_items())
    if length is not None and reply.status_code not in (204, 304):
        handler.set_header("Content-Length", length)
    for raw_name, value in headers:
        handler.add_header(raw_name.decode(), value)


async def stream_body(handler: BaseHandler, upstream: HttpConnection) -> None:
    """Send the reply's head, and then its body as that arrives."""
    handler.note_streaming()
    assert isinstance(handler.request.connection, HTTP1Connection)
    handler.request.connection.stream.set_nodelay(True)
    await handler.flush()
    while chunk := await upstream.read_body_chunk():
        handler.write(chunk)
        await asyncio.wait_for(handler.flush(), limits.CLIENT_IDLE_TIMEOUT_S)
    handler.finish()


async def switch_protocols(handler: BaseHandler, headers: http1.Headers, upstream: Stream) -> None:
    """Complete a WebSocket upgrade, then copy bytes both ways until either side closes."""
    handler.note_streaming()
    with closing(handler.detach()) as client, suppress(OSError):
        client.set_nodelay(True)
        lines = [
            b"HTTP/1.1 101 Switching Protocols",
            *(b": ".join(header) for header in [*UPGRADE_HEADERS, *headers]),
        ]
        await client.write(b"\r\n".join([*lines, b"", b""]))
        await http1.race(_copy_up(client, upstream), _copy_down(upstream, client))


async def _copy_up(client: IOStream, upstream: Stream) -> None:
    while True:
        await upstream.write(await client.read_bytes(_CHUNK_BYTES, partial=True))


async def _copy_down(upstream: Stream, client: IOStream) -> None:
    while data := await upstream.read():
        await client.write(data)
