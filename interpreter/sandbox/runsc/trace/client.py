"""The server's side of a sandbox's trace: starts and ends its collector, and reads from it."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from interpreter.common.limits import MIB
from interpreter.sandbox import guest_code
from interpreter.sandbox.contract import SandboxError
from interpreter.sandbox.runsc import launch
from interpreter.sandbox.runsc.cgroups import Cgroup
from interpreter.sandbox.runsc.folder import SandboxFolder
from interpreter.sandbox.runsc.threads import in_host_thread
from interpreter.sandbox.trace import TraceBatch

# runsc is given these by name alone, from within the folder, as a socket's whole path can be too long.
_FOR_SENTRY, _FOR_SERVERS, _CONFIG = "points.sock", "events.sock", "trace.json"
_MAX_BATCH_BYTES = 8 * MIB
_TIMEOUT_S = 30


@contextmanager
def _short_path(folder: Path, name: str) -> Iterator[str]:
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/{name}"
    finally:
        os.close(descriptor)


class RunscTracing:
    """A `Tracing` of a sandbox that runsc runs."""

    def __init__(
        self, folder: SandboxFolder, cgroup: Cgroup | None, run_runsc: Callable[..., Awaitable[None]]
    ) -> None:
        """Find the collector that an earlier server may have left. Blocking."""
        self._folder, self._cgroup, self._run_runsc = folder, cgroup, run_runsc
        self._collector: subprocess.Popen[bytes] | None = None
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        with folder.open_pidfd(folder.collector_pid) as running:
            self.is_on = self._has_had_collector = running is not None

    @property
    def has_broken_off(self) -> bool:
        if self._collector:
            return self._collector.poll() is not None
        return bool(self._streams and self._streams[0].at_eof())

    def _start_collector(self) -> Path:
        """Start the collector, and return the file that tells runsc of it. Blocking."""
        # It imports protobuf, which a server that traces nothing does not need.
        from interpreter.sandbox.runsc.trace import points

        folder, self._has_had_collector = self._folder.path, True
        spec = json.loads((folder / "config.json").read_text())
        (folder / _CONFIG).write_text(json.dumps({"trace_session": points.session_config(_FOR_SENTRY)}))
        with ExitStack() as own_ends:
            sockets = []
            for name, kind in ((_FOR_SENTRY, socket.SOCK_SEQPACKET), (_FOR_SERVERS, socket.SOCK_STREAM)):
                (folder / name).unlink(missing_ok=True)
                listener = own_ends.enter_context(socket.socket(socket.AF_UNIX, kind))
                with _short_path(folder, name) as path:
                    listener.bind(path)
                listener.listen()
                sockets.append(listener.fileno())
            plan = {
                "sockets": sockets,
                "root": spec["root"]["path"],
                "mounts": ["/dev", *(mount["destination"] for mount in spec["mounts"])],
                "own_mount": guest_code.MOUNT_POINT,
            }
            module = f"{__package__}.collector"
            command: list[str | Path] = [
                sys.executable,
                "-P",
                "-m",
                module,
                json.dumps(plan),
                self._folder.id,
            ]
            self._collector = subprocess.Popen(
                launch.in_cgroup(self._folder.collector_pid, self._cgroup, command),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
                pass_fds=sockets,
            )
        return folder / _CONFIG

    def prepare_launch(self) -> str:
        """Return the flag by which runsc traces a sandbox from its first instruction. Blocking."""
        flag, self.is_on = f"--pod-init-config={self._start_collector()}", True
        return flag

    async def start(self) -> None:
        await self.stop()
        try:
            config = await in_host_thread(self._start_collector)
            async with asyncio.timeout(_TIMEOUT_S):
                await self._run_runsc("trace", "create", "--force", f"--config={config}", self._folder.id)
        except OSError as error:
            raise SandboxError(error.strerror or "gVisor did not answer") from error
        self.is_on = True

    async def stop(self) -> None:
        self.is_on = False
        self.disconnect()
        if self._has_had_collector:
            await in_host_thread(self._end_collector)

    def _end_collector(self) -> None:
        self._folder.signal(self._folder.collector_pid, signal.SIGKILL)
        if collector := self._collector:
            collector.kill()
            collector.wait()

    def disconnect(self) -> None:
        if self._streams:
            self._streams[1].close()
        self._streams = None

    async def read(self, stored: str | None, *, settle: bool) -> TraceBatch:
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                if self._streams is None:
                    with _short_path(self._folder.path, _FOR_SERVERS) as path:
                        self._streams = await asyncio.open_unix_connection(path, limit=_MAX_BATCH_BYTES)
                reader, writer = self._streams
                writer.write(json.dumps({"stored": stored, "settle": settle}).encode() + b"\n")
                return TraceBatch.model_validate_json(await reader.readline())
        except (OSError, ValueError) as error:
            self.disconnect()
            raise SandboxError("its collector has ended, or does not answer") from error
        except asyncio.CancelledError:
            # Its answer would be taken for that of the next request.
            self.disconnect()
            raise
