"""Starting pods under the operator's RuntimeClass, and attaching to them."""

import asyncio

from interpreter.models import Limits
from interpreter.sandbox.contract import SandboxError
from interpreter.sandbox.kubernetes import spec, status
from interpreter.sandbox.kubernetes.api import Document
from interpreter.sandbox.kubernetes.pods import Pods
from interpreter.sandbox.kubernetes.reaper import removal_command
from interpreter.sandbox.kubernetes.sandbox import PodSandbox
from interpreter.sandbox.ownership import FORMAT, FORMAT_VERSION
from interpreter.sandbox.reaper import Reaper
from interpreter.settings import Settings


class PodLauncher:
    """The maker of `PodSandbox` handles, on new pods and on running ones."""

    def __init__(self, settings: Settings, pods: Pods, *, is_on_gvisor: bool) -> None:
        """Start the reaper. Blocking."""
        self._settings, self.pods, self.is_on_gvisor = settings, pods, is_on_gvisor
        self._reaper = Reaper(removal_command(pods.api.access))
        self._lifetime_s = settings.kubernetes_orphan_timeout_s
        if settings.cluster_database_url:
            # A node that stands still cannot stop its pods, and another takes over when its lease ends.
            self._lifetime_s = min(self._lifetime_s, settings.lease_s)

    async def start(
        self, sandbox_id: str, program: spec.Program, limits: Limits, within_s: float
    ) -> tuple[PodSandbox, Document]:
        """Start a pod, and return it once it has confined itself. If that fails, nothing is left."""
        try:
            pod_spec = spec.pod_spec(self._settings, program, limits, is_on_gvisor=self.is_on_gvisor)
            pod = await self.pods.run(sandbox_id, pod_spec, within_s)
            return await self._attach(pod, program.code, self._settings.start_timeout_s), pod
        except BaseException:
            await asyncio.shield(self.pods.remove(sandbox_id))
            raise

    async def adopt(self, sandbox_id: str) -> PodSandbox:
        pod = await self.pods.find(sandbox_id, self._settings.unresponsive_s)
        if (version := pod["metadata"]["labels"].get(FORMAT)) != FORMAT_VERSION:
            raise SandboxError(f"its pod has the format {version}, and this server knows {FORMAT_VERSION}")
        if ending := status.ending(pod):
            raise SandboxError(ending.cause)
        return await self._attach(pod, b"", self._settings.unresponsive_s)

    async def _attach(self, pod: Document, code: bytes, within_s: float) -> PodSandbox:
        sandbox = PodSandbox(pod, code, self.pods, self._reaper, self._lifetime_s)
        try:
            await sandbox.attached.wait_for_answer(within_s)
        except BaseException:
            sandbox.pipe.close()
            raise
        return sandbox
