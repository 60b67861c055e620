"""Runs sandboxes with runsc."""

import errno
import json
import os
import subprocess
from collections.abc import Collection
from contextlib import AsyncExitStack, ExitStack, suppress
from pathlib import Path

from interpreter.models import Limits
from interpreter.sandbox import assets
from interpreter.sandbox.contract import (
    CannotRestore,
    Capabilities,
    Checkpoint,
    HostDiskFull,
    Image,
    Sandbox,
    SandboxError,
)
from interpreter.sandbox.images.library import ImageLibrary
from interpreter.sandbox.runsc.binary import Runsc
from interpreter.sandbox.runsc.cgroups import CapsUnavailable, Cgroup, HostCaps
from interpreter.sandbox.runsc.folder import Description, SandboxFolder
from interpreter.sandbox.runsc.origin import Origin, this_cpu
from interpreter.sandbox.runsc.sandbox import RunscSandbox
from interpreter.sandbox.runsc.spec import oci_spec, with_paths
from interpreter.sandbox.runsc.staging import Staging
from interpreter.settings import Settings
from interpreter.tasks import in_thread

# The cgroups are ours rather than runsc's, which could not manage them for a plain user.
_FLAGS = [
    "--platform=systrap",
    "--network=none",
    "--ignore-cgroups",
    "--overlay2=none",
    "--file-access-mounts=exclusive",
]
# Notes its own id and joins the cgroups before runsc starts, so that no process is ever outside them.
_LAUNCH = 'echo $$ > "$1"; shift; while [ "$1" != -- ]; do echo 0 > "$1"; shift; done; shift; exec "$@"'


