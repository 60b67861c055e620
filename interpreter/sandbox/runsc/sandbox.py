"""One sandbox that runsc runs."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from interpreter.common.limits import MIB
from interpreter.kernels.link.pipe import BytePipe, DescriptorPipe, ready
from interpreter.models import SandboxUsage
from interpreter.sandbox.contract import Checkpoint, SandboxError
from interpreter.sandbox.runsc.folder import Description, SandboxFolder
from interpreter.sandbox.runsc.lifeline import Lifeline
from interpreter.sandbox.runsc.staging import Staging

_STDERR_TAIL = 4096
_USAGE_LASTS = timedelta(seconds=1)
_BURST_S = 0.8


async def _read(descriptor: int) -> bytes:
    await ready(descriptor)
    return os.read(descriptor, _STDERR_TAIL)


class RunscSandbox:
    def __init__(
        self, folder: SandboxFolder, description: Description, runsc: Sequence[str | Path], staging: Staging
    ) -> None:
        """Opens the host's ends of the FIFOs. Raises `OSError` if no one holds the other ends."""
        self.id = folder.id
        self._folder, self._description, self._cgroup = folder, description, description.cgroup
        self._runsc, self._staging = runsc, staging
        self._removal: asyncio.Task[None] | None = None
        self._lifeline: Lifeline | None = None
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
        if self._usage is None or now - self._usage.measured_at >= _USAGE_LASTS:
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
        """What an idle sandbox burns is the Sentry's clock, which `runsc pause` leaves ticking.

        A signal, unlike the cgroup freezer, needs no cgroup, and a stopped process can still be killed.
        """
        self._frozen_bytes = self.memory_bytes()
        self._folder.signal_sentry(signal.SIGSTOP)

    def thaw(self) -> None:
        self._frozen_bytes = None
        self._folder.signal_sentry(signal.SIGCONT)

    def allow_a_burst(self) -> None:
        """gVisor loads a checkpoint on all cores at once, and would spend a third of that time throttled."""
        if self._cgroup:
            self._cgroup.set_cpu_period(self._description.caps, is_long=True)
            asyncio.get_running_loop().call_later(_BURST_S, self.end_burst)

    def end_burst(self) -> None:
        if self._cgroup:
            with suppress(OSError):
                self._cgroup.set_cpu_period(self._description.caps, is_long=False)

    def use_spare_cpu_only(self, spare_only: bool) -> None:
        if self._cgroup:
            with suppress(OSError):
                self._cgroup.use_spare_cpu_only(spare_only)

    def end_with_server(self, ends: bool) -> None:
        if ends and self._lifeline is None and self.launcher and self._removal is None:
            self._lifeline = Lifeline(self.launcher.pid)
        elif not ends and self._lifeline:
            self._lifeline.release()
            self._lifeline = None

    async def checkpoint(self) -> Checkpoint:
        try:
            checkpoint = self._staging.create(self._description.origin.model_dump_json(), self.id)
            try:
                options = ["--leave-running", "--compression=none", f"--image-path={checkpoint.path}"]
                with self._room_for_a_copy():
                    await self._run("checkpoint", *options, self.id)
            except BaseException:
                await checkpoint.discard()
                raise
        except OSError as error:
            raise SandboxError(f"its memory could not be staged: {error.strerror}") from error
        return checkpoint

    @contextmanager
    def _room_for_a_copy(self) -> Iterator[None]:
        """The host charges a file on a tmpfs to whoever writes it."""
        self._staging.writers.add(self.id)
        try:
            self._description.lend_memory(*self._staging.written_by(self.id))
            yield
        finally:
            self._staging.writers.discard(self.id)
        self._description.lend_memory(*self._staging.written_by(self.id))

    async def _run(self, *arguments: str) -> None:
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
            said = b""
            try:
                while data := await _read(process.stderr.fileno()):
                    said = (said + data)[-_STDERR_TAIL:]
            except BaseException:
                process.kill()
                raise
        if process.returncode:
            if b"no space left" in said:
                raise SandboxError("there is no room to stage its memory (staging_dir)")
            raise SandboxError(f"runsc said: {said.decode(errors='replace').strip()[:500]}")

    async def destroy(self) -> None:
        if self._removal is None:
            self._removal = asyncio.create_task(self._remove())
        await asyncio.shield(self._removal)

    async def _remove(self) -> None:
        self.end_with_server(False)
        # On a busy host it would not get even the time to die.
        self.use_spare_cpu_only(False)
        self.pipe.close()
        os.close(self._stderr)
        if self.launcher and not self._folder.sentry_pid.exists():
            # It may be too young even to have noted its id.
            self.launcher.kill()
        await self._folder.remove()
        if self.launcher:
            await asyncio.to_thread(self.launcher.wait)
