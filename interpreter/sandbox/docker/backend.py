"""The Docker backend."""

import asyncio
import logging
import secrets
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from interpreter.common.tasks import in_thread
from interpreter.errors import SetupError
from interpreter.models import Limits
from interpreter.sandbox import guest_code
from interpreter.sandbox.base_backend import BaseBackend
from interpreter.sandbox.contract import (
    CannotRestore,
    Capabilities,
    Checkpoint,
    Image,
    Mount,
    Sandbox,
    SandboxError,
)
from interpreter.sandbox.docker import images as docker_images
from interpreter.sandbox.docker import spec
from interpreter.sandbox.docker.attach import attach
from interpreter.sandbox.docker.containers import Containers
from interpreter.sandbox.docker.engine import Engine, EngineUnreachable, NotInEngine, during_setup
from interpreter.sandbox.docker.reaper import removal_command
from interpreter.sandbox.docker.sandbox import DockerSandbox
from interpreter.sandbox.docker.volumes import StagedMounts
from interpreter.sandbox.host_tools import Progress
from interpreter.sandbox.images.library import ImageLibrary
from interpreter.sandbox.origin import Origin
from interpreter.sandbox.ownership import container_name, owner_id
from interpreter.sandbox.reaper import Reaper
from interpreter.settings import Settings

logger = logging.getLogger(__name__)
_CANNOT_RESTORE = "this server now runs on the docker backend, which restores files only"


