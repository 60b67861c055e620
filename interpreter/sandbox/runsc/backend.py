"""The runsc backend, which starts, restores and adopts sandboxes."""

import errno
import json
import logging
import os
import subprocess
import tempfile
from collections.abc import Collection
from contextlib import AsyncExitStack, ExitStack, suppress
from pathlib import Path

from interpreter.common.tasks import in_thread
from interpreter.errors import SetupError
from interpreter.models import Limits
from interpreter.sandbox import guest_code
from interpreter.sandbox.base_backend import BaseBackend
from interpreter.sandbox.confinement import HostCaps
from interpreter.sandbox.contract import (
    CannotRestore,
    Capabilities,
    Checkpoint,
    HostDiskFull,
    Image,
    Sandbox,
    SandboxError,
)
from interpreter.sandbox.host_tools import Progress
from interpreter.sandbox.images.library import ImageLibrary
from interpreter.sandbox.origin import Origin, this_cpu
from interpreter.sandbox.runsc.binary import Runsc
from interpreter.sandbox.runsc.cgroups import CapsUnavailable, Cgroup
from interpreter.sandbox.runsc.folder import SandboxFolder, SandboxMetadata
from interpreter.sandbox.runsc.sandbox import RunscSandbox
from interpreter.sandbox.runsc.spec import oci_spec, with_paths
from interpreter.sandbox.runsc.staging import Staging
from interpreter.settings import Settings

logger = logging.getLogger(__name__)

NEEDS_NAMESPACES = (
    "runsc needs to make user and mount namespaces. Where a plain user may not (by default on Ubuntu 24.04 "
    "and later), run the server as root. In a container, it needs --privileged."
)
# The cgroups are ours rather than runsc's, which could not manage them for a plain user.
_FLAGS = [
    "--platform=systrap",
    "--network=none",
    "--ignore-cgroups",
    "--overlay2=none",
    "--file-access-mounts=exclusive",
]
# Writes its own pid and joins the cgroups before runsc starts, so that no process is ever outside them.
_LAUNCH = 'echo $$ > "$1"; shift; while [ "$1" != -- ]; do echo 0 > "$1"; shift; done; shift; exec "$@"'


