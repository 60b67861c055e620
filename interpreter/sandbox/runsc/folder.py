"""A sandbox's folder, from which any later server can find it, reconnect to it or remove it."""

import asyncio
import os
import shutil
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from interpreter.kernels.link.pipe import ready
from interpreter.sandbox import bind_mounts
from interpreter.sandbox.confinement import HostCaps
from interpreter.sandbox.origin import Origin
from interpreter.sandbox.runsc import pidfd
from interpreter.sandbox.runsc.cgroups import Cgroup
from interpreter.sandbox.runsc.threads import in_host_thread

_EXIT_WAIT_S = 10


class SandboxMetadata(BaseModel):
    """A sandbox's sandbox.json: its cgroup, caps and origin.

    It is written before anything that it names exists, so that a crash can leave nothing unnamed.
    """

    format: Literal[1] = 1
    cgroup: Cgroup | None
    caps: HostCaps
    origin: Origin


class SandboxFolder:
    """The paths in a sandbox's folder, and the processes that its pid files name.

    Its methods block, but for `remove`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.id = path.name
        self.stdin, self.stdout, self.stderr = (path / name for name in ("stdin", "stdout", "stderr"))
        self.metadata_file = path / "sandbox.json"
        self.runsc_state = path / "state"
        self.volumes = path / "volumes"
        """A mount point, which is empty but in the sandbox's own mount namespace."""
        self.checkpoint_link = path / "checkpoint"
        """Where a spare runsc finds its checkpoint."""
        self.launcher_pid = path / "launcher.pid"
        self.sentry_pid = path / "sentry.pid"
        self.collector_pid = path / "collector.pid"

    def read_metadata(self) -> SandboxMetadata | None:
        """Read sandbox.json. Return None if it is missing or unreadable."""
        try:
            return SandboxMetadata.model_validate_json(self.metadata_file.read_bytes())
        except (OSError, ValidationError):
            return None

    def write_metadata(self, metadata: SandboxMetadata) -> None:
        """Write sandbox.json. A crash leaves it whole, as it was or as it is to be."""
        (scratch := self.metadata_file.with_suffix(".new")).write_text(metadata.model_dump_json())
        scratch.replace(self.metadata_file)

    def sentry_resident_bytes(self) -> int:
        pages = Path(f"/proc/{int(self.sentry_pid.read_text())}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGE_SIZE")

    @contextmanager
    def open_pidfd(self, pid_file: Path) -> Iterator[int | None]:
        """Yield a pidfd for a pid file's process, or None if that is no longer ours.

        Its id may have been reused, as after a reboot.
        """
        descriptor = ours = None
        with suppress(OSError, ValueError):
            pid = int(pid_file.read_text())
            descriptor = pidfd.open_process(pid)
            if self.id.encode() in Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0"):
                ours = descriptor
        try:
            yield ours
        finally:
            if descriptor is not None:
                os.close(descriptor)

    def signal(self, pid_file: Path, number: int) -> None:
        with self.open_pidfd(pid_file) as process, suppress(ProcessLookupError):
            if process is not None:
                pidfd.send_signal(process, number)

    def signal_sentry(self, number: int) -> None:
        self.signal(self.sentry_pid, number)

    async def remove(self) -> None:
        """Kill the sandbox's processes, and remove its cgroup and its folder."""
        with ExitStack() as opened:
            sentry, launcher = await in_host_thread(
                lambda: [
                    opened.enter_context(self.open_pidfd(path))
                    for path in (self.sentry_pid, self.launcher_pid)
                ]
            )
            # `runsc run` outlives its sandbox long enough to reap it and tidy up. Killing it kills the rest.
            for victim in (sentry, launcher):
                if victim is not None:
                    with suppress(ProcessLookupError):
                        pidfd.send_signal(victim, signal.SIGKILL)
                    with suppress(TimeoutError):
                        await asyncio.wait_for(ready(victim if launcher is None else launcher), _EXIT_WAIT_S)
        if (metadata := await in_host_thread(self.read_metadata)) and metadata.cgroup:
            await metadata.cgroup.remove()
        await in_host_thread(self._remove_files)

    def _remove_files(self) -> None:
        # Where there is no cgroup, nothing else has ended it.
        self.signal(self.collector_pid, signal.SIGKILL)
        # Where our path is too long for a socket, runsc puts it in one of these, and leaves it if killed.
        for elsewhere in ("/run", "/tmp"):
            with suppress(OSError):
                Path(elsewhere, f"runsc-{self.id}.sock").unlink()
        # A current runsc that Cellblock 0.1.0 started has left a mount here, or several on top of each other.
        while bind_mounts.unmount(str(self.runsc_state / "null-netns")):
            pass
        shutil.rmtree(self.path, ignore_errors=True)