class DockerBackend(BaseBackend):
    """A `Backend` that runs each sandbox as a container."""

    def __init__(
        self,
        settings: Settings,
        images: ImageLibrary,
        folder: Path,
        engine: Engine,
        *,
        host_caps: bool,
        host_memory_bytes: int,
    ) -> None:
        """List this data folder's containers and start the reaper. Blocking."""
        super().__init__(settings, images, folder)
        self.capabilities = Capabilities(
            host_caps=host_caps, saves_memory=False, freezes=False, mounts_folders=True, resizes=False
        )
        self._engine, self._host_memory_bytes = engine, host_memory_bytes
        self._assets_id = owner_id(settings.assets)
        self._containers = Containers(engine, owner_id(folder.parent))
        self._staged = StagedMounts(settings.volumes / f"mounts-{owner_id(folder.parent)}")
        self._reaper = Reaper(removal_command(engine.host))
        self._loading: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def host_memory_bytes(self) -> int:
        return self._host_memory_bytes

    def prepare(self, image: Image, progress: Progress) -> None:
        """Load an image into the engine, with the supervisor added. Blocking: call it in a thread."""
        engine = self._engine
        with during_setup(f"prepare the image {image.name} in Docker"):
            if docker_images.inspect(engine, _reference(image)):
                return
            # Loading takes as long as the image is large.
            root = docker_images.load_root(
                Engine(engine.host, None),
                image.digest,
                self._images.root(image.digest),
                self._assets_id,
                progress,
            )
            supervisor = self._install_supervisor(image, lambda _, argv: self._run_once(root, argv), progress)
            with self._scratch_container(root, ["never-run"], is_writable=True) as container:
                docker_images.add_supervisor(engine, container, supervisor)

    def _config(self, sandbox_id: str, docker_image: str, argv: list[str], limits: Limits) -> dict[str, Any]:
        labels = self._containers.labels(sandbox_id)
        return spec.container_config(docker_image, argv, limits, self._settings.docker_runtime, labels)

    @contextmanager
    def _scratch_container(
        self, docker_image: str, argv: list[str], *, is_writable: bool = False
    ) -> Iterator[str]:
        """Create a container for the duration of the block.

        It is confined and labelled as a sandbox is, so that the next server finds it if this one dies.
        """
        scratch_id = secrets.token_hex(8)
        config = self._config(scratch_id, docker_image, argv, Limits())
        config["HostConfig"]["ReadonlyRootfs"] = not is_writable
        self._containers.ids.add(scratch_id)
        try:
            with docker_images.scratch_container(
                self._engine, config, container_name(scratch_id)
            ) as container:
                yield container
        finally:
            self._containers.ids.discard(scratch_id)

    def _run_once(self, docker_image: str, argv: list[str]) -> bytes:
        with self._scratch_container(docker_image, argv) as container:
            return docker_images.run_to_completion(self._engine, container, self._settings.start_timeout_s)

    async def start(
        self, sandbox_id: str, image: Image, limits: Limits, mounts: Sequence[Mount] | None = None
    ) -> Sandbox:
        config = self._config(sandbox_id, _reference(image), guest_code.supervisor_argv(image), limits)
        if not mounts:
            return await self._start(sandbox_id, config, image)
        try:
            config["HostConfig"]["Mounts"] = await in_thread(self._staged.stage, sandbox_id, mounts)
            return await self._start(sandbox_id, config, image)
        except SandboxError as error:
            if "bind source path does not exist" not in str(error):
                raise
            why = "the Docker engine does not see the server's volumes_dir or shared folder at the same path"
            raise SandboxError(why) from error
        finally:
            # Not in a thread: to be cancelled there would lose a sandbox that has started.
            self._staged.release(sandbox_id)

    async def _start(self, sandbox_id: str, config: dict[str, Any], image: Image) -> Sandbox:
        self._containers.ids.add(sandbox_id)
        sandbox = None
        try:
            await self._create(container_name(sandbox_id), config, image)
            sandbox = await self._attach(sandbox_id)
            await self._engine.call(self._engine.api.start, container_name(sandbox_id))
        except BaseException as error:
            if sandbox:
                sandbox.pipe.close()
            if isinstance(error, EngineUnreachable):
                self._containers.remove_later(sandbox_id)
            else:
                await asyncio.shield(self._containers.remove(sandbox_id))
            raise
        return sandbox

    async def _create(self, name: str, config: dict[str, Any], image: Image) -> None:
        """Create a container, loading its image if need be, and check that the engine kept its caps."""
        call, api = self._engine.call, self._engine.api
        try:
            await call(api.create_container_from_config, config, name)
        except NotInEngine:
            # The image is new, or someone has pruned it.
            await self._load(image)
            await call(api.create_container_from_config, config, name)
        actual = (await call(api.inspect_container, name))["HostConfig"]
        for key in spec.CAPS if self.capabilities.host_caps else ():
            if actual[key] != (wanted := config["HostConfig"][key]):
                raise SandboxError(f"Docker set its {key} to {actual[key]} and not to {wanted}")

    async def _load(self, image: Image) -> None:
        try:
            async with self._loading[image.digest]:
                await self._engine.call(self.prepare, image, logger.info)
        except SetupError as error:
            raise SandboxError(str(error)) from error

    async def _attach(self, sandbox_id: str) -> DockerSandbox:
        descriptor = await attach(self._engine, container_name(sandbox_id), self._settings.start_timeout_s)
        return DockerSandbox(sandbox_id, descriptor, self._engine, self._containers, self._reaper)

    def sandbox_ids(self) -> list[str]:
        return list(self._containers.ids)

    async def adopt(self, sandbox_id: str) -> Sandbox:
        call, api, name = self._engine.call, self._engine.api, container_name(sandbox_id)
        if sandbox_id not in self._containers.ids:
            raise SandboxError("its container is gone")
        state = (await call(api.inspect_container, name))["State"]
        if not state["Running"]:
            raise SandboxError("it is no longer running")
        if state["Paused"]:
            await call(api.unpause, name)
        return await self._attach(sandbox_id)

    async def remove(self, sandbox_id: str) -> None:
        # A copy of a data folder names the original's containers.
        if sandbox_id in self._containers.ids:
            await self._containers.remove(sandbox_id)

    async def collect(self, origins: Collection[str], images: Collection[Image]) -> None:
        # What the runsc backend saved keeps its assets, in case the server goes back to that.
        await in_thread(self._claim_and_collect, list(map(Origin.model_validate_json, origins)), images)
        with suppress(SandboxError):
            await self._containers.sweep()
            await self._engine.call(self._unload_collected)

    def _unload_collected(self) -> None:
        """Remove from the engine the images whose assets have been collected. Blocking."""
        folders = {docker_images.SANDBOXES: self._supervisors, docker_images.ROOTS: self._images.folder}
        for repository, folder in folders.items():
            docker_images.unload(self._engine, repository, self._assets_id, unless_in=folder)

    def origin(self, image: Image, limits: Limits, *, has_mounts: bool = False) -> str:
        return _reference(image)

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


def _reference(image: Image) -> str:
    """Return Docker's name for an image with the current supervisor in it."""
    return f"{docker_images.SANDBOXES}:{guest_code.digest(image.digest)}"
