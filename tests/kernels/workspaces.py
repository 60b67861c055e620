"""The supervisor's index and archives on a folder of this host, behind the real link."""

import asyncio
import io
import json
import subprocess
import tarfile
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace
from typing import NamedTuple

from interpreter.kernels.link.channels import ChannelClosed
from interpreter.kernels.link.endpoints import SandboxEndpoint
from interpreter.kernels.supervisor.base import CallError
from interpreter.kernels.supervisor.content_digests import ContentDigests
from interpreter.kernels.supervisor.file_calls import FileCalls
from interpreter.kernels.supervisor.labels import Labels
from interpreter.kernels.supervisor.tar_format import INCREMENT
from interpreter.kernels.supervisor.workspace_index import WorkspaceIndex
from interpreter.models import Limits
from interpreter.sandbox.supervisor import Binding, Packed, Supervisor
from tests.fakes.pipe import Fifo, MemoryPipe


class Layer(NamedTuple):
    data: bytes
    packed: Packed

    @property
    def names(self):
        with tarfile.open(fileobj=io.BytesIO(self.data)) as archive:
            return sorted(name for name in archive.getnames() if name != INCREMENT)


async def pack(supervisor, label="", since=None, *, max_bytes=1 << 30, on_part=None, **options):
    parts = []

    async def write(part):
        parts.append(part)
        if on_part:
            await on_part(len(parts))

    packed = await supervisor.pack_workspace(max_bytes, write, label=label, since=since, **options)
    return Layer(b"".join(parts), packed)


async def unpack(supervisor, *layers, label=""):
    async def chunks(data):
        for start in range(0, len(data), 100_000):
            yield data[start : start + 100_000]

    for layer in layers:
        data = layer.data if isinstance(layer, Layer) else layer
        await supervisor.unpack_workspace(chunks(data), label if layer is layers[-1] else "")


class _Calls(FileCalls):
    def __init__(self, root):
        self.index = WorkspaceIndex(str(root))
        self.digests = ContentDigests(self.index)
        self.mappable, self.tasks = set(), []
        self._labels, self._jobs = Labels(self.index), {}
        # The host's other processes are none of a test's business.
        self._mappable_files = SimpleNamespace(find=lambda: asyncio.sleep(0, self.mappable))

    async def call_bind(self, *_):
        return {"journal_end": 0}

    def on_open(self, channel, purpose):
        self.tasks.append(asyncio.create_task(self._serve(channel, purpose.decode())))
        channel.on_close = self.tasks[-1].cancel

    async def _serve(self, channel, name):
        with channel, suppress(ChannelClosed):
            head, parts = await channel.read_record()
            try:
                if (
                    result := await getattr(self, f"call_{name}")(channel, json.loads(head), parts)
                ) is not None:
                    channel.send_record({"result": result})
            except CallError as error:
                channel.send_record({"error": {"code": error.code, "message": str(error)}})
            channel.end()


@asynccontextmanager
async def served(root):
    """Make a folder, and yield the host's client of it. `inside` is the supervisor's end."""
    root.mkdir()
    calls, up, down = _Calls(root), Fifo(), Fifo()
    endpoint = SandboxEndpoint(MemoryPipe(down, up), calls.on_open)
    supervisor = Supervisor(MemoryPipe(up, down), timeout_s=30)
    binding = Binding.from_limits(Limits(), session="s", env={}, grace_s=1, start_timeout_s=30, position=None)
    await supervisor.bind(binding, resuming=False)
    supervisor.root, supervisor.inside = root, calls
    try:
        yield supervisor
    finally:
        await supervisor.close()
        endpoint.close()
        ended = await asyncio.gather(*calls.tasks, return_exceptions=True)
        calls.index.close()
        subprocess.run(["chmod", "-R", "u+rwX", root], check=True)
        for error in ended:
            if isinstance(error, Exception):
                raise error
