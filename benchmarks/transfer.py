"""200 MB up and down: Cellblock, and its memory, against a plain Tornado server on the host's tmpfs."""

import asyncio
import multiprocessing
import os
import statistics
import tempfile
import time
from contextlib import closing

from tornado import httpserver, netutil, web

from benchmarks.bare_runsc import bare_runsc
from benchmarks.peers import cellblock
from tests.support.client import connect

MEGABYTES, SETTLE_S, TARGET = 200, 0.3, 0.4
BLOCK = os.urandom(10**6)
BARE_UPLOAD = f"""
import os
view, left = memoryview(bytearray(1 << 20)), {MEGABYTES * len(BLOCK)}
os.write(1, b"done\\n")
with open("big", "wb", 0) as file:
    while left:
        left -= file.write(view[: os.readv(0, [view[:left]])])
"""
BARE_DOWNLOAD = """
with open("big", "rb", 0) as file, open(1, "wb", closefd=False) as pipe:
    while size := file.readinto(view):
        pipe.write(view[:size])
"""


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


async def rate(transfer):
    await asyncio.sleep(SETTLE_S)
    started = time.perf_counter()
    await transfer()
    return MEGABYTES / (time.perf_counter() - started)


async def over_http(http, url):
    async def chunks():
        for _ in range(MEGABYTES):
            yield BLOCK

    async def upload():
        (await http.put(url, data=chunks(), raise_for_status=True)).release()

    async def download():
        async with http.get(url, raise_for_status=True) as response:
            assert sum([len(chunk) async for chunk in response.content.iter_any()]) == MEGABYTES * len(BLOCK)

    return await rate(upload), await rate(download)


async def over_pipes(sandbox):
    async def upload():
        sandbox.run(BARE_UPLOAD)
        sandbox.process.stdin.writelines([BLOCK] * MEGABYTES)
        sandbox.process.stdin.flush()
        sandbox.wait()

    async def download():
        sandbox.send(BARE_DOWNLOAD)
        for _ in range(MEGABYTES):
            sandbox.process.stdout.read(len(BLOCK))
        sandbox.wait()

    return await rate(upload), await rate(download)


async def compare(server, plain_url, bare, rounds):
    async with connect(server) as api:
        url = api.url(f"{(await api.create()).path}/files/big")
        server.reset_peak()
        before = server.resident_mb()
        rates = [
            (await over_http(api.http, url), await over_http(api.http, plain_url), await over_pipes(bare))
            for _ in range(rounds)
        ]
    lines = ["| MB/s | Cellblock | Plain Tornado | Bare runsc's pipe | Ratio | Target |", "|---" * 6 + "|"]
    for index, direction in enumerate(("Upload", "Download")):
        ours, plain, pipe = (statistics.median(turn[peer][index] for turn in rates) for peer in range(3))
        verdict = f"{TARGET}x{', **missed**' * (round(ours / plain, 2) < TARGET)}"
        figures = f"{ours:,.0f} | {plain:,.0f} | {pipe:,.0f} ({pipe / plain:.2f}x) | {ours / plain:.2f}x"
        lines.append(f"| {direction} | {figures} | {verdict} |")
    memory = f"The server's memory: {before:.0f} MB before, {server.peak_mb():.0f} MB at its peak."
    return "\n".join([*lines, "", memory])


def measure(rounds=9):
    sockets = netutil.bind_sockets(0, "127.0.0.1")
    plain = multiprocessing.get_context("fork").Process(target=serve_plainly, args=[sockets], daemon=True)
    plain.start()
    with cellblock(pool_size=0) as ours, bare_runsc() as runsc, closing(runsc.start()) as bare:
        url = f"http://127.0.0.1:{sockets[0].getsockname()[1]}/"
        report = asyncio.run(compare(ours.server, url, bare, rounds))
    plain.terminate()
    return report
