"""HTTP/1.1 over any byte stream."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Iterable
from typing import Any, Protocol

import h11

from interpreter.common import limits

Headers = list[tuple[bytes, bytes]]
_READ_AHEAD_BYTES = 256 * limits.KIB
_EVENTS_PER_YIELD = 32
_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"te", b"trailer", b"upgrade", b"expect", b"http2-settings"),
    *(b"proxy-connection", b"proxy-authorization", b"proxy-authenticate"),
    *(b"host", b"content-length", b"transfer-encoding"),
}


class Stream(Protocol):
    """A two-way byte stream. Reading and writing raise `OSError` when it is broken."""

    async def read(self) -> bytes:
        """Return the next bytes, or `b""` at the stream's end."""

    async def write(self, data: bytes) -> None: ...


class PrefixedStream:
    """A stream with its first bytes put back."""

    def __init__(self, stream: Stream, first: bytes) -> None:
        self._stream, self._first, self.write = stream, first, stream.write

    async def read(self) -> bytes:
        first, self._first = self._first, b""
        return first or await self._stream.read()


class HttpConnection:
    """One HTTP/1.1 connection over a stream, as its client or its server."""

    def __init__(self, our_role: type[h11.CLIENT] | type[h11.SERVER], stream: Stream) -> None:
        self.http = h11.Connection(our_role, max_incomplete_event_size=limits.MAX_HTTP_HEAD_BYTES)
        self.stream = stream
        self._events = 0

    async def receive(self) -> object:
        """Return the next h11 event, reading from the stream as needed."""
        # Let other tasks run: one read can hold tens of thousands of tiny chunks.
        self._events += 1
        if not self._events % _EVENTS_PER_YIELD:
            await asyncio.sleep(0)
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.stream.read())
        return event

    async def send(self, *events: h11.Event) -> None:
        if data := b"".join(self.http.send(event) or b"" for event in events):
            await self.stream.write(data)

    async def read_body_chunk(self) -> bytes:
        """Return the body's next bytes, or `b""` at its end. Trailers are dropped."""
        while isinstance(event := await self.receive(), h11.Data):
            if event.data:
                return bytes(event.data)
        return b""

    async def request_body(self) -> AsyncIterator[bytes]:
        """Yield a request's body, after asking for it if the client waits to be asked."""
        if self.http.they_are_waiting_for_100_continue:
            await self.send(h11.InformationalResponse(status_code=100, headers=[]))
        while chunk := await self.read_body_chunk():
            yield chunk

    async def wait_for_disconnect(self) -> None:
        """Wait until the peer hangs up, and then raise. What it sends meanwhile is kept for later."""
        while len(self.http.trailing_data[0]) < _READ_AHEAD_BYTES:
            if not (data := await self.stream.read()):
                raise ConnectionResetError
            self.http.receive_data(data)
        await asyncio.Event().wait()

    def start_next_request(self) -> bool:
        """Prepare the connection for another request, and return whether it can take one."""
        if is_done := self.http.our_state is self.http.their_state is h11.DONE:
            self.http.start_next_cycle()
        return is_done

    def raw_stream(self) -> Stream:
        """Return the raw stream after a switch of protocol, starting with any bytes already read."""
        return PrefixedStream(self.stream, self.http.trailing_data[0])


def header_values(headers: Iterable[tuple[bytes, bytes]], wanted: bytes) -> list[bytes]:
    """Return the values of the headers that have a lower-case name."""
    return [value for name, value in headers if name.lower() == wanted]


def header_tokens(headers: Iterable[tuple[bytes, bytes]], wanted: bytes) -> list[bytes]:
    """Return the comma-separated items, in lower case, of the headers that have a name."""
    words = (word.strip().lower() for value in header_values(headers, wanted) for word in value.split(b","))
    return [word for word in words if word]


def without_headers(headers: Iterable[tuple[bytes, bytes]], *names: bytes) -> Headers:
    """Return the headers except those with the given lower-case names."""
    return [(name, value) for name, value in headers if name.lower() not in names]


def end_to_end_headers(headers: Headers) -> Headers:
    """Return the headers to forward: all but the hop-by-hop ones, Host and the body's framing."""
    return without_headers(headers, *_HOP_BY_HOP, *header_tokens(headers, b"connection"))


def declared_length(headers: Headers) -> int | None:
    """Return the Content-Length, or None if there is none or the body is chunked."""
    lengths = header_values(headers, b"content-length")
    return int(lengths[0]) if lengths and not header_values(headers, b"transfer-encoding") else None


def framing_headers(headers: Headers) -> Headers:
    """Return the header that frames the body. Never both kinds, which two servers might read differently."""
    if header_values(headers, b"transfer-encoding"):
        return [(b"Transfer-Encoding", b"chunked")]
    return [(b"Content-Length", value) for value in header_values(headers, b"content-length")[:1]]


async def race(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Run coroutines until one returns or raises, and cancel the rest.

    If several have ended, the earliest argument's outcome counts.
    """
    tasks = list(map(asyncio.create_task, coroutines))
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    next(task for task in tasks if task in done).result()
