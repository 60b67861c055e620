"""The runsc backend, which starts, restores and adopts sandboxes."""

import errno
import json
import logging
import os
import secrets
import signal
import subprocess
import tempfile
from collections.abc import Collection, Sequence
from contextlib import AsyncExitStack, ExitStack, suppress
from pathlib import Path

from interpreter.common.tasks import in_thread
from interpreter.errors import SetupError
from interpreter.models import Limits
from interpreter.sandbox import guest_code
from interpreter.sandbox.base_backend import BaseBackend
from interpreter.sandbox.confinement import ENVIRONMENT, HostCaps
from interpreter.sandbox.contract import (
    CannotRestore,
    Capabilities,
    Checkpoint,
    HostDiskFull,
    Image,
    Mount,
    Sandbox,
    SandboxError,
)
from interpreter.sandbox.host_tools import Progress
from interpreter.sandbox.images.library import ImageLibrary
from interpreter.sandbox.origin import Origin, this_cpu
from interpreter.sandbox.runsc import launch, spare, volumes
from interpreter.sandbox.runsc.binary import Runsc
from interpreter.sandbox.runsc.cgroups import CapsUnavailable, Cgroup
from interpreter.sandbox.runsc.folder import SandboxFolder, SandboxMetadata
from interpreter.sandbox.runsc.memory_caps import MemoryCaps
from interpreter.sandbox.runsc.reaper import Reaper
from interpreter.sandbox.runsc.sandbox import CheckpointServices, RunscSandbox
from interpreter.sandbox.runsc.spec import oci_spec, root_layer_mb, with_paths
from interpreter.sandbox.runsc.staging import Staging
from interpreter.sandbox.runsc.threads import in_host_thread
from interpreter.sandbox.runsc.watchdog import Watchdog, signal_all
from interpreter.settings import Settings

logger = logging.getLogger(__name__)

NEEDS_NAMESPACES = "runsc needs to make user and mount namespaces. In a container, it needs --privileged."


