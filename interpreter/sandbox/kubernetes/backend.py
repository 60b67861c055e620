"""The Kubernetes backend."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from interpreter.models import Limits
from interpreter.sandbox import guest_code
from interpreter.sandbox.contract import (
    CannotRestore,
    Capabilities,
    Checkpoint,
    Image,
    Mount,
    Sandbox,
    SandboxError,
    Software,
)
from interpreter.sandbox.kubernetes import status
from interpreter.sandbox.kubernetes.images import ContainerImage, pin
from interpreter.sandbox.kubernetes.launcher import PodLauncher
from interpreter.settings import Settings

_CANNOT_RESTORE = "this server now runs on the kubernetes backend, which restores files only"
# The scheduler knows the nodes' room. This only bounds what one server asks of it.
_NOMINAL_MEMORY_BYTES = 80 << 30


class KubernetesBackend:
    """A `Backend` that runs each sandbox as a pod. It keeps no assets: its images are container images."""

    capabilities = Capabilities(
        host_caps=True,
        saves_memory=False,
        freezes=False,
        mounts_folders=False,
        resizes=False,
        measures_usage=False,
    )

    def __init__(self, settings: Settings, launcher: PodLauncher, images: Collection[ContainerImage]) -> None:
        self._settings, self._launcher, self._pods = settings, launcher, launcher.pods
        self.is_on_gvisor = launcher.is_on_gvisor
        self._by_name = {each.image.name: each.image for each in images}
        self._by_digest = {each.image.digest: each for each in images}

    def find_image(self, name: str) -> Image | None:
        return self._by_name.get(name)

    def has_image(self, image: Image) -> bool:
        return image.digest in self._by_digest

    def image_names(self) -> list[str]:
        return sorted(self._by_name)

    def has_project_image(self, qualified_name: str) -> bool:
        return False

    def kernel_logos(self, image: Image, kernelspec: str) -> Mapping[str, bytes]:
        return self._by_digest[image.digest].logos.get(kernelspec, {}) if self.has_image(image) else {}

    def packages(self, image: Image) -> Mapping[str, str]:
        return self._by_digest[image.digest].packages if self.has_image(image) else {}

    def software(self, image: Image) -> Software:
        return self._by_digest[image.digest].software if self.has_image(image) else Software({})

    def host_memory_bytes(self) -> int:
        return _NOMINAL_MEMORY_BYTES

    async def start(
        self, sandbox_id: str, image: Image, limits: Limits, mounts: Sequence[Mount] | None = None
    ) -> Sandbox:
        if mounts:
            raise SandboxError("the kubernetes backend cannot mount volumes")
        if not self.has_image(image):
            raise SandboxError(f"kubernetes_images has no image with the digest {image.digest[:12]}")
        program = self._by_digest[image.digest].program
        sandbox, pod = await self._launcher.start(sandbox_id, program, limits, self._settings.start_timeout_s)
        try:
            if pin(program.reference, status.image_id(pod))[1] != image.digest:
                raise SandboxError(f"{program.reference} has changed since the server started. Restart it")
        except SandboxError:
            await sandbox.destroy()
            raise
        return sandbox

    async def keep_spare(self, image: Image, limits: Limits) -> None:
        """Do nothing: a pod is never restored."""

    async def drop_spare(self) -> None:
        pass

    def pause_all_at(self, deadline: float) -> None:
        """Do nothing: Kubernetes cannot pause a pod. One that hears nothing for a lease ends itself."""

    async def resume_all(self) -> None:
        pass

    def sandbox_ids(self) -> list[str]:
        return list(self._pods.ids)

    async def adopt(self, sandbox_id: str) -> Sandbox:
        return await self._launcher.adopt(sandbox_id)

    async def remove(self, sandbox_id: str) -> None:
        # A record may name a pod of another node, or of the data folder that this one is a copy of.
        if sandbox_id in self._pods.ids:
            await self._pods.remove(sandbox_id)

    async def collect(self, origins: Collection[str], images: Collection[Image]) -> None:
        with suppress(SandboxError):
            await self._pods.sweep()

    def origin(self, image: Image, limits: Limits, *, has_mounts: bool = False) -> str:
        return guest_code.digest(image.digest)

    async def restore(
        self,
        sandbox_id: str,
        checkpoint: Checkpoint,
        limits: Limits,
        mounts: Sequence[Mount] = (),
        *,
        is_traced: bool = False,
    ) -> Sandbox:
        raise CannotRestore(_CANNOT_RESTORE)

    def stage(self, origin: str) -> Checkpoint:
        raise CannotRestore(_CANNOT_RESTORE)

    def find_staged(self, checkpoint_id: str) -> Checkpoint | None:
        return None

    async def clear_staging(self, keep: Collection[str] = ()) -> None:
        pass
