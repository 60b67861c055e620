"""Forwarding of one allowed request to its host, and of the response back to the sandbox."""

import asyncio

import h11

from interpreter.egress import http1
from interpreter.egress.http1 import HttpConnection
from interpreter.egress.request_record import EgressError, RequestRecord, TrafficMeter
from interpreter.egress.scrubbing import Decompressor, Scrubber

_PARTIAL_CONTENT = 206
# These would describe the bytes before scrubbing, or invite requests that are not passed on.
_RAW_BODY_HEADERS = (b"content-encoding", b"accept-ranges", b"content-md5", b"digest", b"content-digest")


class Exchange:
    """One request and its response, between a client in a sandbox and an upstream server."""

    def __init__(
        self,
        client: HttpConnection,
        server: HttpConnection,
        record: RequestRecord,
        meter: TrafficMeter,
        scrubber: Scrubber | None,
    ) -> None:
        self._client, self._server = client, server
        self._record, self._meter, self._scrubber = record, meter, scrubber
        self._is_server_reading = True

    async def run(self, request: h11.Request) -> None:
        """Forward the request and the response at once, as a server may answer before it has read all."""
        await http1.race(self._forward_response(), self._forward_request(request))

    async def _send_to_server(self, event: h11.Event) -> None:
        """Send an event upstream, ignoring a hang-up, which the response or the lack of one will report."""
        if self._is_server_reading:
            try:
                await self._server.send(event)
            except OSError:
                self._is_server_reading = False

    async def _forward_request(self, request: h11.Request) -> None:
        await self._send_to_server(request)
        if self._client.http.they_are_waiting_for_100_continue:
            await self._client.send(h11.InformationalResponse(status_code=100, headers=[]))
        while chunk := await self._client.read_body_chunk():
            self._meter.count(sent=len(chunk))
            await self._send_to_server(h11.Data(chunk))
        await self._send_to_server(h11.EndOfMessage())
        await self._client.wait_for_disconnect()

    async def _receive_from_server(self) -> object:
        try:
            return await self._server.receive()
        except (OSError, h11.RemoteProtocolError):
            # Not h11's own message, which quotes the response and so could hold a secret.
            raise EgressError("its host broke off, or did not answer in HTTP", 502) from None

    async def _forward_response(self) -> None:
        while isinstance(reply := await self._receive_from_server(), h11.InformationalResponse):
            self._meter.count(received=sum(len(name + value) + 4 for name, value in reply.headers) + 16)
        if not isinstance(reply, h11.Response):
            raise EgressError("its host hung up without a reply", 502)
        self._record.status, headers = reply.status_code, reply.headers.raw_items()
        has_body = self._record.method != "HEAD" and reply.status_code not in (204, 304)
        if has_body:
            self._meter.check_declared_size(http1.declared_length(headers) or 0)
        if self._scrubber:
            await self._forward_scrubbed_response(reply, self._scrubber, has_body=has_body)
            return
        await self._send_response_head(
            reply.status_code,
            reply.reason,
            [*http1.end_to_end_headers(headers), *http1.framing_headers(headers)],
        )
        while isinstance(event := await self._receive_from_server(), h11.Data):
            self._meter.count(received=len(event.data))
            await self._client.send(event)
        await self._client.send(h11.EndOfMessage())

    async def _send_response_head(self, status: int, reason: bytes, headers: http1.Headers) -> None:
        await self._client.send(h11.Response(status_code=status, reason=reason, headers=headers))

    async def _forward_scrubbed_response(
        self, reply: h11.Response, scrubber: Scrubber, *, has_body: bool
    ) -> None:
        if reply.status_code == _PARTIAL_CONTENT:
            raise EgressError(
                "its host has a secret, and answered with a range, which could hold part of it", 502
            )
        headers = reply.headers.raw_items()
        decompressor = Decompressor(http1.header_tokens(headers, b"content-encoding") if has_body else [])
        kept = [
            *http1.without_headers(http1.end_to_end_headers(headers), *_RAW_BODY_HEADERS),
            *([] if has_body else http1.framing_headers(headers)),
        ]
        scrubbed = [(scrubber.whole(name), scrubber.whole(value)) for name, value in kept]
        await self._send_response_head(reply.status_code, scrubber.whole(reply.reason), scrubbed)
        while isinstance(event := await self._receive_from_server(), h11.Data):
            size = len(event.data)
            for piece in decompressor.feed(bytes(event.data)):
                self._meter.count(received=max(len(piece), size))
                size = 0
                await self._send_body_chunk(scrubber.feed(piece))
                await asyncio.sleep(0)
        decompressor.finish()
        await self._send_body_chunk(scrubber.finish())
        await self._client.send(h11.EndOfMessage())

    async def _send_body_chunk(self, data: bytes) -> None:
        # An empty chunk would end the body.
        if data:
            await self._client.send(h11.Data(data))
