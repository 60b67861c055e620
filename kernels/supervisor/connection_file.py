"""Jupyter connection files, which tell a kernel where to listen."""

import json
import os
import shutil
import socket
from contextlib import ExitStack, suppress

from .user import as_user
from .zmtp import Address

_CHANNELS = ("shell", "iopub", "stdin", "control", "hb")
_LOOPBACK = "127.0.0.1"


def _free_ports() -> list[int]:
    with ExitStack() as held:
        return [held.enter_context(socket.create_server((_LOOPBACK, 0))).getsockname()[1] for _ in _CHANNELS]


def new_key() -> str:
    """Return a random key for signing Jupyter messages."""
    return os.urandom(16).hex()


class ConnectionFile:
    """One kernel's addresses and signing key, and the file that holds them."""

    def __init__(self, transport: str) -> None:
        """Choose the addresses and write the file.

        Every kernel can do `tcp`, here on the sandbox's own loopback. `ipc` is faster.
        """
        self._folder = f"/run/kernel-{os.urandom(6).hex()}"
        self._is_ipc = transport == "ipc"
        self._ip = f"{self._folder}/socket" if self._is_ipc else _LOOPBACK
        self._ports = dict(zip(_CHANNELS, range(1, 6) if self._is_ipc else _free_ports(), strict=True))
        self.path = f"{self._folder}/connection.json"
        self.key = new_key()
        with as_user():
            os.mkdir(self._folder, 0o700)
        self._write()

    def _write(self) -> None:
        fields = {
            "transport": "ipc" if self._is_ipc else "tcp",
            "ip": self._ip,
            "key": self.key,
            "signature_scheme": "hmac-sha256",
        }
        with as_user(), open(self.path, "x") as file:
            json.dump(fields | {f"{name}_port": port for name, port in self._ports.items()}, file)

    def change_key(self, key: str) -> None:
        self.key = key
        # The user may have removed the file, or filled its disk. The kernel no longer needs it.
        with suppress(OSError):
            with as_user():
                os.unlink(self.path)
            self._write()

    def address(self, channel: str) -> Address:
        port = self._ports[channel]
        return f"{self._ip}-{port}" if self._is_ipc else (self._ip, port)

    def remove(self) -> None:
        with as_user():
            shutil.rmtree(self._folder, ignore_errors=True)