class RunscBackend(BaseBackend):
    """A `Backend` that runs runsc itself, with no daemon."""

    def __init__(
        self, settings: Settings, images: ImageLibrary, folder: Path, runsc: Runsc, cgroup: Cgroup | None
    ) -> None:
        """Set up the backend. `runsc` must be among the assets, in a folder named by digest. Blocking."""
        super().__init__(settings, images, folder)
        self.runsc, self._cgroup = runsc, cgroup
        self.capabilities = Capabilities(
            host_caps=cgroup is not None,
            saves_memory=True,
            freezes=True,
            mounts_folders=True,
            resizes=True,
            gives_root=True,
            traces=True,
        )
        self._memory_caps = MemoryCaps(folder, lambda sandbox_id: self._staging.written_by(sandbox_id))
        self._staging: Staging = Staging(settings.staging_dir, folder, self._memory_caps.lower)
        reaper = Reaper(self._staging.folder, folder.resolve())
        self._services = CheckpointServices(self._staging, self._memory_caps, reaper)
        self._watchdog: Watchdog | None = None
        self._spare: spare.Spare | None = None
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._host_memory_bytes = min(installed, (cgroup and cgroup.memory_ceiling()) or installed)

    def prepare(self, image: Image, progress: Progress) -> None:
        """Install the supervisor for an image. Blocking: call it in a thread."""
        self._install_supervisor(image, self._run_once, progress)

    def _run_once(self, image: Image, argv: list[str]) -> bytes:
        do_arguments = ["do", f"--root={self._images.root(image.digest)}", "--cwd=/", *argv]
        deadline = ["timeout", "--signal=KILL", f"{self._settings.start_timeout_s}"]
        with (
            tempfile.TemporaryDirectory() as state,
            subprocess.Popen(
                [*deadline, *launch.runsc_command(self.runsc.path, Path(state), launch.FLAGS), *do_arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={"PATH": os.defpath} | dict(entry.split("=") for entry in ENVIRONMENT),
            ) as process,
        ):
            assert process.stdout and process.stderr
            output = process.stdout.read(guest_code.MAX_OUTPUT)
            stderr = process.stderr.read(2000).decode(errors="replace").strip()
        if process.returncode:
            raise SetupError(f"The image's Python did not run on gVisor: {stderr}\n{NEEDS_NAMESPACES}")
        return output

    def host_memory_bytes(self) -> int:
        return self._host_memory_bytes

    def _origin(self, image: Image, limits: Limits, *, has_mounts: bool) -> Origin:
        spec = oci_spec(image, limits)
        return Origin(
            runsc=self.runsc.path.parent.name,
            image=image.digest,
            supervisor=guest_code.digest(image.digest),
            flags=volumes.FLAGS if has_mounts else launch.FLAGS,
            spec=volumes.add_to_spec(spec) if has_mounts else spec,
            shown_memory_mb=limits.memory_mb,
            cpu=this_cpu(),
        )

    def origin(self, image: Image, limits: Limits, *, has_mounts: bool = False) -> str:
        return self._origin(image, limits, has_mounts=has_mounts).model_dump_json()

    def _runsc_of(self, origin: Origin) -> Path:
        return self.runsc.path.parent.with_name(origin.runsc) / self.runsc.path.name

    def _may_use(self, origin: Origin) -> bool:
        """Return whether an origin's runsc is the current one, or an old one that is still allowed."""
        return not self._settings.retire_old_runsc or self._runsc_of(origin) == self.runsc.path

    def _command(self, folder: SandboxFolder, origin: Origin) -> list[str | Path]:
        return launch.runsc_command(self._runsc_of(origin), folder.runsc_state, origin.flags)

    async def start(
        self, sandbox_id: str, image: Image, limits: Limits, mounts: Sequence[Mount] | None = None
    ) -> Sandbox:
        origin = self._origin(image, limits, has_mounts=mounts is not None)
        if not (self._supervisors / origin.supervisor).exists():
            try:
                await in_thread(self.prepare, image, logger.info)
            except (SetupError, OSError) as error:
                raise SandboxError(str(error)) from error
        metadata = self._metadata(sandbox_id, origin, limits, mounts or ())
        sandbox = await self._create(sandbox_id, metadata, limits, mounts or (), ["run"])
        sandbox.watch()
        return sandbox

    async def restore(
        self,
        sandbox_id: str,
        checkpoint: Checkpoint,
        limits: Limits,
        mounts: Sequence[Mount] = (),
        *,
        is_traced: bool = False,
    ) -> Sandbox:
        origin = Origin.model_validate_json(checkpoint.origin)
        if origin.shown_memory_mb is not None:
            origin.shown_memory_mb = limits.memory_mb
        if not self._may_use(origin):
            raise CannotRestore("the version of gVisor that saved it has been retired")
        for what, path in (
            ("version of gVisor", self._runsc_of(origin)),
            ("image", self._images.root(origin.image)),
            ("supervisor", self._supervisors / origin.supervisor),
        ):
            if not path.exists():
                raise CannotRestore(f"the {what} that it was saved with is gone")
        metadata = self._metadata(sandbox_id, origin, limits, mounts)
        path = self._staging.folder / checkpoint.id
        if is_traced or mounts or (sandbox := await self._restore_in_spare(metadata, path)) is None:
            subcommand = ["restore", f"--image-path={path}"]
            sandbox = await self._create(
                sandbox_id, metadata, limits, mounts, subcommand, is_traced=is_traced
            )
        sandbox.watch()
        return sandbox

    async def keep_spare(self, image: Image, limits: Limits) -> None:
        folder = SandboxFolder(self._folder / secrets.token_hex(8))
        metadata = self._metadata(folder.id, self._origin(image, limits, has_mounts=False), limits, ())
        if self._spare and self._spare.fits(metadata):
            return
        await self.drop_spare()
        subcommand = ["restore", f"--image-path={folder.checkpoint_link}"]
        sandbox = await self._create(folder.id, metadata, limits, (), subcommand, is_spare=True)
        sandbox.set_kill_on_server_exit(True)
        self._spare = spare.Spare(sandbox, folder, metadata)

    async def drop_spare(self) -> None:
        if dropped := self._spare:
            self._spare = None
            await dropped.sandbox.destroy()

    async def _restore_in_spare(self, wanted: SandboxMetadata, checkpoint: Path) -> RunscSandbox | None:
        """Return the spare, restoring a checkpoint, or None if there is none that can."""
        if (taken := self._spare) is None or not taken.fits(wanted):
            return None
        self._spare = None
        with suppress(OSError):
            async with AsyncExitStack() as undo:
                undo.push_async_callback(taken.sandbox.destroy)
                await in_host_thread(taken.release, checkpoint)
                undo.pop_all()
            taken.sandbox.set_kill_on_server_exit(False)
            return taken.sandbox
        return None

    def _metadata(
        self, sandbox_id: str, origin: Origin, limits: Limits, mounts: Sequence[Mount]
    ) -> SandboxMetadata:
        cgroup = self._cgroup.child(f"cellblock-{sandbox_id}") if self._cgroup else None
        caps = HostCaps.from_limits(limits, volumes.scratch_mb(mounts, limits) + root_layer_mb(origin.spec))
        return SandboxMetadata(cgroup=cgroup, caps=caps, origin=origin)

    async def _create(
        self,
        sandbox_id: str,
        metadata: SandboxMetadata,
        limits: Limits,
        mounts: Sequence[Mount],
        subcommand: list[str],
        *,
        is_traced: bool = False,
        is_spare: bool = False,
    ) -> RunscSandbox:
        """Make a sandbox's folder, cgroup and FIFOs, and launch runsc. A failure undoes all of it."""
        folder = SandboxFolder(self._folder / sandbox_id)
        try:
            async with AsyncExitStack() as undo:
                sandbox = await in_host_thread(
                    self._launch, folder, metadata, mounts, limits, subcommand, is_traced, is_spare, undo
                )
                undo.pop_all()
        except (OSError, CapsUnavailable) as error:
            is_disk_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
            raise (HostDiskFull if is_disk_full else SandboxError)(str(error)) from error
        return sandbox

    def _launch(
        self,
        folder: SandboxFolder,
        metadata: SandboxMetadata,
        mounts: Sequence[Mount],
        limits: Limits,
        subcommand: list[str],
        is_traced: bool,
        is_spare: bool,
        undo: AsyncExitStack,
    ) -> RunscSandbox:
        """Do the steps of `_create`, adding to `undo` what takes each back. Blocking."""
        origin, cgroup = metadata.origin, metadata.cgroup
        runsc = self._command(folder, origin)
        folder.path.mkdir(mode=0o700)
        undo.push_async_callback(folder.remove)
        folder.write_metadata(metadata)
        spec = with_paths(origin.spec, self._images.root(origin.image), self._supervisors / origin.supervisor)
        wrapper = launch.showing_memory(folder, origin.shown_memory_mb)
        if volumes.is_in_spec(spec):
            spec = volumes.with_path(spec, folder)
            wrapper += volumes.mounting(folder, mounts, limits)
        if is_spare:
            spec = spare.with_hook(spec, folder)
        (folder.path / "config.json").write_text(json.dumps(spec))
        if cgroup:
            cgroup.create(metadata.caps)
        command = launch.runsc_command(self._runsc_of(origin), folder.runsc_state, origin.flags, wrapper)
        with ExitStack() as sandbox_ends:
            stdio = launch.make_fifos(folder, sandbox_ends)
            sandbox = RunscSandbox(folder, metadata, runsc, self._services)
            undo.push_async_callback(sandbox.destroy)
            sandbox.start_cpu_burst()
            command += [sandbox.tracing.prepare_launch()] if is_traced else []
            cwd = folder.path if is_traced else Path("/")
            sandbox.launcher = launch.launch(folder, cgroup, [*command, *subcommand], stdio, cwd)
        return sandbox

    def stage(self, origin: str) -> Checkpoint:
        return self._staging.create(origin)

    def find_staged(self, checkpoint_id: str) -> Checkpoint | None:
        return self._staging.find(checkpoint_id)

    async def clear_staging(self, keep: Collection[str] = ()) -> None:
        def clear_and_lower_caps() -> None:
            self._staging.clear(keep)
            # A dead server's reaper removes checkpoints, but leaves the room that was made for them.
            for sandbox_id in self.sandbox_ids():
                self._memory_caps.lower(sandbox_id)

        await in_thread(clear_and_lower_caps)

    async def collect(self, origins: Collection[str], images: Collection[Image]) -> None:
        def claim_and_collect() -> None:
            saved = list(map(Origin.model_validate_json, origins))
            running = (SandboxFolder(self._folder / name).read_metadata() for name in self.sandbox_ids())
            needed = [*filter(self._may_use, saved), *(found.origin for found in running if found)]
            self._claim_and_collect(needed, images, [self.runsc.path.parent.name])

        await in_thread(claim_and_collect)

    def pause_all_at(self, deadline: float) -> None:
        self._watchdog = self._watchdog or Watchdog(self._folder)
        self._watchdog.set_deadline(deadline)

    async def resume_all(self) -> None:
        await in_thread(signal_all, self._folder, signal.SIGCONT)

    def sandbox_ids(self) -> list[str]:
        spare_folder = self._spare.folder.path if self._spare else None
        return [path.name for path in self._folder.iterdir() if path != spare_folder]

    async def adopt(self, sandbox_id: str) -> Sandbox:
        with ExitStack() as undo:
            sandbox = await in_host_thread(self._reconnect, SandboxFolder(self._folder / sandbox_id), undo)
            undo.pop_all()
        sandbox.watch()
        return sandbox

    def _reconnect(self, folder: SandboxFolder, undo: ExitStack) -> RunscSandbox:
        """Open a running sandbox's FIFOs, thaw it, and take a first sample. Blocking."""
        if (metadata := folder.read_metadata()) is None:
            raise SandboxError("its description is missing or unreadable")
        try:
            sandbox = RunscSandbox(folder, metadata, self._command(folder, metadata.origin), self._services)
        except OSError as error:
            raise SandboxError("it is no longer running") from error
        undo.callback(sandbox.close_descriptors)
        folder.signal_sentry(signal.SIGCONT)
        sandbox.meter.sample()
        return sandbox

    async def remove(self, sandbox_id: str) -> None:
        await SandboxFolder(self._folder / sandbox_id).remove()
