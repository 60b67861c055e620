"""A TCP proxy on loopback, which a test can cut, and which stands in for a load balancer."""

import asyncio
import itertools
import threading
from contextlib import suppress


class TcpProxy:
    """Passes each connection to the next of `ports` that takes it. It runs in a thread of its own."""

    def __init__(self, *ports):
        self.ports, self._turns = list(ports), itertools.count()
        self._loop, self._tasks = asyncio.new_event_loop(), set()
        self._is_whole, self._refuses = asyncio.Event(), False
        self._is_whole.set()

    def __enter__(self):
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        listening = asyncio.start_server(self._serve, "127.0.0.1", 0)
        self._server = asyncio.run_coroutine_threadsafe(listening, self._loop).result()
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    def __exit__(self, *_):
        self._do(self._server.close)
        self.refuse()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _do(self, change):
        async def apply():
            change()
            if self._refuses:
                for task in self._tasks:
                    task.cancel()
                await asyncio.gather(*self._tasks, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(apply(), self._loop).result()

    def cut(self):
        """Pass nothing on and say nothing, as a broken network does. What was sent arrives after `mend`."""
        self._do(self._is_whole.clear)

    def refuse(self):
        """End all connections and take no more, as a server that is down does."""
        self._do(lambda: setattr(self, "_refuses", True))

    def mend(self):
        self._refuses = False
        self._do(self._is_whole.set)

    async def _connect(self):
        first = next(self._turns)
        for at in range(len(ports := self.ports.copy())):
            with suppress(OSError):
                return await asyncio.open_connection("127.0.0.1", ports[(first + at) % len(ports)])
        raise ConnectionRefusedError

    async def _serve(self, reader, writer):
        self._tasks.add(task := asyncio.current_task())
        writers = [writer]
        try:
            if not self._refuses:
                far_reader, far_writer = await self._connect()
                writers.append(far_writer)
                async with asyncio.TaskGroup() as copies:
                    copies.create_task(self._copy(reader, far_writer))
                    copies.create_task(self._copy(far_reader, writer))
        except* (OSError, asyncio.CancelledError):
            pass
        finally:
            self._tasks.discard(task)
            for each in writers:
                each.close()

    async def _copy(self, reader, writer):
        while True:
            data = await reader.read(1 << 18)
            await self._is_whole.wait()
            if not data:
                writer.close()
                return
            writer.write(data)
            await writer.drain()
