"""Connections to the host of a TCP rule. They are always direct, and never go through another proxy."""

import asyncio
import errno
import os
import socket
import ssl
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Self

from interpreter.common import limits
from interpreter.egress.request_record import EgressError
from interpreter.policy.addresses import Address

CONNECT_TIMEOUT_S = 10
_ADDRESSES_TRIED = 4
_BUFFER_BYTES = 256 * limits.KIB
_KEEPALIVE_AFTER_S = 60


def _new_socket(address: Address) -> socket.socket:
    return socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6)


def is_own_address(address: Address) -> bool:
    """Return whether an address is this machine's, which is so if it can be bound. Nothing is sent."""
    with suppress(OSError), _new_socket(address) as probe:
        probe.bind((str(address), 0))
        return True
    return address.is_loopback or address.is_unspecified


def _describe(error: OSError) -> str:
    if isinstance(error, TimeoutError):
        return f"its host is down or behind a firewall: it did not answer in {CONNECT_TIMEOUT_S} s"
    if error.errno == errno.ECONNREFUSED:
        return "its host is down, or nothing listens on that port (connection refused)"
    return f"its host could not be reached ({os.strerror(error.errno or errno.EIO).lower()})"


async def dial(addresses: Sequence[Address], port: int) -> tuple[socket.socket, Address]:
    """Connect to the first address that answers, and return it with the socket, or raise `EgressError`."""
    reason = ""
    for address in addresses[:_ADDRESSES_TRIED]:
        try:
            with ExitStack() as close_on_error:
                connection = close_on_error.enter_context(_new_socket(address))
                connection.setblocking(False)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                # Firewalls forget a connection that is quiet, as it is during a long query.
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_AFTER_S)
                async with asyncio.timeout(CONNECT_TIMEOUT_S):
                    await asyncio.get_running_loop().sock_connect(connection, (str(address), port))
                close_on_error.pop_all()
                return connection, address
        except OSError as error:
            reason = _describe(error)
    raise EgressError(reason, 502)


class ServerStream:
    """A TCP or TLS connection to a rule's host. A break shows in `read`, as an `EgressError`."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def plain(cls, connection: socket.socket) -> Self:
        reader, writer = await asyncio.open_connection(sock=connection, limit=_BUFFER_BYTES)
        # Then `close` has nothing to discard once a write has returned.
        writer.transport.set_write_buffer_limits(0)
        return cls(reader, writer)

    @classmethod
    async def encrypted(cls, connection: socket.socket, context: ssl.SSLContext, name: str) -> Self:
        """Start TLS, verified against the host's name, or raise `OSError`."""
        streams = await asyncio.open_connection(
            sock=connection, ssl=context, server_hostname=name, limit=_BUFFER_BYTES
        )
        return cls(*streams)

    @property
    def certificate(self) -> bytes | None:
        """The host's verified certificate, as DER, or None without TLS."""
        tls: ssl.SSLObject | None = self._writer.get_extra_info("ssl_object")
        return tls.getpeercert(binary_form=True) if tls else None

    async def read(self) -> bytes:
        try:
            return await self._reader.read(_BUFFER_BYTES)
        except OSError:
            raise EgressError("its host broke off", 502) from None

    async def write(self, data: bytes) -> None:
        if not self._writer.is_closing():
            with suppress(OSError):
                self._writer.write(data)
                await self._writer.drain()

    def write_eof(self) -> None:
        with suppress(OSError):
            self._writer.write_eof()

    def close(self) -> None:
        self._writer.transport.abort()
