"""Connections to the host of a TCP rule. They are always direct, and never go through another proxy."""

import asyncio
import errno
import os
import socket
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from interpreter.egress.request_record import EgressError
from interpreter.policy.addresses import Address

CONNECT_TIMEOUT_S = 10
_ADDRESSES_TRIED = 4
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
