"""Passes a cell's function calls to the host through the journal, and the host's replies back."""

import asyncio
import itertools
import socket
from collections.abc import Callable
from contextlib import suppress

from .. import function_wire
from .base import spawn
from .deadline import Deadline
from .journal import Journal

_BACKLOG = 1024
_READ_SIZE = 256 * 1024


class FunctionCalls:
    """The socket on which one cell's code calls functions. It parses neither calls nor replies."""

    def __init__(
        self, job_id: str, journal: Journal, deadline: Deadline, flush_output: Callable[[], None]
    ) -> None:
        self._job_id, self._journal = job_id, journal
        self._deadline, self._flush_output = deadline, flush_output
        self._numbers = itertools.count(1)
        self._replies: dict[int, asyncio.Future[bytes]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._free_slots = asyncio.Semaphore(function_wire.MAX_OPEN_CALLS)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.setblocking(False)
        self._listener.bind(function_wire.address(job_id))
        self._listener.listen(_BACKLOG)
        self._tasks.add(spawn(self._accept_loop()))

    async def close(self) -> None:
        """End the calls that are open, and take no more."""
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        self._listener.close()

    def reply(self, number: int, reply: bytes) -> None:
        """Give a call its reply, unless it has one or was abandoned. The journal says which."""
        if (waiting := self._replies.get(number)) and not waiting.done():
            waiting.set_result(reply)

    async def _accept_loop(self) -> None:
        while True:
            await self._free_slots.acquire()
            connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            self._tasks.add(task := spawn(self._serve(connection)))
            task.add_done_callback(self._tasks.discard)

    async def _serve(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            if (call := await _read_line(connection)) and (reply := await self._ask_host(connection, call)):
                await asyncio.get_running_loop().sock_sendall(connection, reply)
        self._free_slots.release()

    async def _ask_host(self, connection: socket.socket, call: bytes) -> bytes:
        """Write a call to the journal, and return its reply. That is empty if the code stops waiting."""
        loop, number = asyncio.get_running_loop(), next(self._numbers)
        which = {"job": self._job_id, "number": number}
        await self._journal.wait_for_room(lambda: False)
        self._flush_output()
        self._journal.append({"type": "function_called", **which}, [call], now=True)
        self._replies[number] = loop.create_future()
        loop.add_reader(connection, self.reply, number, b"")
        try:
            with self._deadline.paused():
                reply = await self._replies[number]
        finally:
            loop.remove_reader(connection)
            del self._replies[number]
        self._journal.append({"type": "function_returned", **which, "was_answered": bool(reply)})
        return reply


async def _read_line(connection: socket.socket) -> bytes:
    """Read a call. Return nothing if it is cut short or too large."""
    line = bytearray()
    while not line.endswith(b"\n"):
        data = await asyncio.get_running_loop().sock_recv(connection, _READ_SIZE)
        line += data
        if not data or len(line) > function_wire.MAX_CALL_BYTES:
            return b""
    return bytes(line)
