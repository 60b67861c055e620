"""A sandbox's stdin and stdout, in memory."""

import asyncio


class Fifo:
    """One direction. Bytes wait in it while no one listens, as they do between two servers."""

    def __init__(self):
        self._waiting = bytearray()
        self._listener = None
        self.is_stopped = self.has_ended = False

    def listen(self, on_data):
        self._listener = on_data
        self.flow()

    def put(self, data):
        if self.has_ended:
            raise BrokenPipeError
        self._waiting += data
        self.flow()

    def end(self):
        self.has_ended = True
        self.flow()

    def flow(self):
        asyncio.get_running_loop().call_soon(self._deliver)

    def _deliver(self):
        if self._listener and self._waiting and not self.is_stopped:
            data, self._waiting = bytes(self._waiting), bytearray()
            self._listener(data)
        if self._listener and self.has_ended:
            listener, self._listener = self._listener, None
            listener(b"")


class MemoryPipe:
    """One end, as a `BytePipe`."""

    def __init__(self, reading, writing):
        self._reading, self._writing = reading, writing
        self._listener, self._is_closed = None, False

    def listen(self, on_data):
        self._listener = on_data
        if self._is_closed:
            asyncio.get_running_loop().call_soon(on_data, b"")
        else:
            self._reading.listen(on_data)

    async def write(self, data):
        if self._is_closed:
            raise BrokenPipeError
        self._writing.put(data)

    def close(self):
        if not self._is_closed:
            self._is_closed = True
            self._reading.listen(None)

    def cut(self):
        """Close it, and tell its listener that the other end is gone, though it is not."""
        if not self._is_closed:
            self.close()
            if self._listener:
                self.listen(self._listener)
