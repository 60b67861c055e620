"""The interface between the core and a backend. No process id crosses it, and no host path but a mount's."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal, Protocol, Self

from pydantic import BaseModel

from interpreter.kernels.link.pipe import BytePipe
from interpreter.models import Limits, SandboxUsage
from interpreter.sandbox.trace import Tracing


class KernelSpec(BaseModel):
    """Jupyter's kernel.json, with `transport` added."""

    argv: list[str]
    display_name: str
    language: str
    env: dict[str, str] = {}
    interrupt_mode: str = "signal"
    transport: Literal["tcp", "ipc"] = "tcp"


class Runtime(BaseModel):
    """An image's Python, its environment variables and its working folder."""

    python: str = "/usr/bin/python3"
    python_version: str = "3.13"
    """This and `python` are empty if the image has no Python 3."""
    env: dict[str, str] = {}
    workdir: str | None = None
    """Where kernels, commands and terminals start, if not in the workspace."""
    needs_own_python: bool = False
    """Whether the supervisor and the Bash kernel run on Cellblock's Python, and not on the image's."""
    python_problem: str | None = None
    """Why it has no Python kernel, in words for the user."""

    @property
    def working_folder(self) -> str:
        return self.workdir or "/workspace"


class Image(Runtime):
    """An image as the core sees it: its name, digest, runtime and kernelspecs."""

    name: str
    digest: str
    kernelspecs: Mapping[str, KernelSpec]
    project_id: str | None = None
    """The project that it is private to. None for one of the server's, which all projects have."""
    has_root: bool = False
    """Whether code runs in it as root, under a writable layer. A session asks for that with `root`."""

    @property
    def qualified_name(self) -> str:
        """The name by which a backend finds it: `NAME`, or `PROJECT_ID/NAME` for a project's own."""
        return f"{self.project_id}/{self.name}" if self.project_id else self.name

    @property
    def first_kernelspec(self) -> str:
        """The kind of kernel that a new session starts with: Python's, if the image has that."""
        return "bash" if self.python_problem else "python3"

    def with_root(self, has_root: bool) -> Self:
        return self.model_copy(update={"has_root": has_root})

    @property
    def languages(self) -> list[str]:
        return sorted({spec.language for spec in self.kernelspecs.values()})


@dataclass(frozen=True)
class Software:
    """What an image offers to code, without what is there only for the kernel or another package."""

    packages: Mapping[str, str]
    """The versions of Python packages, by name."""
    programs: Sequence[str] = ()
    debian_packages: Sequence[str] = ()
    """Those that were asked for and have no program, such as R's libraries or a language for OCR."""


@dataclass(frozen=True)
class Capabilities:
    """The optional features that a backend has."""

    host_caps: bool
    """Whether the host enforces memory, CPU and process caps, besides the supervisor."""
    saves_memory: bool
    """Whether checkpoints work. If not, `checkpoint` raises `SandboxError`, and `stage` `CannotRestore`."""
    freezes: bool
    """Whether sandboxes can be frozen. If not, `freeze` and `thaw` do nothing."""
    mounts_folders: bool
    """Whether a sandbox can have a `Mount`. If not, `start` raises `SandboxError` for any."""
    resizes: bool
    """Whether a running sandbox's memory and CPUs can change. If not, `resize` raises `SandboxError`."""
    gives_root: bool = False
    """Whether an image may have `has_root`. Only a checkpoint keeps what root has changed."""
    traces: bool = False
    """Whether its sandboxes have `tracing`."""
    measures_usage: bool = True
    """Whether a sandbox's `usage` is measured. If not, it stays at zero."""


@dataclass(frozen=True)
class Mount:
    """A folder of the host's, which a sandbox has at /mnt/volumes/NAME."""

    name: str
    root: Path
    subpath: str
    """The folder within `root`, or "". Code may be changing `root`, so no link in this may be followed."""
    access: Literal["read", "write", "scratch"]
    """With `scratch`, which only `restore` takes, writes go to a layer that ends with the sandbox."""


class SandboxError(Exception):
    """A failure to start or find a sandbox. Nothing of the sandbox is left behind."""


class HostDiskFull(SandboxError):
    """A failure to start a sandbox because the host's disk is full."""


class CannotRestore(SandboxError):
    """A permanent failure to restore: something that the checkpoint needs is gone."""


class Checkpoint(Protocol):
    """A sandbox's memory and files, unencrypted and in the host's memory.

    It goes when this process ends, however it ends, unless it is kept for the next server.
    """

    id: str
    origin: str
    """What the sandbox was made from, in a format that only the backend reads."""

    def parts(self) -> dict[str, int]:
        """Return the size of each of the checkpoint's files, by name."""

    def read(self, part: str) -> BinaryIO:
        """Open a part. It is a real file, which can be mapped."""

    def write(self, part: str) -> BinaryIO:
        """Create a part. It is a real file, which can be sought in and truncated."""

    def keep_for_next_server(self) -> None:
        """Let the checkpoint outlive this process, for `find_staged`. `discard` still deletes it."""

    async def discard(self) -> None:
        """Delete the checkpoint. Safe to repeat.

        Sandboxes that have answered since they were restored from it do not need it.
        """


