"""Runs sandboxes with runsc."""

import asyncio
import errno
import json
import os
import subprocess
from contextlib import AsyncExitStack, ExitStack, suppress
from pathlib import Path

from interpreter.kernels.link.pipe import BytePipe, DescriptorPipe
from interpreter.models import Limits
from interpreter.sandbox.contract import Capabilities, HostDiskFull, Image, Sandbox, SandboxError
from interpreter.sandbox.images.library import ImageLibrary
from interpreter.sandbox.runsc.binary import Runsc
from interpreter.sandbox.runsc.cgroups import CapsUnavailable, Cgroup, HostCaps
from interpreter.sandbox.runsc.folder import Description, SandboxFolder
from interpreter.sandbox.runsc.spec import oci_spec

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
_STDERR_TAIL = 4096


class RunscSandbox:
    def __init__(self, folder: SandboxFolder, cgroup: Cgroup | None) -> None:
        """Opens the host's ends of the FIFOs. Raises `OSError` if no one holds the other ends."""
        self.id = folder.id
        self._folder, self._cgroup = folder, cgroup
        self._removal: asyncio.Task[None] | None = None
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
        with suppress(OSError, ValueError):
            return self._cgroup.memory_in_use() if self._cgroup else self._folder.sentry_resident_bytes()
        return 0

    def reached_memory_cap(self) -> bool:
        with suppress(OSError):
            return self._cgroup is not None and self._cgroup.reached_memory_cap()
        return False

    def obituary(self) -> str:
        with suppress(OSError):
            if self._removal is None:
                return os.read(self._stderr, 1 << 16)[-_STDERR_TAIL:].decode(errors="replace").strip()
        return ""

    async def destroy(self) -> None:
        if self._removal is None:
            self._removal = asyncio.create_task(self._remove())
        await asyncio.shield(self._removal)

    async def _remove(self) -> None:
        self.pipe.close()
        os.close(self._stderr)
        if self.launcher and not self._folder.sentry_pid.exists():
            # It may be too young even to have noted its id.
            self.launcher.kill()
        await self._folder.remove()
        if self.launcher:
            await asyncio.to_thread(self.launcher.wait)


class RunscBackend:
    def __init__(
        self, runsc: Runsc, images: ImageLibrary, guest_folder: Path, folder: Path, cgroup: Cgroup | None
    ) -> None:
        self.runsc = runsc
        self._images = images
        self._guest_folder = guest_folder
        self._folder = folder
        self._cgroup = cgroup
        self.capabilities = Capabilities(host_caps=cgroup is not None)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def find_image(self, name: str) -> Image | None:
        return self._images.find(name)

    def image_names(self) -> list[str]:
        return self._images.names()

    def kernel_logos(self, image: Image, kernelspec: str) -> dict[str, bytes]:
        return self._images.kernel_logos(image.digest, kernelspec)

    def host_memory_bytes(self) -> int:
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return min(installed, (self._cgroup and self._cgroup.memory_ceiling()) or installed)

    async def start(self, sandbox_id: str, image: Image, limits: Limits) -> Sandbox:
        folder = SandboxFolder(self._folder / sandbox_id)
        cgroup = self._cgroup.child(f"cellblock-{sandbox_id}") if self._cgroup else None
        try:
            async with AsyncExitStack() as undo:
                folder.path.mkdir(mode=0o700)
                undo.push_async_callback(folder.remove)
                folder.description_file.write_text(Description(cgroup=cgroup).model_dump_json())
                spec = oci_spec(self._images.root(image.digest), self._guest_folder, limits)
                (folder.path / "config.json").write_text(json.dumps(spec))
                if cgroup:
                    cgroup.create(HostCaps.around(limits))
                with ExitStack() as inner_ends:
                    stdio = [_fifo(path, inner_ends) for path in (folder.stdin, folder.stdout, folder.stderr)]
                    sandbox = RunscSandbox(folder, cgroup)
                    undo.push_async_callback(sandbox.destroy)
                    sandbox.launcher = self._launch(folder, cgroup, stdio)
                undo.pop_all()
        except (OSError, CapsUnavailable) as error:
            is_disk_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
            raise (HostDiskFull if is_disk_full else SandboxError)(str(error)) from error
        return sandbox

    def _launch(
        self, folder: SandboxFolder, cgroup: Cgroup | None, stdio: list[int]
    ) -> subprocess.Popen[bytes]:
        argv: list[str | Path] = ["/bin/sh", "-ec", _LAUNCH, "sh", folder.launcher_pid]
        argv += [*(cgroup.entrances() if cgroup else []), "--"]
        if os.geteuid() != 0:
            argv += ["unshare", "--user", "--map-root-user", "--mount"]
        argv += [self.runsc.path, f"--root={folder.runsc_state}", *_FLAGS]
        argv += ["run", f"--bundle={folder.path}", f"--pid-file={folder.sentry_pid}", folder.id]
        return subprocess.Popen(
            argv,
            stdin=stdio[0],
            stdout=stdio[1],
            stderr=stdio[2],
            env={"PATH": os.defpath},
            cwd="/",
            start_new_session=True,
        )

    def existing(self) -> list[str]:
        return [path.name for path in self._folder.iterdir()]

    async def adopt(self, sandbox_id: str) -> Sandbox:
        folder = SandboxFolder(self._folder / sandbox_id)
        if (description := folder.describe()) is None:
            raise SandboxError("its description is missing or unreadable")
        try:
            return RunscSandbox(folder, description.cgroup)
        except OSError as error:
            raise SandboxError("it is no longer running") from error

    async def remove(self, sandbox_id: str) -> None:
        await SandboxFolder(self._folder / sandbox_id).remove()


def _fifo(path: Path, closing: ExitStack) -> int:
    """The sandbox holds each FIFO open both ways, so it sees no end and no error while there is no server."""
    os.mkfifo(path, 0o600)
    descriptor = os.open(path, os.O_RDWR)
    closing.callback(os.close, descriptor)
    return descriptor
