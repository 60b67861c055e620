"""One sandbox that runsc runs."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from interpreter.common.limits import MIB
from interpreter.common.tasks import Background
from interpreter.kernels.link.pipe import BytePipe, DescriptorPipe, ready
from interpreter.models import SandboxUsage
from interpreter.sandbox.contract import Checkpoint, SandboxError
from interpreter.sandbox.runsc.folder import SandboxFolder, SandboxMetadata
from interpreter.sandbox.runsc.kill_on_exit import KillOnExit
from interpreter.sandbox.runsc.staging import Staging

_STDERR_TAIL = 4096
_USAGE_MAX_AGE = timedelta(seconds=1)
_BURST_S = 0.8


async def _read(descriptor: int) -> bytes:
    await ready(descriptor)
    return os.read(descriptor, _STDERR_TAIL)


class RunscSandbox:
    """A `Sandbox` that runsc runs, reached through the FIFOs in its folder."""

    def __init__(
        self, folder: SandboxFolder, metadata: SandboxMetadata, runsc: Sequence[str | Path], staging: Staging
    ) -> None:
        """Open the host's ends of the FIFOs. Raise `OSError` if no one holds the other ends."""
        self.id = folder.id
        self._folder, self._metadata, self._cgroup = folder, metadata, metadata.cgroup
        self._runsc, self._staging = runsc, staging
        self._background = Background()
        self._removal: asyncio.Task[None] | None = None
        self._kill_on_exit: KillOnExit | None = None
        self._frozen_bytes: int | None = None
        self._usage: SandboxUsage | None = None
        self.launcher: subprocess.Popen[bytes] | None = None
        with ExitStack() as undo:
            descriptors = []
            for path, access in (
                (folder.stdin, os.O_WRONLY),
                (folder.stdout, os.O_RDONLY),
                (folder.stderr, os.O_RDONLY),
            ):
                descriptors.append(os.open(path, access | os.O_NONBLOCK))
                undo.callback(os.close, descriptors[-1])
            undo.pop_all()
        writing, reading, self._stderr = descriptors
        self.pipe: BytePipe = DescriptorPipe(reading, writing)

    def memory_bytes(self) -> int:
        if self._frozen_bytes is not None:
            return self._frozen_bytes
        with suppress(OSError, ValueError):
            return self._cgroup.memory_in_use() if self._cgroup else self._folder.sentry_resident_bytes()
        return 0

    def usage(self) -> SandboxUsage:
        now = datetime.now(UTC)
        if self._usage is None or now - self._usage.measured_at >= _USAGE_MAX_AGE:
            cpu_ms = None
            with suppress(OSError):
                cpu_ms = self._cgroup.cpu_ms() if self._cgroup else None
            self._usage = SandboxUsage(memory_mb=self.memory_bytes() // MIB, cpu_ms=cpu_ms, measured_at=now)
        return self._usage

    def reached_memory_cap(self) -> bool:
        with suppress(OSError):
            return self._cgroup is not None and self._cgroup.reached_memory_cap()
        return False

    def stderr_tail(self) -> str:
        with suppress(OSError):
            if self._removal is None:
                return os.read(self._stderr, 1 << 16)[-_STDERR_TAIL:].decode(errors="replace").strip()
        return ""

    def freeze(self) -> None:
        """Stop the Sentry with SIGSTOP.

        What an idle sandbox burns is the Sentry's clock, which `runsc pause` leaves ticking. A signal, unlike
        the cgroup freezer, needs no cgroup, and a stopped process can still be killed.
        """
        self._frozen_bytes = self.memory_bytes()
        self._folder.signal_sentry(signal.SIGSTOP)

    def thaw(self) -> None:
        self._frozen_bytes = None
        self._folder.signal_sentry(signal.SIGCONT)

    def start_cpu_burst(self) -> None:
        """Let the sandbox use every core for a moment, at the same average.

        gVisor loads a checkpoint on all cores at once, and would spend a third of that time throttled.
        """
        if self._cgroup:
            self._cgroup.set_cpu_period(self._metadata.caps, is_long=True)
            asyncio.get_running_loop().call_later(_BURST_S, self.end_cpu_burst)

    def end_cpu_burst(self) -> None:
        if self._cgroup:
            with suppress(OSError):
                self._cgroup.set_cpu_period(self._metadata.caps, is_long=False)

    def use_spare_cpu_only(self, spare_only: bool) -> None:
        if self._cgroup:
            with suppress(OSError):
                self._cgroup.use_spare_cpu_only(spare_only)

    def set_kill_on_server_exit(self, enabled: bool) -> None:
        if enabled and self._kill_on_exit is None and self.launcher and self._removal is None:
            self._kill_on_exit = KillOnExit(self.launcher.pid)
        elif not enabled and self._kill_on_exit:
            self._kill_on_exit.release()
            self._kill_on_exit = None

    async def checkpoint(self) -> Checkpoint:
        try:
            checkpoint = self._staging.create(self._metadata.origin.model_dump_json(), self.id)
            try:
                options = ["--leave-running", "--compression=none", f"--image-path={checkpoint.path}"]
                with self._memory_for_checkpoint():
                    await self._run_runsc("checkpoint", *options, self.id)
            except BaseException:
                await checkpoint.discard()
                raise
        except OSError as error:
            raise SandboxError(f"its memory could not be staged: {error.strerror}") from error
        return checkpoint

    @contextmanager
    def _memory_for_checkpoint(self) -> Iterator[None]:
        """Raise the memory cap while the sandbox writes a checkpoint.

        The host charges a file on a tmpfs to whoever writes it.
        """
        self._staging.writers.add(self.id)
        try:
            self._metadata.adjust_memory_cap(*self._staging.written_by(self.id))
            yield
        finally:
            self._staging.writers.discard(self.id)
        self._metadata.adjust_memory_cap(*self._staging.written_by(self.id))

    async def _run_runsc(self, *arguments: str) -> None:
        """Run a runsc subcommand. Raise `SandboxError` if it fails."""
        with subprocess.Popen(
            [*self._runsc, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env={"PATH": os.defpath},
            cwd="/",
            start_new_session=True,
        ) as process:
            assert process.stderr is not None
            stderr = b""
            try:
                while data := await _read(process.stderr.fileno()):
                    stderr = (stderr + data)[-_STDERR_TAIL:]
            except BaseException:
                process.kill()
                raise
        if process.returncode:
            if b"no space left" in stderr:
                raise SandboxError("there is no room to stage its memory (staging_dir)")
            raise SandboxError(f"runsc said: {stderr.decode(errors='replace').strip()[:500]}")

    async def destroy(self) -> None:
        if self._removal is None:
            self._removal = self._background.spawn(self._remove())
        await asyncio.shield(self._removal)

    async def _remove(self) -> None:
        """Close the host's descriptors and remove the sandbox. A step that fails skips no later one."""
        async with AsyncExitStack() as steps:
            # They run from the last to the first.
            steps.push_async_callback(self._reap_launcher)
            steps.push_async_callback(self._folder.remove)
            steps.callback(self._kill_launcher_if_starting)
            steps.callback(os.close, self._stderr)
            steps.callback(self.pipe.close)
            # At idle priority on a busy host, it would not get even the CPU time to die.
            steps.callback(self.use_spare_cpu_only, False)
            steps.callback(self.set_kill_on_server_exit, False)

    def _kill_launcher_if_starting(self) -> None:
        """Kill a launcher that has no Sentry yet: it may not even have written its own pid file."""
        if self.launcher and not self._folder.sentry_pid.exists():
            self.launcher.kill()

    async def _reap_launcher(self) -> None:
        if self.launcher:
            # It has ended, unless the folder's removal failed or missed it. The wait would then never end.
            self.launcher.kill()
            await asyncio.to_thread(self.launcher.wait)
