"""Ten sessions that read one 1 GB Parquet file in a volume, against ten processes on the host."""

import asyncio
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.support.client import connect
from tests.support.server import Server
from tests.support.volumes import new_volume

SESSIONS, ROUNDS, GROUPS, ROWS = 10, 5, 32, 2**19
WRITE = f"""
import numpy, pyarrow, pyarrow.parquet
random = numpy.random.default_rng(0)
def group(): return pyarrow.table({{name: random.random({ROWS}) for name in 'abcdefgh'}})
with pyarrow.parquet.ParquetWriter(PATH, group().schema, use_dictionary=False) as writer:
    for _ in range({GROUPS}): writer.write_table(group())
"""
READERS = f"""
import time, pyarrow, pyarrow.parquet
def scan():
    with pyarrow.parquet.ParquetFile(PATH, pre_buffer=False) as file:
        groups = (file.read_row_group(n, use_threads=False) for n in range(file.num_row_groups))
        return sum(group.num_rows for group in groups)
def read_bytes():
    with open(PATH, 'rb', buffering=0) as file:
        buffer = bytearray(2**20)
        return sum(iter(lambda: file.readinto(buffer), 0))
def timed(read):
    started = time.perf_counter()
    assert read() >= {GROUPS * ROWS}
    pyarrow.default_memory_pool().release_unused()
    return time.perf_counter() - started
"""


class HostProcess:
    """A Python that runs the same code outside any sandbox."""

    async def start(self, path):
        code = f"PATH = {str(path)!r}\n{READERS}\nwhile True: print(eval(input()), flush=True)"
        pipes = dict.fromkeys(("stdin", "stdout"), asyncio.subprocess.PIPE)
        self.process = await asyncio.create_subprocess_exec(sys.executable, "-c", code, **pipes)
        await self.text("0")
        return self

    async def text(self, code):
        self.process.stdin.write(f"{code}\n".encode())
        return await self.process.stdout.readline()


def host_memory_mb():
    """What processes and files take of the host's memory, the page cache included."""
    sizes = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    return sum(int(sizes[name]) for name in ("AnonPages:", "Cached:", "Buffers:")) / 1024


def drop_from_cache(*paths):
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def seconds(readers, reader):
    return max(map(float, await asyncio.gather(*(each.text(f"timed({reader})") for each in readers))))


async def start_ms(api, **request):
    started = time.perf_counter()
    box = await api.create(**request)
    await box.text("1")
    elapsed = time.perf_counter() - started
    await box.request("DELETE")
    await asyncio.sleep(0.5)
    return elapsed * 1000


async def starts(api, volume):
    requests = {
        "The default limits": {},
        "With a volume": {"volumes": [volume.mount()]},
        "3,000 MB": {"limits": {"memory_mb": 3000}},
        "3,000 MB and 2 CPUs": {"limits": {"memory_mb": 3000, "cpus": 2}},
    }
    rounds = [[await start_ms(api, **request) for request in requests.values()] for _ in range(3 * ROUNDS)]
    medians = list(map(statistics.median, zip(*rounds, strict=True)))
    rows = (
        f"| {name} | {ms:.0f} ms | {ms / medians[0]:.2f}x |"
        for name, ms in zip(requests, medians, strict=True)
    )
    return ["| A first result, with an empty pool | Median | Ratio |", "|---|---|---|", *rows]


async def reads(api, volume):
    boxes = [await volume.box() for _ in range(SESSIONS)]
    for box in boxes:
        await box.text(f"PATH = '{volume.mounted_at}/table.parquet'\n{READERS}")
    writer = await volume.box()
    await writer.text(f"PATH = '{volume.mounted_at}/table.parquet'\n{WRITE}")
    await writer.request("DELETE")
    [path] = api.server.data_dir.glob("volumes/*/disk/files/table.parquet")
    size_mb = path.stat().st_size / 2**20
    drop_from_cache(path, path.parents[2] / "disk.ext4")
    await asyncio.sleep(3)
    before = host_memory_mb()
    await seconds(boxes, "scan")
    await asyncio.sleep(3)
    grown = host_memory_mb() - before

    # On the host's own file system, and not in the volume's image.
    (plain := api.server.data_dir.with_name("table.parquet")).write_bytes(path.read_bytes())
    hosts = [await HostProcess().start(plain) for _ in range(SESSIONS)]
    lines = ["| Reading | Sessions | The host | Ratio |", "|---|---|---|---|"]
    for title, reader, count in (
        ("Parquet, ten at once", "scan", SESSIONS),
        ("Parquet, one reader", "scan", 1),
        ("Its bytes, one reader", "read_bytes", 1),
    ):
        rounds = [[await seconds(side[:count], reader) for side in (boxes, hosts)] for _ in range(ROUNDS)]
        ours, theirs = (count * size_mb / statistics.median(side) for side in zip(*rounds, strict=True))
        lines.append(f"| {title} | {ours:,.0f} MB/s | {theirs:,.0f} MB/s | {ours / theirs:.2f}x |")
    for host in hosts:
        host.process.kill()
        await host.process.wait()
    held = f"{SESSIONS} sessions read {size_mb:,.0f} MB each, and the host's memory grew by {grown:,.0f} MB"
    return [*lines, "", f"{held}: {grown / size_mb:.2f}x the file."]


async def run(server):
    async with connect(server) as api:
        volume = await new_volume(api, size_mb=2048)
        await asyncio.sleep(2)
        await asyncio.to_thread(server.wait_for_stock)
        return "\n".join([*await starts(api, volume), "", *await reads(api, volume), ""])


def measure():
    if os.geteuid() != 0:
        return "Left out: volumes, which need root.\n"
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), pool_size=0) as server:
        return asyncio.run(run(server))
