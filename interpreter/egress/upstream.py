"""Connections to upstream servers."""

import asyncio
import ssl
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from interpreter.common import limits
from interpreter.egress.request_record import EgressError
from interpreter.errors import SetupError
from interpreter.policy.addresses import Host
from interpreter.policy.destinations import Destination

_BUFFER_BYTES = 256 * limits.KIB
ADDRESSES_TRIED = 4
CONNECT_TIMEOUT_S = 10


class UpstreamSocket:
    """A TCP or TLS connection to an upstream server, as a `Stream`."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @property
    def is_open(self) -> bool:
        return not (self._reader.at_eof() or self._writer.is_closing())

    async def read(self) -> bytes:
        return await self._reader.read(_BUFFER_BYTES)

    async def write(self, data: bytes) -> None:
        self._writer.write(data)
        await self._writer.drain()

    async def start_tls(self, context: ssl.SSLContext, name: str) -> None:
        await self._writer.start_tls(context, server_hostname=name)

    def close(self) -> None:
        self._writer.transport.abort()


class Dialer:
    """The proxy's connector. It trusts the system's CAs and those in `ca_paths`."""

    def __init__(self, ca_paths: Sequence[Path]) -> None:
        self.ca_paths = tuple(ca_paths)
        for path in ca_paths:
            try:
                self._tls_context.load_verify_locations(path)
            except OSError as error:
                reason = "it holds none, as PEM" if isinstance(error, ssl.SSLError) else error.strerror
                raise SetupError(f"Cannot read certificates from {path}: {reason}.") from None

    @cached_property
    def _tls_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        context.set_alpn_protocols(["http/1.1"])
        return context

    async def dial(self, to: Destination, addresses: Sequence[Host], *, with_tls: bool) -> UpstreamSocket:
        """Connect directly to the first address that answers, or raise `EgressError`.

        TLS is verified against the destination's own name.
        """
        context, name = (self._tls_context, str(to.host)) if with_tls else (None, None)
        reason = ""
        for address in addresses[:ADDRESSES_TRIED]:
            try:
                async with asyncio.timeout(CONNECT_TIMEOUT_S):
                    return UpstreamSocket(
                        *await asyncio.open_connection(
                            str(address), to.port, ssl=context, server_hostname=name, limit=_BUFFER_BYTES
                        )
                    )
            except ssl.SSLCertVerificationError as error:
                raise EgressError(_describe(error), 502) from None
            except OSError as error:
                reason = _describe(error)
        raise EgressError(reason, 502)

    async def start_tls(self, socket: UpstreamSocket, to: Destination) -> None:
        """Start TLS in a tunnel, verified as `dial` does, or raise `EgressError`."""
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                await socket.start_tls(self._tls_context, str(to.host))
        except OSError as error:
            raise EgressError(_describe(error), 502) from None


def _describe(error: OSError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message})"
    if isinstance(error, ssl.SSLError):
        return "its TLS handshake failed"
    if isinstance(error, TimeoutError):
        return f"it did not answer in {CONNECT_TIMEOUT_S} s"
    return "it could not be reached"
