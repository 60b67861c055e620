"""A pod's end of the resumable stream, which also reports usage and ends a pod that has no server."""

import asyncio
import os
import signal

from ..link.pipe import BytePipe
from ..link.resumable import KEY_BYTES, POLL, STATUS, PacketDecoder, PacketKind, ResumablePipe, Stream
from ..supervisor.base import spawn
from ..supervisor.processes import all_processes, read_process

_FIRST_POLL_WAIT_S = 60


def _measure_usage() -> bytes:
    """Return a `STATUS` packet's payload."""
    with open("/proc/meminfo", "rb") as file:
        sizes = {fields[0]: int(fields[1]) * 1024 for fields in map(bytes.split, file)}
    # The page cache is shared, and can be reclaimed.
    memory = sizes[b"MemTotal:"] - sizes[b"MemFree:"] - sizes[b"Active(file):"] - sizes[b"Inactive(file):"]
    cpu_ms = sum(process.cpu_ms for process in [read_process(1), *all_processes()] if process)
    return STATUS.pack(max(memory, 0), cpu_ms)


def _exit(why: str) -> None:
    os.write(2, f"{why}\n".encode())
    os._exit(1)


class PodPipe(ResumablePipe):
    """The pipe to whichever server last polled this pod."""

    def __init__(self, stdio: BytePipe) -> None:
        super().__init__(Stream(0, os.urandom(KEY_BYTES), is_host=False))
        self._decoder = PacketDecoder()
        # A late poll of an earlier server must not restart its stream, which would use its key twice.
        self._earlier_streams: set[int] = set()
        self._loop = asyncio.get_running_loop()
        self._loop.add_signal_handler(signal.SIGTERM, _exit, "Kubernetes stopped it.")
        self._expiry = self._expire_in(_FIRST_POLL_WAIT_S)
        stdio.listen(self._on_stdin)
        spawn(self._write_packets(stdio.write))

    def _expire_in(self, seconds: float) -> asyncio.TimerHandle:
        return self._loop.call_later(seconds, _exit, "It ended itself, as it had not heard from its server.")

    def _on_stdin(self, data: bytes) -> None:
        if not data:
            self._end()
        for packet in self._decoder.feed(data):
            if packet.kind is PacketKind.POLL and packet.stream not in self._earlier_streams:
                key, lifetime_s = POLL.unpack(packet.payload)
                if packet.stream != self._stream.id:
                    self._earlier_streams.add(self._stream.id)
                    self._stream = Stream(packet.stream, key, is_host=False)
                self._expiry.cancel()
                self._expiry = self._expire_in(lifetime_s)
                self._send_control(PacketKind.STATUS, _measure_usage())
            if packet.stream == self._stream.id:
                self._receive(packet)
