"""One sandbox that runsc runs."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from interpreter.common.tasks import Background
from interpreter.kernels.link.pipe import BytePipe, ready
from interpreter.models import Limits, SandboxUsage
from interpreter.sandbox.confinement import HostCaps
from interpreter.sandbox.contract import Checkpoint, SandboxError
from interpreter.sandbox.runsc import pidfd, volumes
from interpreter.sandbox.runsc.folder import SandboxFolder, SandboxMetadata
from interpreter.sandbox.runsc.kill_on_exit import KillOnExit
from interpreter.sandbox.runsc.memory_caps import MemoryCaps
from interpreter.sandbox.runsc.meter import Meter, MeteredPipe
from interpreter.sandbox.runsc.reaper import Reaper
from interpreter.sandbox.runsc.spec import root_layer_mb
from interpreter.sandbox.runsc.staging import Staging
from interpreter.sandbox.runsc.threads import in_host_thread
from interpreter.sandbox.runsc.trace.client import RunscTracing

_STDERR_TAIL = 4096
_BURST_S = 0.8


@dataclass(frozen=True)
class CheckpointServices:
    """What a backend's sandboxes share in order to write checkpoints."""

    staging: Staging
    memory_caps: MemoryCaps
    reaper: Reaper


async def _read(descriptor: int) -> bytes:
    await ready(descriptor)
    return os.read(descriptor, _STDERR_TAIL)


