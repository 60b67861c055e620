"""The collector process: reads a sandbox's points, and keeps their events until they are stored."""

import json
import os
import select
import socket
import sys
import time
from collections import Counter
from contextlib import suppress

from interpreter.sandbox.runsc.trace import points
from interpreter.sandbox.runsc.trace.events import Event, EventMaker
from interpreter.sandbox.runsc.trace.image_paths import ImagePaths

_MAX_EVENTS, _MAX_BYTES = 1000, 2**20
"""What a batch may have of each type."""
_MAX_PACKET_BYTES = 2**20
_PACKETS_PER_TURN = 2000
# Waking for each point would cost the sandbox more than reading many at once.
_GATHER_S = 0.002
_CONNECT_TIMEOUT_S, _SERVER_TIMEOUT_S = 600, 10


class Batches:
    """The events that the server has yet to read, and the last batch that it read."""

    def __init__(self) -> None:
        self._id, self._number = os.urandom(8).hex(), 0
        self._last = b""
        self._begin()

    def _begin(self) -> None:
        self._events: list[str] = []
        self._seen: set[object] = set()
        self._counts: Counter[str] = Counter()
        self._sizes: Counter[str] = Counter()
        self.dropped: Counter[str] = Counter()

    def add(self, event: Event) -> None:
        """Keep an event, unless it repeats one or its type has no more room."""
        kind = event["type"]
        key = (
            None if kind == "process_started" else tuple(item for item in event.items() if item[0] != "time")
        )
        if key in self._seen:
            return
        if self._counts[kind] >= _MAX_EVENTS or self._sizes[kind] >= _MAX_BYTES:
            self.dropped[kind] += 1
            return
        if key:
            self._seen.add(key)
        self._events.append(encoded := json.dumps(event))
        self._counts[kind] += 1
        self._sizes[kind] += len(encoded)

    def after(self, stored: str | None) -> bytes:
        """Return the next batch as a line of JSON, or the last one again unless `stored` is its cursor."""
        if self._last and stored != f"{self._id}:{self._number}":
            return self._last
        has_news = bool(self._events or self.dropped)
        self._number += has_news
        rest = json.dumps({"format": 1, "cursor": f"{self._id}:{self._number}", "dropped": self.dropped})
        line = f'{{"events":[{",".join(self._events)}],{rest[1:]}\n'.encode()
        self._last = line if has_news else b""
        self._begin()
        return line


class Collector:
    """Serves one Sentry, and one server after another."""

    def __init__(self, sentry: socket.socket, for_servers: socket.socket, paths: ImagePaths) -> None:
        self._sentry: socket.socket | None = sentry
        self._for_servers = for_servers
        self._server: socket.socket | None = None
        self._request = b""
        self._batches = Batches()
        self._maker = EventMaker(paths.locate, self._batches.add)
        self._dropped_by_gvisor = 0
        self._buffer = memoryview(bytearray(_MAX_PACKET_BYTES))

    def run(self) -> None:
        """Run until both the sandbox and the server are gone."""
        has_read = False
        while self._sentry or self._server:
            waited_for = [self._for_servers, self._server, None if has_read else self._sentry]
            ready = select.select(list(filter(None, waited_for)), [], [], _GATHER_S if has_read else None)[0]
            has_read = self._read_points()
            if self._for_servers in ready:
                self._set_server(self._for_servers.accept()[0])
            elif self._server and self._server in ready:
                self._serve(self._server)

    def _read_points(self) -> bool:
        """Take the points that are waiting. Return whether there were any."""
        for count in range(_PACKETS_PER_TURN):
            try:
                size = self._sentry.recv_into(self._buffer) if self._sentry else 0
            except BlockingIOError:
                return count > 0
            except ConnectionError:
                size = 0
            if not size:
                self._sentry = None
                self._maker.settle(float("inf"))
                return False
            self._take(points.decode(bytes(self._buffer[:size])))
        return True

    def _take(self, point: points.Point | None) -> None:
        # Threads send their counts in any order.
        lost = 1 if point is None else max(point.dropped_so_far - self._dropped_by_gvisor, 0)
        if lost:
            self._batches.dropped["unknown"] += lost
        if point:
            self._dropped_by_gvisor += lost
            self._maker.take(point)

    def _set_server(self, server: socket.socket | None) -> None:
        if self._server:
            self._server.close()
        self._server, self._request = server, b""
        if server:
            server.settimeout(_SERVER_TIMEOUT_S)

    def _serve(self, server: socket.socket) -> None:
        with suppress(OSError):
            if data := server.recv(4096):
                self._request += data
                if self._request.endswith(b"\n"):
                    request, self._request = json.loads(self._request), b""
                    self._maker.settle(time.time(), all_forks=request["settle"])
                    server.sendall(self._batches.after(request["stored"]))
                return
        self._set_server(None)


def main(plan: str) -> None:
    settings = json.loads(plan)
    for_sentry, for_servers = (socket.socket(fileno=descriptor) for descriptor in settings["sockets"])
    with for_sentry:
        for_sentry.settimeout(_CONNECT_TIMEOUT_S)
        sentry = for_sentry.accept()[0]
    sentry.settimeout(_CONNECT_TIMEOUT_S)
    sentry.recv(4096)
    sentry.sendall(points.HANDSHAKE)
    sentry.setblocking(False)
    Collector(
        sentry, for_servers, ImagePaths(settings["root"], settings["mounts"], settings["own_mount"])
    ).run()


if __name__ == "__main__":
    main(sys.argv[1])