class Sandbox(Protocol):
    """A handle on one running sandbox. None of its methods blocks the event loop."""

    id: str
    pipe: BytePipe
    """The supervisor's stdin and stdout. It reports its end when the sandbox dies, for any reason."""

    @property
    def tracing(self) -> Tracing | None:
        """gVisor's trace of it, where the backend can reach that."""

    def memory_bytes(self) -> int:
        """Return the host memory in use: processes, files and the runtime. It may be seconds old."""

    def usage(self) -> SandboxUsage:
        """Return the memory and CPU time used. It may be seconds old, and says when it was measured."""

    def reached_memory_cap(self) -> bool:
        """Return whether the host has killed any of the sandbox's processes for want of memory."""

    def stderr_tail(self) -> str:
        """Return why the sandbox ended, as far as the host can tell. Untrusted text, for the log."""

    def freeze(self) -> None:
        """Pause the whole sandbox, so that it costs no CPU. It can still die, and be destroyed."""

    def thaw(self) -> None:
        """Resume a frozen sandbox."""

    def use_spare_cpu_only(self, spare_only: bool) -> None:
        """Set or clear idle CPU priority, at which a busy host gives the sandbox next to no CPU.

        A backend may ignore this.
        """

    def set_kill_on_server_exit(self, enabled: bool) -> None:
        """Set whether the sandbox dies with this process, even by kill -9.

        Only for a sandbox that this process started.
        """

    async def resize(self, limits: Limits) -> None:
        """Set the host's caps for another `memory_mb` and `cpus`. The total in /proc/meminfo stays."""

    async def checkpoint(self) -> Checkpoint:
        """Save the sandbox's memory and files. The link must be quiesced.

        The sandbox goes on, whether this succeeds or not.
        """

    async def destroy(self) -> None:
        """End the sandbox at once and remove every trace. Safe on a dead one, and safe to repeat."""


class Backend(Protocol):
    """A way to run sandboxes, such as runsc or Docker."""

    capabilities: Capabilities

    def find_image(self, name: str) -> Image | None:
        """Find an image by its qualified name."""

    def has_image(self, image: Image) -> bool:
        """Return whether an image's digest is still present, even if its name has gone to a newer one."""

    def image_names(self) -> list[str]:
        """Return the qualified names of all images."""

    def has_project_image(self, qualified_name: str) -> bool:
        """Return whether a project has an image of this name, even if its files have yet to arrive."""

    def kernel_logos(self, image: Image, kernelspec: str) -> Mapping[str, bytes]:
        """Return a kernelspec's PNG files, by name."""

    def packages(self, image: Image) -> Mapping[str, str]:
        """Return the versions of an image's Python packages, by name."""

    def software(self, image: Image) -> Software:
        """Return an image's packages and programs that are worth naming to a model."""

    def host_memory_bytes(self) -> int:
        """Return the size of the memory that all sandboxes share."""

    async def start(
        self, sandbox_id: str, image: Image, limits: Limits, mounts: Sequence[Mount] | None = None
    ) -> Sandbox:
        """Start an anonymous sandbox, which outlives this process. With no `mounts`, no copy can have any.

        It may return before the supervisor runs; a later failure shows as the end of the pipe. If it
        fails or is cancelled, nothing is left. If the process dies meanwhile, `sandbox_ids` lists the id.
        """

    async def restore(
        self,
        sandbox_id: str,
        checkpoint: Checkpoint,
        limits: Limits,
        mounts: Sequence[Mount] = (),
        *,
        is_traced: bool = False,
    ) -> Sandbox:
        """Start a sandbox from a checkpoint. Its mounts, memory and CPUs may differ from the original's.

        The guarantees are those of `start`. Any number of sandboxes can be restored from one checkpoint.
        With `is_traced`, its trace is on before any of its processes runs again. A sandbox that is made from
        the spare keeps the spare's id.
        """

    async def keep_spare(self, image: Image, limits: Limits) -> None:
        """Start a spare runtime for the next restore with this image and these limits, if none is waiting.

        This spare ends with the process, and `sandbox_ids` leaves it out. Calls must not overlap.
        """

    async def drop_spare(self) -> None:
        """Remove the spare, if there is one."""

    def origin(self, image: Image, limits: Limits, *, has_mounts: bool = False) -> str:
        """Return the origin of a sandbox started now. It changes with all that a restore depends on."""

    def stage(self, origin: str) -> Checkpoint:
        """Create an empty checkpoint, for the caller to fill with the parts of an earlier one."""

    def find_staged(self, checkpoint_id: str) -> Checkpoint | None:
        """Find a checkpoint by its id, such as one that an earlier server left."""

    async def clear_staging(self, keep: Collection[str] = ()) -> None:
        """Discard every checkpoint of this data folder, but keep for the next server those in `keep`."""

    async def collect(self, origins: Collection[str], images: Collection[Image]) -> None:
        """Remove the assets that are not needed by these origins and images, or by any sandbox.

        That includes the sandboxes that exist, and those that could be started now.
        """

    def pause_all_at(self, deadline: float) -> None:
        """Have every sandbox paused at this time of CLOCK_BOOTTIME, even if this process is stopped or dead.

        Each call replaces the last. A backend that cannot freeze does nothing.
        """

    async def resume_all(self) -> None:
        """Thaw every sandbox, once `pause_all_at` has been given a later time."""

    def sandbox_ids(self) -> list[str]:
        """Return the ids of this data folder's sandboxes, alive or not, whichever process started them."""

    async def adopt(self, sandbox_id: str) -> Sandbox:
        """Reconnect to a running sandbox, thawing it if it is frozen. Raise `SandboxError` if it is dead.

        The pipe may hold part of a frame in either direction.
        """

    async def remove(self, sandbox_id: str) -> None:
        """Destroy a sandbox, or what is left of one, without connecting to it.

        If its runtime is out of reach, this and `destroy` return, and the backend does it when it can.
        """