class RunscSandbox:
    """A `Sandbox` that runsc runs, reached through the FIFOs in its folder."""

    def __init__(
        self,
        folder: SandboxFolder,
        metadata: SandboxMetadata,
        runsc: Sequence[str | Path],
        services: CheckpointServices,
    ) -> None:
        """Open the host's ends of the FIFOs. Raise `OSError` if no one holds the other ends.

        Blocking: call it in a thread, and then `watch` on the event loop.
        """
        self.id = folder.id
        self._folder, self._metadata, self._cgroup = folder, metadata, metadata.cgroup
        self._runsc, self._services = runsc, services
        self._background = Background()
        self._watchers: list[asyncio.Task[None]] = []
        self._removal: asyncio.Task[None] | None = None
        self._kill_on_exit: KillOnExit | None = None
        self._sentry: int | None = None
        self._descriptors = ExitStack()
        self._priority_changes = asyncio.Lock()
        self.meter = Meter(folder, metadata.cgroup, partial(services.memory_caps.retry, self.id))
        self.launcher: subprocess.Popen[bytes] | None = None
        self.tracing = RunscTracing(folder, metadata.cgroup, self._run_runsc)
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
        self._descriptors.callback(os.close, self._stderr)
        self._pipe = MeteredPipe(reading, writing, self.meter, on_close=self._stop_watching)
        self.pipe: BytePipe = self._pipe

    def watch(self) -> None:
        """Start the tasks that look after the sandbox until its pipe is closed."""
        self._watchers = [
            self._background.repeat("meter", self.meter.refresh_when_due, every_s=0),
            self._background.spawn(self._find_sentry()),
            self._background.spawn(self._end_cpu_burst_later()),
        ]

    async def _find_sentry(self) -> None:
        """Open the Sentry's pidfd once it runs, so that freezing and thawing cannot block."""

        def open_pidfd() -> None:
            self._sentry = self._descriptors.enter_context(self._folder.open_pidfd(self._folder.sentry_pid))

        await self._pipe.has_answered.wait()
        await in_host_thread(open_pidfd)

    def memory_bytes(self) -> int:
        return 0 if self._removal and self._removal.done() else self.meter.memory_bytes

    def usage(self) -> SandboxUsage:
        return self.meter.usage

    def reached_memory_cap(self) -> bool:
        return self.meter.reached_memory_cap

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
        self._signal_sentry(signal.SIGSTOP)
        self.meter.set_frozen(True)

    def thaw(self) -> None:
        self._signal_sentry(signal.SIGCONT)
        self.meter.set_frozen(False)

    def _signal_sentry(self, number: int) -> None:
        if self._removal:
            return
        if self._sentry is None:
            self._folder.signal_sentry(number)
            return
        with suppress(ProcessLookupError):
            pidfd.send_signal(self._sentry, number)

    def start_cpu_burst(self) -> None:
        """Let the sandbox use every core for a moment, at the same average. Blocking.

        gVisor saves and loads a checkpoint on all cores at once, and would be throttled for much of that.
        """
        if self._cgroup:
            self._cgroup.set_cpu_period(self._metadata.caps, is_long=True)

    async def _end_cpu_burst_later(self) -> None:
        await asyncio.sleep(_BURST_S)
        await self._end_cpu_burst()

    async def _end_cpu_burst(self) -> None:
        if self._cgroup:
            with suppress(OSError):
                await in_host_thread(partial(self._cgroup.set_cpu_period, self._metadata.caps, is_long=False))

    def use_spare_cpu_only(self, spare_only: bool) -> None:
        if self._removal is None:
            self._background.spawn(self._set_priority(spare_only))

    async def _set_priority(self, spare_only: bool) -> None:
        # The lock keeps the changes in order.
        async with self._priority_changes:
            if self._cgroup:
                with suppress(OSError):
                    await in_host_thread(self._cgroup.use_spare_cpu_only, spare_only)

    def set_kill_on_server_exit(self, enabled: bool) -> None:
        if enabled and self._kill_on_exit is None and self.launcher and self._removal is None:
            self._kill_on_exit = KillOnExit(self.launcher.pid)
        elif not enabled and self._kill_on_exit:
            self._kill_on_exit.release()
            self._kill_on_exit = None

    async def resize(self, limits: Limits) -> None:
        def set_caps() -> None:
            self._folder.write_metadata(self._metadata)
            if self._cgroup:
                self._cgroup.set_cpu_period(self._metadata.caps, is_long=False)
                self._services.memory_caps.apply(self.id)

        if (
            caps := HostCaps.from_limits(limits, root_layer_mb(self._metadata.origin.spec))
        ) != self._metadata.caps:
            self._metadata = self._metadata.model_copy(update={"caps": caps})
            try:
                await in_host_thread(set_caps)
            except OSError as error:
                raise SandboxError(f"the host would not change its caps: {error.strerror}") from error

    async def checkpoint(self) -> Checkpoint:
        staging, memory_caps = self._services.staging, self._services.memory_caps
        try:
            checkpoint = staging.create(self._metadata.origin.model_dump_json(), self.id)
            async with AsyncExitStack() as undo:
                undo.push_async_callback(checkpoint.discard)
                try:
                    await in_host_thread(memory_caps.begin_checkpoint, self.id)
                    await in_host_thread(self.start_cpu_burst)
                    options = ["--leave-running", "--compression=none", f"--image-path={checkpoint.path}"]
                    await self._run_runsc("checkpoint", *options, self.id)
                finally:
                    await in_host_thread(memory_caps.end_checkpoint, self.id)
                    await self._end_cpu_burst()
                undo.pop_all()
        except OSError as error:
            raise SandboxError(f"its memory could not be staged: {error.strerror}") from error
        return checkpoint

    async def _run_runsc(self, *arguments: str) -> None:
        """Run a runsc subcommand. Raise `SandboxError` if it fails."""

        def start() -> subprocess.Popen[bytes]:
            process = subprocess.Popen(
                [*self._runsc, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                env={"PATH": os.defpath},
                cwd=self._folder.path,
                start_new_session=True,
                pass_fds=[self._services.reaper.descriptor],
            )
            # Here, since a caller that is cancelled meanwhile never gets the process.
            reap.enter_context(process)
            kill.callback(process.kill)
            return process

        reap, stderr = ExitStack(), b""
        try:
            with ExitStack() as kill:
                process = await in_host_thread(start)
                assert process.stderr is not None
                while data := await _read(process.stderr.fileno()):
                    # The cause comes first. A dump of what could not be saved may follow.
                    stderr = (stderr + data)[: 2 * _STDERR_TAIL]
                kill.pop_all()
        finally:
            await in_host_thread(reap.close)
        if process.returncode:
            if b"no space left" in stderr:
                raise SandboxError("there is no room to stage its memory (staging_dir)")
            said = stderr.decode(errors="replace").strip()
            raise SandboxError(volumes.explain_failed_checkpoint(said) or f"runsc said: {said[:500]}")

    async def destroy(self) -> None:
        if self._removal is None:
            self._removal = self._background.spawn(self._remove())
        await asyncio.shield(self._removal)

    async def _remove(self) -> None:
        """Close the host's descriptors and remove the sandbox. A step that fails skips no later one."""
        async with AsyncExitStack() as steps:
            # They run from the last to the first.
            steps.callback(self._services.memory_caps.forget, self.id)
            steps.push_async_callback(self._reap_launcher)
            steps.push_async_callback(self._folder.remove)
            steps.push_async_callback(self.tracing.stop)
            steps.push_async_callback(in_host_thread, self._kill_launcher_if_starting)
            # So that even a short run's usage is counted.
            steps.push_async_callback(self.meter.refresh)
            # At idle priority on a busy host, it would not get even the CPU time to die.
            steps.push_async_callback(self._set_priority, False)
            steps.callback(self._descriptors.close)
            steps.push_async_callback(self._wait_for_watchers)
            steps.callback(self.pipe.close)
            steps.callback(self.set_kill_on_server_exit, False)

    def close_descriptors(self) -> None:
        with self._descriptors:
            self.pipe.close()

    def _stop_watching(self) -> None:
        self.tracing.disconnect()
        for watcher in self._watchers:
            watcher.cancel()

    async def _wait_for_watchers(self) -> None:
        await asyncio.gather(*self._watchers, return_exceptions=True)

    def _kill_launcher_if_starting(self) -> None:
        """Kill a launcher that has no Sentry yet: it may not even have written its own pid file."""
        if self.launcher and not self._folder.sentry_pid.exists():
            self.launcher.kill()

    async def _reap_launcher(self) -> None:
        if self.launcher:
            # It has ended, unless the folder's removal failed or missed it. The wait would then never end.
            self.launcher.kill()
            await in_host_thread(self.launcher.wait)
