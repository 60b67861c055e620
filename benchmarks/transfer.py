"""200 MB up and down: Cellblock, and its memory, against a plain Tornado server on the host's tmpfs."""

import asyncio
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path

from tornado import httpserver, netutil, web

from tests.support.client import connect
from tests.support.server import Server

MEGABYTES, ROUNDS = 200, 5
BLOCK = os.urandom(10**6)


@web.stream_request_body
class PlainFile(web.RequestHandler):
    def initialize(self, file):
        self.file = file
        file.seek(0)

    def data_received(self, chunk):
        self.file.write(chunk)

    def put(self):
        self.file.flush()

    async def get(self):
        while chunk := self.file.read(256 * 1024):
            self.write(chunk)
            await self.flush()


def serve_plainly(sockets):
    async def serve():
        with tempfile.TemporaryFile(dir="/dev/shm") as file:
            application = web.Application([("/", PlainFile, {"file": file})])
            httpserver.HTTPServer(application, max_body_size=2**30, chunk_size=256 * 1024).add_sockets(
                sockets
            )
            await asyncio.sleep(600)

    asyncio.run(serve())


async def megabytes_a_second(http, url):
    async def chunks():
        for _ in range(MEGABYTES):
            yield BLOCK

    started = time.perf_counter()
    async with http.put(url, data=chunks(), raise_for_status=True):
        uploaded = time.perf_counter()
    async with http.get(url, raise_for_status=True) as response:
        size = sum([len(chunk) async for chunk in response.content.iter_any()])
    assert size == MEGABYTES * len(BLOCK)
    return MEGABYTES / (uploaded - started), MEGABYTES / (time.perf_counter() - uploaded)


async def measure(server, plain_url):
    async with connect(server) as api:
        url = api.url(f"{(await api.create()).path}/files/big")
        server.reset_peak()
        before = server.resident_mb()
        rounds = [
            [await megabytes_a_second(api.http, target) for target in (url, plain_url)] for _ in range(ROUNDS)
        ]
    print("| Direction | Cellblock | Plain Tornado, no sandbox | Ratio |\n|---|---|---|---|")
    for index, direction in enumerate(("upload", "download")):
        ours, plain = (statistics.median(speeds[peer][index] for speeds in rounds) for peer in (0, 1))
        print(f"| {direction} | {ours:.0f} MB/s | {plain:.0f} MB/s | {ours / plain:.2f}x |")
    print(f"\nThe server's memory: {before:.0f} MB before, {server.peak_mb():.0f} MB at its peak.")


def main():
    sockets = netutil.bind_sockets(0, "127.0.0.1")
    plain = multiprocessing.get_context("fork").Process(target=serve_plainly, args=[sockets], daemon=True)
    plain.start()
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder)) as server:
        asyncio.run(measure(server, f"http://127.0.0.1:{sockets[0].getsockname()[1]}/"))
    plain.terminate()


if __name__ == "__main__":
    main()