class RunscBackend:
    def __init__(
        self,
        settings: Settings,
        runsc: Runsc,
        images: ImageLibrary,
        guest_folder: Path,
        folder: Path,
        cgroup: Cgroup | None,
    ) -> None:
        """`runsc` and `guest_folder` are among the assets, in folders named by digest."""
        self.runsc = runsc
        self._settings, self._assets = settings, settings.assets
        self._images = images
        self._guest_folder = guest_folder
        self._folder = folder
        self._cgroup = cgroup
        self.capabilities = Capabilities(host_caps=cgroup is not None)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._staging = Staging(settings.staging_dir, folder, self._take_back_memory)

    def find_image(self, name: str) -> Image | None:
        return self._images.find(name)

    def has_image(self, image: Image) -> bool:
        return self._images.root(image.digest).exists()

    def image_names(self) -> list[str]:
        return self._images.names()

    def kernel_logos(self, image: Image, kernelspec: str) -> dict[str, bytes]:
        return self._images.kernel_logos(image.digest, kernelspec)

    def host_memory_bytes(self) -> int:
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return min(installed, (self._cgroup and self._cgroup.memory_ceiling()) or installed)

    def _origin(self, image: Image, limits: Limits) -> Origin:
        return Origin(
            runsc=self.runsc.path.parent.name,
            image=image.digest,
            supervisor=self._guest_folder.name,
            flags=_FLAGS,
            spec=oci_spec(limits),
            cpu=this_cpu(),
        )

    def origin(self, image: Image, limits: Limits) -> str:
        return self._origin(image, limits).model_dump_json()

    def _runsc_of(self, origin: Origin) -> Path:
        return self.runsc.path.parent.with_name(origin.runsc) / self.runsc.path.name

    def _may_use(self, origin: Origin) -> bool:
        return not self._settings.retire_old_runsc or self._runsc_of(origin) == self.runsc.path

    def _command(self, folder: SandboxFolder, origin: Origin) -> list[str | Path]:
        as_root = [] if os.geteuid() == 0 else ["unshare", "--user", "--map-root-user", "--mount"]
        return [*as_root, self._runsc_of(origin), f"--root={folder.runsc_state}", *origin.flags]

    async def start(self, sandbox_id: str, image: Image, limits: Limits) -> Sandbox:
        return await self._create(sandbox_id, self._origin(image, limits), limits, ["run"])

    async def restore(self, sandbox_id: str, checkpoint: Checkpoint, limits: Limits) -> Sandbox:
        origin = Origin.model_validate_json(checkpoint.origin)
        if not self._may_use(origin):
            raise CannotRestore("the version of gVisor that saved it has been retired")
        for what, path in (
            ("version of gVisor", self._runsc_of(origin)),
            ("image", self._images.root(origin.image)),
            ("supervisor", self._guest_folder.with_name(origin.supervisor)),
        ):
            if not path.exists():
                raise CannotRestore(f"the {what} that it was saved with is gone")
        verb = ["restore", f"--image-path={self._staging.folder / checkpoint.id}"]
        return await self._create(sandbox_id, origin, limits, verb)

    async def _create(self, sandbox_id: str, origin: Origin, limits: Limits, verb: list[str]) -> Sandbox:
        folder = SandboxFolder(self._folder / sandbox_id)
        cgroup = self._cgroup.child(f"cellblock-{sandbox_id}") if self._cgroup else None
        description = Description(cgroup=cgroup, caps=HostCaps.around(limits), origin=origin)
        guest_folder = self._guest_folder.with_name(origin.supervisor)
        runsc = self._command(folder, origin)
        try:
            async with AsyncExitStack() as undo:
                folder.path.mkdir(mode=0o700)
                undo.push_async_callback(folder.remove)
                folder.description_file.write_text(description.model_dump_json())
                spec = with_paths(origin.spec, self._images.root(origin.image), guest_folder)
                (folder.path / "config.json").write_text(json.dumps(spec))
                if cgroup:
                    cgroup.create(description.caps)
                with ExitStack() as inner_ends:
                    stdio = [_fifo(path, inner_ends) for path in (folder.stdin, folder.stdout, folder.stderr)]
                    sandbox = RunscSandbox(folder, description, runsc, self._staging)
                    undo.push_async_callback(sandbox.destroy)
                    sandbox.allow_a_burst()
                    sandbox.launcher = _launch(folder, cgroup, [*runsc, *verb], stdio)
                undo.pop_all()
        except (OSError, CapsUnavailable) as error:
            is_disk_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
            raise (HostDiskFull if is_disk_full else SandboxError)(str(error)) from error
        return sandbox

    def stage(self, origin: str) -> Checkpoint:
        return self._staging.create(origin)

    def staged(self, checkpoint_id: str) -> Checkpoint | None:
        return self._staging.find(checkpoint_id)

    async def clear_staging(self, keep: Collection[str] = ()) -> None:
        await self._staging.clear(keep)

    def _take_back_memory(self, sandbox_id: str) -> None:
        if description := SandboxFolder(self._folder / sandbox_id).describe():
            # The sandbox may be on its way out.
            with suppress(OSError):
                description.lend_memory(*self._staging.written_by(sandbox_id))

    async def collect(self, origins: Collection[str], images: Collection[Image]) -> None:
        def claim_and_collect() -> None:
            saved = list(map(Origin.model_validate_json, origins))
            descriptions = (SandboxFolder(self._folder / name).describe() for name in self.existing())
            needed = [*filter(self._may_use, saved), *(found.origin for found in descriptions if found)]
            digests = {self.runsc.path.parent.name, self._guest_folder.name}
            digests.update(image.digest for image in images)
            digests.update(digest for o in needed for digest in (o.runsc, o.image, o.supervisor))
            assets.claim(self._assets, self._folder, digests)
            assets.collect(self._assets, self._settings.collect_after_s)

        await in_thread(claim_and_collect)

    def existing(self) -> list[str]:
        return [path.name for path in self._folder.iterdir()]

    async def adopt(self, sandbox_id: str) -> Sandbox:
        folder = SandboxFolder(self._folder / sandbox_id)
        if (description := folder.describe()) is None:
            raise SandboxError("its description is missing or unreadable")
        try:
            sandbox = RunscSandbox(
                folder, description, self._command(folder, description.origin), self._staging
            )
        except OSError as error:
            raise SandboxError("it is no longer running") from error
        sandbox.thaw()
        sandbox.end_burst()
        return sandbox

    async def remove(self, sandbox_id: str) -> None:
        await SandboxFolder(self._folder / sandbox_id).remove()


def _launch(
    folder: SandboxFolder, cgroup: Cgroup | None, runsc: list[str | Path], stdio: list[int]
) -> subprocess.Popen[bytes]:
    argv: list[str | Path] = ["/bin/sh", "-ec", _LAUNCH, "sh", folder.launcher_pid]
    argv += [*(cgroup.entrances() if cgroup else []), "--"]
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
    """The sandbox holds each FIFO open both ways, so it sees no end and no error while there is no server."""
    os.mkfifo(path, 0o600)
    descriptor = os.open(path, os.O_RDWR)
    closing.callback(os.close, descriptor)
    return descriptor
