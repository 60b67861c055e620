"""Carries one cleared request to its host, and the reply back."""

import asyncio

import h11

from interpreter.egress import wire
from interpreter.egress.request_record import Meter, Refusal, RequestRecord
from interpreter.egress.scrubbing import Inflater, Scrubber
from interpreter.egress.wire import Peer

_PARTIAL_CONTENT = 206
# They would describe the bytes before scrubbing, or invite requests that are not passed on.
_OF_THE_RAW_BODY = (b"content-encoding", b"accept-ranges", b"content-md5", b"digest", b"content-digest")


class Exchange:
    def __init__(
        self, client: Peer, server: Peer, trip: RequestRecord, meter: Meter, scrubber: Scrubber | None
    ) -> None:
        self._client, self._server = client, server
        self._trip, self._meter, self._scrubber = trip, meter, scrubber
        self._is_heard = True

    async def carry(self, request: h11.Request) -> None:
        """Both ways at once: a server may answer before it has read all."""
        await wire.race(self._pass_reply(), self._pass_request(request))

    async def _to_server(self, event: h11.Event) -> None:
        """If the server has hung up, its reply or the lack of one will say so."""
        if self._is_heard:
            try:
                await self._server.send(event)
            except OSError:
                self._is_heard = False

    async def _pass_request(self, request: h11.Request) -> None:
        await self._to_server(request)
        if self._client.http.they_are_waiting_for_100_continue:
            await self._client.send(h11.InformationalResponse(status_code=100, headers=[]))
        while chunk := await self._client.body_chunk():
            self._meter.count(sent=len(chunk))
            await self._to_server(h11.Data(chunk))
        await self._to_server(h11.EndOfMessage())
        await self._client.until_gone()

    async def _from_server(self) -> object:
        try:
            return await self._server.receive()
        except (OSError, h11.RemoteProtocolError):
            # Never h11's own words, which quote the reply.
            raise Refusal("its host broke off, or did not answer in HTTP", 502) from None

    async def _pass_reply(self) -> None:
        while isinstance(reply := await self._from_server(), h11.InformationalResponse):
            self._meter.count(received=sum(len(name + value) + 4 for name, value in reply.headers) + 16)
        if not isinstance(reply, h11.Response):
            raise Refusal("its host hung up without a reply", 502)
        self._trip.status, headers = reply.status_code, reply.headers.raw_items()
        has_body = self._trip.method != "HEAD" and reply.status_code not in (204, 304)
        if has_body:
            self._meter.expect(wire.declared_length(headers) or 0)
        if self._scrubber:
            await self._pass_scrubbed(reply, self._scrubber, has_body=has_body)
            return
        await self._begin(
            reply.status_code, reply.reason, [*wire.end_to_end(headers), *wire.framing(headers)]
        )
        while isinstance(event := await self._from_server(), h11.Data):
            self._meter.count(received=len(event.data))
            await self._client.send(event)
        await self._client.send(h11.EndOfMessage())

    async def _begin(self, status: int, reason: bytes, headers: wire.Headers) -> None:
        await self._client.send(h11.Response(status_code=status, reason=reason, headers=headers))

    async def _pass_scrubbed(self, reply: h11.Response, scrubber: Scrubber, *, has_body: bool) -> None:
        if reply.status_code == _PARTIAL_CONTENT:
            raise Refusal(
                "its host has a secret, and answered with a range, which could hold part of it", 502
            )
        headers = reply.headers.raw_items()
        inflater = Inflater(wire.tokens(headers, b"content-encoding") if has_body else [])
        kept = [
            *wire.without(wire.end_to_end(headers), *_OF_THE_RAW_BODY),
            *([] if has_body else wire.framing(headers)),
        ]
        scrubbed = [(scrubber.whole(name), scrubber.whole(value)) for name, value in kept]
        await self._begin(reply.status_code, scrubber.whole(reply.reason), scrubbed)
        while isinstance(event := await self._from_server(), h11.Data):
            size = len(event.data)
            for piece in inflater.feed(bytes(event.data)):
                self._meter.count(received=max(len(piece), size))
                size = 0
                await self._pass_on(scrubber.feed(piece))
                await asyncio.sleep(0)
        inflater.finish()
        await self._pass_on(scrubber.finish())
        await self._client.send(h11.EndOfMessage())

    async def _pass_on(self, data: bytes) -> None:
        # An empty chunk would end the body.
        if data:
            await self._client.send(h11.Data(data))