class RunscBackend(BaseBackend):
    """A `Backend` that runs runsc itself, with no daemon."""

    def __init__(
        self, settings: Settings, images: ImageLibrary, folder: Path, runsc: Runsc, cgroup: Cgroup | None
    ) -> None:
        """Set up the backend. `runsc` must be among the assets, in a folder named by digest."""
        super().__init__(settings, images, folder)
        self.runsc, self._cgroup = runsc, cgroup
        self.capabilities = Capabilities(host_caps=cgroup is not None, saves_memory=True, freezes=True)
        self._staging = Staging(settings.staging_dir, folder, self._lower_memory_cap)

    def prepare(self, image: Image, progress: Progress) -> None:
        """Install the supervisor for an image. Blocking: call it in a thread."""
        self._install_supervisor(image, self._run_once, progress)

    def _run_once(self, image: Image, argv: list[str]) -> bytes:
        do_arguments = ["do", f"--root={self._images.root(image.digest)}", "--cwd=/", *argv]
        deadline = ["timeout", "--signal=KILL", f"{self._settings.start_timeout_s}"]
        with (
            tempfile.TemporaryDirectory() as state,
            subprocess.Popen(
                [*deadline, *_as_root(), self.runsc.path, f"--root={state}", *_FLAGS, *do_arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={"PATH": os.defpath, "LANG": "C.UTF-8"},
            ) as process,
        ):
            assert process.stdout and process.stderr
            output = process.stdout.read(guest_code.MAX_OUTPUT)
            stderr = process.stderr.read(2000).decode(errors="replace").strip()
        if process.returncode:
            raise SetupError(f"The image's Python did not run on gVisor: {stderr}\n{NEEDS_NAMESPACES}")
        return output

    def host_memory_bytes(self) -> int:
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return min(installed, (self._cgroup and self._cgroup.memory_ceiling()) or installed)

    def _origin(self, image: Image, limits: Limits) -> Origin:
        return Origin(
            runsc=self.runsc.path.parent.name,
            image=image.digest,
            supervisor=guest_code.digest(image.digest),
            flags=_FLAGS,
            spec=oci_spec(image, limits),
            cpu=this_cpu(),
        )

    def origin(self, image: Image, limits: Limits) -> str:
        return self._origin(image, limits).model_dump_json()

    def _runsc_of(self, origin: Origin) -> Path:
        return self.runsc.path.parent.with_name(origin.runsc) / self.runsc.path.name

    def _may_use(self, origin: Origin) -> bool:
        """Return whether an origin's runsc is the current one, or an old one that is still allowed."""
        return not self._settings.retire_old_runsc or self._runsc_of(origin) == self.runsc.path

    def _command(self, folder: SandboxFolder, origin: Origin) -> list[str | Path]:
        return [*_as_root(), self._runsc_of(origin), f"--root={folder.runsc_state}", *origin.flags]

    async def start(self, sandbox_id: str, image: Image, limits: Limits) -> Sandbox:
        origin = self._origin(image, limits)
        if not (self._supervisors / origin.supervisor).exists():
            try:
                await in_thread(self.prepare, image, logger.info)
            except (SetupError, OSError) as error:
                raise SandboxError(str(error)) from error
        return await self._create(sandbox_id, origin, limits, ["run"])

    async def restore(self, sandbox_id: str, checkpoint: Checkpoint, limits: Limits) -> Sandbox:
        origin = Origin.model_validate_json(checkpoint.origin)
        if not self._may_use(origin):
            raise CannotRestore("the version of gVisor that saved it has been retired")
        for what, path in (
            ("version of gVisor", self._runsc_of(origin)),
            ("image", self._images.root(origin.image)),
            ("supervisor", self._supervisors / origin.supervisor),
        ):
            if not path.exists():
                raise CannotRestore(f"the {what} that it was saved with is gone")
        subcommand = ["restore", f"--image-path={self._staging.folder / checkpoint.id}"]
        return await self._create(sandbox_id, origin, limits, subcommand)

    async def _create(
        self, sandbox_id: str, origin: Origin, limits: Limits, subcommand: list[str]
    ) -> Sandbox:
        """Make a sandbox's folder, cgroup and FIFOs, and launch runsc. A failure undoes all of it."""
        folder = SandboxFolder(self._folder / sandbox_id)
        cgroup = self._cgroup.child(f"cellblock-{sandbox_id}") if self._cgroup else None
        metadata = SandboxMetadata(cgroup=cgroup, caps=HostCaps.from_limits(limits), origin=origin)
        guest_folder = self._supervisors / origin.supervisor
        runsc = self._command(folder, origin)
        try:
            async with AsyncExitStack() as undo:
                folder.path.mkdir(mode=0o700)
                undo.push_async_callback(folder.remove)
                folder.metadata_file.write_text(metadata.model_dump_json())
                spec = with_paths(origin.spec, self._images.root(origin.image), guest_folder)
                (folder.path / "config.json").write_text(json.dumps(spec))
                if cgroup:
                    cgroup.create(metadata.caps)
                with ExitStack() as sandbox_ends:
                    stdio = [
                        _fifo(path, sandbox_ends) for path in (folder.stdin, folder.stdout, folder.stderr)
                    ]
                    sandbox = RunscSandbox(folder, metadata, runsc, self._staging)
                    undo.push_async_callback(sandbox.destroy)
                    sandbox.start_cpu_burst()
                    sandbox.launcher = _launch(folder, cgroup, [*runsc, *subcommand], stdio)
                undo.pop_all()
        except (OSError, CapsUnavailable) as error:
            is_disk_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
            raise (HostDiskFull if is_disk_full else SandboxError)(str(error)) from error
        return sandbox

    def stage(self, origin: str) -> Checkpoint:
        return self._staging.create(origin)

    def find_staged(self, checkpoint_id: str) -> Checkpoint | None:
        return self._staging.find(checkpoint_id)

    async def clear_staging(self, keep: Collection[str] = ()) -> None:
        await self._staging.clear(keep)

    def _lower_memory_cap(self, sandbox_id: str) -> None:
        """Lower a sandbox's memory cap again, after a checkpoint that it wrote was discarded."""
        if metadata := SandboxFolder(self._folder / sandbox_id).read_metadata():
            # The sandbox may be on its way out.
            with suppress(OSError):
                metadata.adjust_memory_cap(*self._staging.written_by(sandbox_id))

    async def collect(self, origins: Collection[str], images: Collection[Image]) -> None:
        def claim_and_collect() -> None:
            saved = list(map(Origin.model_validate_json, origins))
            running = (SandboxFolder(self._folder / name).read_metadata() for name in self.sandbox_ids())
            needed = [*filter(self._may_use, saved), *(found.origin for found in running if found)]
            self._claim_and_collect(needed, images, [self.runsc.path.parent.name])

        await in_thread(claim_and_collect)

    def sandbox_ids(self) -> list[str]:
        return [path.name for path in self._folder.iterdir()]

    async def adopt(self, sandbox_id: str) -> Sandbox:
        folder = SandboxFolder(self._folder / sandbox_id)
        if (metadata := folder.read_metadata()) is None:
            raise SandboxError("its description is missing or unreadable")
        try:
            sandbox = RunscSandbox(folder, metadata, self._command(folder, metadata.origin), self._staging)
        except OSError as error:
            raise SandboxError("it is no longer running") from error
        sandbox.thaw()
        sandbox.end_cpu_burst()
        return sandbox

    async def remove(self, sandbox_id: str) -> None:
        await SandboxFolder(self._folder / sandbox_id).remove()


def _as_root() -> list[str]:
    """Return the command prefix that makes a plain user root in a user namespace."""
    return [] if os.geteuid() == 0 else ["unshare", "--user", "--map-root-user", "--mount"]


def _launch(
    folder: SandboxFolder, cgroup: Cgroup | None, runsc: list[str | Path], stdio: list[int]
) -> subprocess.Popen[bytes]:
    argv: list[str | Path] = ["/bin/sh", "-ec", _LAUNCH, "sh", folder.launcher_pid]
    argv += [*(cgroup.join_files() if cgroup else []), "--"]
    argv += [*runsc, f"--bundle={folder.path}", f"--pid-file={folder.sentry_pid}", folder.id]
    return subprocess.Popen(
        argv,
        stdin=stdio[0],
        stdout=stdio[1],
        stderr=stdio[2],
        env={"PATH": os.defpath},
        cwd="/",
        start_new_session=True,
    )


def _fifo(path: Path, closing: ExitStack) -> int:
    """Make a FIFO and open it for the sandbox, both ways.

    The sandbox then sees no end of file and no error while there is no server.
    """
    os.mkfifo(path, 0o600)
    descriptor = os.open(path, os.O_RDWR)
    closing.callback(os.close, descriptor)
    return descriptor
