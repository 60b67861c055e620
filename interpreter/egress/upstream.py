"""Looks names up, and connects to addresses."""

import asyncio
import socket
import ssl
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path

from interpreter.common import limits
from interpreter.egress.request_record import Refusal
from interpreter.errors import SetupError
from interpreter.policy.addresses import Address, Host, parse_address
from interpreter.policy.destinations import Destination

_BUFFER_BYTES = 256 * limits.KIB
_LOOKUP_THREADS = 32
_ADDRESSES_TRIED = 4
_CONNECT_S = 10


class Socket:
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

    def close(self) -> None:
        self._writer.transport.abort()


class Dialer:
    def __init__(self, ca_paths: Sequence[Path]) -> None:
        # Slow name servers must not take the threads that saving sessions needs.
        self._lookups = ThreadPoolExecutor(_LOOKUP_THREADS, "lookup")
        for path in ca_paths:
            try:
                self._trust.load_verify_locations(path)
            except OSError as error:
                why = "it holds none, as PEM" if isinstance(error, ssl.SSLError) else error.strerror
                raise SetupError(f"Cannot read certificates from {path}: {why}.") from None

    @cached_property
    def _trust(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        context.set_alpn_protocols(["http/1.1"])
        return context

    async def resolve(self, host: Host) -> list[Address]:
        if not isinstance(host, str):
            return [host]
        lookup = partial(socket.getaddrinfo, host, None, type=socket.SOCK_STREAM)
        try:
            async with asyncio.timeout(_CONNECT_S):
                found = await asyncio.get_running_loop().run_in_executor(self._lookups, lookup)
        except OSError:
            raise Refusal("its name could not be resolved", 502) from None
        return list(dict.fromkeys(parse_address(str(entry[4][0])) for entry in found))

    async def dial(self, to: Destination, addresses: Sequence[Address], *, with_tls: bool) -> Socket:
        """TLS is verified against the destination's own name."""
        context, name = (self._trust, str(to.host)) if with_tls else (None, None)
        why = ""
        for address in addresses[:_ADDRESSES_TRIED]:
            try:
                async with asyncio.timeout(_CONNECT_S):
                    return Socket(
                        *await asyncio.open_connection(
                            str(address), to.port, ssl=context, server_hostname=name, limit=_BUFFER_BYTES
                        )
                    )
            except ssl.SSLCertVerificationError as error:
                raise Refusal(f"its certificate is not trusted ({error.verify_message})", 502) from None
            except ssl.SSLError:
                why = "its TLS handshake failed"
            except TimeoutError:
                why = f"it did not answer in {_CONNECT_S} s"
            except OSError:
                why = "it could not be reached"
        raise Refusal(why, 502)
