"""Forwarding of one allowed request to its host, and of the response back to the sandbox."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import h11

from interpreter.egress import http1
from interpreter.egress.http1 import Headers, HttpConnection
from interpreter.egress.outbound_proxy import OutboundProxy
from interpreter.egress.ranges import ByteRange, Cut
from interpreter.egress.reply_filter import ReplyFilter
from interpreter.egress.request_record import EgressAuditor, EgressError, RequestRecord, TrafficMeter
from interpreter.egress.scrubbing import Decompressor, Scrubber
from interpreter.policy.destinations import Destination

_PARTIAL_CONTENT = 206
# These would describe the bytes before scrubbing, or invite requests that are not passed on.
_RAW_BODY_HEADERS = (b"content-encoding", b"accept-ranges", b"content-md5", b"digest", b"content-digest")
_MASKED_NOTE = "held one of the project's credentials, whose bytes were replaced with asterisks."
_PAST_THE_END = b"<Error><Code>InvalidRange</Code><Message>The range starts past the end</Message></Error>"


@dataclass
class OutboundRequest:
    """A request as it will go upstream, with the filter for its reply."""

    to: Destination
    headers: Headers
    body: AsyncIterator[bytes]
    reply_filter: ReplyFilter = field(default_factory=ReplyFilter)

    def widen_range(self) -> None:
        """Ask for margins around the request's range. Call it once the filter has all its secrets."""
        if self.to.method == "HEAD":
            return
        wanted = self.reply_filter.byte_range = ByteRange.parse(self.headers)
        self.headers = http1.without_headers(self.headers, b"range", b"request-range")
        if wanted:
            self.headers.append((b"Range", wanted.widened(self.reply_filter.margin)))


class Exchange:
    """One request and its response, between a client in a sandbox and an upstream server."""

    def __init__(
        self,
        client: HttpConnection,
        server: HttpConnection,
        record: RequestRecord,
        meter: TrafficMeter,
        auditor: EgressAuditor,
        request: OutboundRequest,
        proxy: OutboundProxy | None,
    ) -> None:
        """`proxy` is the operator's, if `server` is a connection to it that is no tunnel."""
        self._client, self._server = client, server
        self._record, self._meter, self._request, self._proxy = record, meter, request, proxy
        self._auditor = auditor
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
        async for chunk in self._request.body:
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
        if self._proxy:
            self._proxy.require_login_accepted(reply.status_code)
            if note := self._proxy.note_for(self._request.to, reply.status_code):
                self._auditor.add_note(note)
        has_body = self._record.method != "HEAD" and reply.status_code not in (204, 304)
        if has_body:
            self._meter.check_declared_size(http1.declared_length(headers) or 0)
        if reply_filter := self._request.reply_filter:
            if reply_filter.masks(reply.status_code, headers):
                await self._forward_masked_response(reply, reply_filter)
            else:
                await self._forward_scrubbed_response(reply, reply_filter.scrubber(), has_body=has_body)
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

    async def _forward_masked_response(self, reply: h11.Response, reply_filter: ReplyFilter) -> None:
        masker, headers, cut = reply_filter.masker(), reply.headers.raw_items(), None
        headers = [*http1.end_to_end_headers(headers), *http1.framing_headers(headers)]
        if reply_filter.byte_range and reply.status_code == _PARTIAL_CONTENT:
            cut = reply_filter.byte_range.cut(headers)
            if cut.is_empty:
                await self._refuse_range(cut)
                return
            headers = cut.headers(headers)
        masked = [(masker.whole(name), masker.whole(value)) for name, value in headers]
        await self._send_response_head(reply.status_code, masker.whole(reply.reason), masked)
        masker = reply_filter.masker()
        # The margin is read before the last bytes go, or the client might hang up in the meantime.
        last = b""
        while isinstance(event := await self._receive_from_server(), h11.Data):
            self._meter.count(received=len(event.data))
            data = masker.feed(bytes(event.data))
            data = cut.take(data) if cut else data
            if cut and cut.position > cut.last:
                last += data
            else:
                await self._send_body_chunk(data)
        last += cut.take(masker.finish()) if cut else masker.finish()
        if cut and cut.position <= cut.last:
            raise EgressError("its host sent less than the range that it announced", 502)
        if masker.has_replaced:
            self._auditor.add_note(f"The reply to {str(self._record)[:200]} {_MASKED_NOTE}")
        await self._client.send(*[h11.Data(last)] * bool(last), h11.EndOfMessage())

    async def _refuse_range(self, cut: Cut) -> None:
        """Answer as the host would have, had it not been asked for the margin too."""
        self._record.status = 416
        headers = [
            (b"Content-Range", b"bytes */" + cut.total),
            (b"Content-Type", b"application/xml"),
            (b"Content-Length", b"%d" % len(_PAST_THE_END)),
        ]
        await self._send_response_head(416, b"Range Not Satisfiable", headers)
        await self._client.send(h11.Data(_PAST_THE_END), h11.EndOfMessage())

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
