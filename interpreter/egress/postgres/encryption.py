"""TLS to a PostgreSQL server, which a client asks for before its first message."""

import asyncio
import hashlib
import socket
import ssl
from contextlib import suppress
from functools import cache
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm

from interpreter.egress.postgres import messages
from interpreter.egress.request_record import EgressError
from interpreter.egress.tcp.streams import ServerStream, TlsStream, broke_off
from interpreter.policy.tcp_rules import TcpRoute


@cache
def _context(ca_paths: tuple[Path, ...]) -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.set_alpn_protocols(["postgresql"])
    for path in ca_paths:
        context.load_verify_locations(path)
    return context


async def _has_tls(connection: socket.socket) -> bool:
    loop = asyncio.get_running_loop()
    await loop.sock_sendall(connection, messages.request(messages.SSL_REQUEST))
    # One byte only: any more would have come in the clear, and must not pass for the server's.
    answer = await loop.sock_recv(connection, 1)
    if answer in (b"", b"E"):
        raise EgressError("its host turned the connection away before the login", 502)
    if answer not in (b"S", b"N"):
        raise messages.not_postgres()
    return answer == b"S"


async def negotiate(connection: socket.socket, route: TcpRoute, ca_paths: tuple[Path, ...]) -> ServerStream:
    """Start TLS on a new connection as the rule says, or raise `EgressError`.

    A server that has TLS must pass verification. There is no second try without it.
    """
    try:
        if route.rule.tls != "off" and await _has_tls(connection):
            stream = TlsStream(connection, await asyncio.to_thread(_context, ca_paths), str(route.to.host))
            await stream.shake_hands()
            return stream
    except ssl.SSLCertVerificationError as error:
        reason = f"its certificate is not trusted ({error.verify_message.rstrip('.')})"
        raise EgressError(f"{reason}. The operator can add an authority in egress_ca_path", 502) from None
    except ssl.SSLError:
        raise EgressError("its TLS handshake failed", 502) from None
    except OSError:
        raise broke_off() from None
    if route.rule.tls == "require":
        raise EgressError("its host has no TLS, which its rule requires", 502)
    return ServerStream(connection)


def channel_binding(certificate: bytes) -> tuple[str, bytes] | None:
    """Return what ties a SCRAM login to a certificate (RFC 5929), or None if its signature has no hash."""
    with suppress(UnsupportedAlgorithm, ValueError):
        if algorithm := x509.load_der_x509_certificate(certificate).signature_hash_algorithm:
            name = "sha256" if algorithm.name in ("md5", "sha1") else algorithm.name
            return "tls-server-end-point", hashlib.new(name, certificate).digest()
    return None
