"""One sandbox that is a pod."""

import asyncio
from datetime import UTC, datetime

from interpreter.common.limits import MIB
from interpreter.common.tasks import Background
from interpreter.kernels.link.pipe import BytePipe
from interpreter.models import Limits, SandboxUsage
from interpreter.sandbox.contract import Checkpoint, SandboxError
from interpreter.sandbox.kubernetes import spec
from interpreter.sandbox.kubernetes.api import Document
from interpreter.sandbox.kubernetes.attach import AttachedPipe
from interpreter.sandbox.kubernetes.pods import Pods
from interpreter.sandbox.ownership import SANDBOX
from interpreter.sandbox.reaper import Reaper

# For when the reaper dies with the server, as it does in a container.
_EPHEMERAL_LIFETIME_S = 60
_MAX_CPU_MS = 2**53


class PodSandbox:
    """A `Sandbox` that is a pod. Its usage is its own report, which counts for no more than its cap."""

    tracing = None

    def __init__(self, pod: Document, code: bytes, pods: Pods, reaper: Reaper, lifetime_s: float) -> None:
        """Attach to a running pod. A new one is sent `code`."""
        self.id: str = pod["metadata"]["labels"][SANDBOX]
        self._name: str = pod["metadata"]["name"]
        self._pods, self._reaper, self._lifetime_s = pods, reaper, lifetime_s
        self._memory_cap = int(spec.cap(pod["spec"], "memory") or 0)
        self._usage = SandboxUsage(memory_mb=0, cpu_ms=0, measured_at=datetime.now(UTC))
        self._background = Background()
        self._removal: asyncio.Task[None] | None = None
        self.attached = AttachedPipe(pods.api, self._name, code, lifetime_s, self._note_usage)
        self.pipe: BytePipe = self.attached

    def _note_usage(self, memory_bytes: int, cpu_ms: int) -> None:
        self._usage = SandboxUsage(
            memory_mb=min(memory_bytes, self._memory_cap) // MIB,
            cpu_ms=min(cpu_ms, _MAX_CPU_MS),
            measured_at=datetime.now(UTC),
        )

    def memory_bytes(self) -> int:
        return self._usage.memory_mb * MIB

    def usage(self) -> SandboxUsage:
        return self._usage

    def reached_memory_cap(self) -> bool:
        return bool(self.attached.ending and self.attached.ending.is_out_of_memory)

    def stderr_tail(self) -> str:
        return self.attached.describe_end()

    def freeze(self) -> None:
        """Do nothing: Kubernetes cannot pause a pod."""

    def thaw(self) -> None:
        pass

    def use_spare_cpu_only(self, spare_only: bool) -> None:
        """Do nothing: a pod's share of the CPU is that of its request."""

    def set_kill_on_server_exit(self, enabled: bool) -> None:
        if self._removal is None:
            self._reaper.mark(self._name, enabled)
            shortened_s = min(self._lifetime_s, _EPHEMERAL_LIFETIME_S)
            self.attached.set_lifetime(shortened_s if enabled else self._lifetime_s)

    async def resize(self, limits: Limits) -> None:
        raise SandboxError("the kubernetes backend cannot resize a sandbox")

    async def checkpoint(self) -> Checkpoint:
        raise SandboxError("the kubernetes backend cannot save memory")

    async def destroy(self) -> None:
        if self._removal is None:
            self._removal = self._background.spawn(self._remove())
        await asyncio.shield(self._removal)

    async def _remove(self) -> None:
        self.pipe.close()
        await self._pods.remove(self.id)
        self._reaper.mark(self._name, False)
