"""TCP connections carried over channels: user code's to the proxy's port, and the host's to a service."""

import asyncio
import os
import socket
from contextlib import suppress

from ..link.channels import Channel, ChannelClosed
from ..link.endpoints import PROXY_PORT
from .base import CallError, spawn
from .user import TRUSTED_CERTIFICATES, as_user

_IMAGE_CERTIFICATES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
_MAX_WAITING = 512
_READ_SIZE = 256 * 1024
_CONNECT_TIMEOUT_S = 5
_DRAIN_TIMEOUT_S = 60


def write_ca_bundle(certificate: str) -> None:
    """Write the user's CA bundle: the proxy's certificate, and the image's own authorities.

    Errors are ignored: if user code has made the path unusable, only that code suffers.
    """
    with suppress(OSError), as_user():
        scratch = f"{TRUSTED_CERTIFICATES}.{os.urandom(4).hex()}"
        with open(scratch, "xb") as bundle:
            bundle.write(certificate.encode())
            for path in filter(os.path.isfile, _IMAGE_CERTIFICATES):
                with open(path, "rb") as known:
                    bundle.write(known.read())
        os.replace(scratch, TRUSTED_CERTIFICATES)


class ProxyPort:
    """The listener on the proxy's port.

    Connections wait here until the host asks for one, so the sandbox still opens no channel.
    """

    def __init__(self) -> None:
        self._listener = socket.create_server(("127.0.0.1", PROXY_PORT), backlog=_MAX_WAITING)
        self._listener.setblocking(False)
        self.waiting: asyncio.Queue[socket.socket] = asyncio.Queue(_MAX_WAITING)
        asyncio.get_running_loop().add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        with suppress(OSError):
            connection = self._listener.accept()[0]
            if self.waiting.full():
                connection.close()
            else:
                self.waiting.put_nowait(connection)


async def connect(port: int) -> socket.socket:
    """Connect to a loopback port, over IPv4 or else IPv6."""
    for family, address in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
        with suppress(OSError), socket.socket(family) as attempt:
            attempt.setblocking(False)
            await asyncio.wait_for(
                asyncio.get_running_loop().sock_connect(attempt, (address, port)), _CONNECT_TIMEOUT_S
            )
            return socket.socket(fileno=attempt.detach())
    raise CallError("port_closed", "nothing accepts connections there")


async def splice(channel: Channel, connection: socket.socket) -> None:
    """Copy bytes both ways between a channel and a socket, until the host ends or abandons the channel.

    What the host had sent is still delivered.
    """
    loop, this_task = asyncio.get_running_loop(), asyncio.current_task()
    assert this_task is not None
    channel.on_close = lambda: loop.call_later(_DRAIN_TIMEOUT_S, this_task.cancel)

    async def copy_to_host() -> None:
        with suppress(OSError, ChannelClosed):
            while data := await loop.sock_recv(connection, _READ_SIZE):
                await channel.write(data)
                await asyncio.sleep(0)
        channel.end()

    with connection, suppress(OSError):
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        channel.send_record({"result": {}})
        reading = spawn(copy_to_host())
        try:
            while data := await channel.read():
                # If the reader has left, what it wrote before that must still get out.
                with suppress(OSError):
                    await loop.sock_sendall(connection, data)
        finally:
            reading.cancel()
            await asyncio.wait([reading])
