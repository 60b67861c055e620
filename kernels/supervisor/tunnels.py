"""TCP connections carried over channels: user code's to the host's ports, and the host's to a service."""

import asyncio
import os
import socket
import struct
from collections.abc import Mapping
from contextlib import suppress

from ..link.channels import Channel, ChannelClosed
from ..link.endpoints import PROXY_PORT
from .base import CallError, libc, spawn
from .user import TRUSTED_CERTIFICATES, as_user

_IMAGE_CERTIFICATES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
_MAX_WAITING = 512
_MAX_RULE_PORTS = 128
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_READ_SIZE = 256 * 1024
_CONNECT_TIMEOUT_S = 5
_DRAIN_TIMEOUT_S = 60


def _keep_freed_buffers() -> None:
    """Have malloc keep the memory of large buffers for the next ones.

    By default it returns that each time, and gVisor's page faults then double the cost of a bulk transfer.
    """
    if mallopt := getattr(libc, "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 4 * _READ_SIZE)
        mallopt(_M_TRIM_THRESHOLD, 16 * _READ_SIZE)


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


class Listeners:
    """The listeners on the proxy's port and on the ports of TCP rules.

    Connections wait here until the host asks for one, so the sandbox still opens no channel.
    """

    def __init__(self) -> None:
        self.waiting: asyncio.Queue[tuple[socket.socket, str | None]] = asyncio.Queue(_MAX_WAITING)
        """Each connection, with the name of its rule. The proxy's port has none."""
        self._rules: dict[int, str] = {}
        self._sockets: dict[int, socket.socket] = {}
        self._open(PROXY_PORT)

    def _open(self, port: int) -> None:
        listener = self._sockets[port] = socket.create_server(("127.0.0.1", port), backlog=_MAX_WAITING)
        listener.setblocking(False)
        asyncio.get_running_loop().add_reader(listener, self._accept, port)

    def _accept(self, port: int) -> None:
        with suppress(OSError):
            connection = self._sockets[port].accept()[0]
            if self.waiting.full():
                connection.close()
            else:
                self.waiting.put_nowait((connection, self._rules.get(port)))

    def listen(self, ports: Mapping[str, int]) -> list[int]:
        """Listen on each rule's port, and return the ports that something else has.

        The port of a removed rule stays open, so that the host can say why it refuses a connection.
        """
        _keep_freed_buffers()
        taken = []
        for rule, port in ports.items():
            try:
                if self._rules.pop(port, None) is None:
                    self._open(port)
                self._rules[port] = rule
            except OSError:
                taken.append(port)
        for port in list(self._rules)[:-_MAX_RULE_PORTS]:
            del self._rules[port]
            with self._sockets.pop(port) as listener:
                asyncio.get_running_loop().remove_reader(listener)
        return taken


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


async def splice(channel: Channel, connection: socket.socket, rule: str | None = None) -> None:
    """Copy bytes both ways between a channel and a socket, until the host ends or abandons the channel.

    What the host had sent is still delivered. The connection of a TCP `rule` may carry any protocol, so
    each of its directions ends by itself, and it is reset if it is abandoned.
    """
    loop, this_task, is_over = asyncio.get_running_loop(), asyncio.current_task(), asyncio.Event()
    assert this_task is not None

    def on_close() -> None:
        is_over.set()
        loop.call_later(_DRAIN_TIMEOUT_S, this_task.cancel)

    async def copy_to_host() -> None:
        with suppress(OSError, ChannelClosed):
            while data := await loop.sock_recv(connection, _READ_SIZE):
                await channel.write(data)
                await asyncio.sleep(0)
        channel.end()
        is_over.set()

    async def copy_from_host() -> None:
        while data := await channel.read():
            try:
                await loop.sock_sendall(connection, data)
            except OSError:
                # If the reader has left, what it wrote before that must still get out.
                if rule and is_over.is_set():
                    return
        if rule:
            connection.shutdown(socket.SHUT_WR)

    channel.on_close = on_close
    with connection, suppress(OSError):
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        channel.send_record({"result": {"rule": rule} if rule else {}})
        reading = spawn(copy_to_host())
        try:
            with suppress(OSError):
                await copy_from_host()
            if rule:
                await is_over.wait()
        except ChannelClosed:
            if rule:
                # Or else a reply that was cut short would look whole.
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        finally:
            reading.cancel()
            await asyncio.wait([reading])
