"""What the core asks of a backend. No host path or process id crosses this contract."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import BinaryIO, Literal, Protocol

from pydantic import BaseModel

from interpreter.kernels.link.pipe import BytePipe
from interpreter.models import Limits, SandboxUsage


class KernelSpec(BaseModel):
    """Jupyter's kernel.json, with `transport` added."""

    argv: list[str]
    display_name: str
    language: str
    env: dict[str, str] = {}
    interrupt_mode: str = "signal"
    transport: Literal["tcp", "ipc"] = "tcp"


class Runtime(BaseModel):
    """How an image's code is run."""

    python: str = "/usr/bin/python3"
    python_version: str = "3.13"
    env: dict[str, str] = {}


class Image(Runtime):
    name: str
    digest: str
    kernelspecs: Mapping[str, KernelSpec]

    @property
    def languages(self) -> list[str]:
        return sorted({spec.language for spec in self.kernelspecs.values()})


@dataclass(frozen=True)
class Capabilities:
    host_caps: bool
    """Whether the host enforces memory, CPU and process caps, besides the supervisor."""
    saves_memory: bool
    """Whether it has checkpoints. If not, `checkpoint` raises `SandboxError`, and `stage` `CannotRestore`."""
    freezes: bool
    """If not, `freeze` and `thaw` do nothing."""


class SandboxError(Exception):
    """A sandbox could not be started or found. Nothing of it is left behind."""


class HostDiskFull(SandboxError):
    pass


class CannotRestore(SandboxError):
    """Something that a checkpoint needs is gone, and trying again will not help."""


class Checkpoint(Protocol):
    """A sandbox's memory and files, unencrypted and in the host's memory. It outlives this process."""

    id: str
    origin: str
    """What the sandbox was made from, in the backend's own words."""

    def parts(self) -> dict[str, int]:
        """Sizes by name."""

    def read(self, part: str) -> BinaryIO: ...

    def write(self, part: str) -> BinaryIO: ...

    async def discard(self) -> None:
        """Sandboxes that have answered since they were restored from it do not need it. Safe to repeat."""


class Sandbox(Protocol):
    id: str
    pipe: BytePipe
    """The supervisor's stdin and stdout. It reports its end when the sandbox dies, for any reason."""

    def memory_bytes(self) -> int:
        """What the sandbox costs the host: processes, files and the runtime. It may be seconds old."""

    def usage(self) -> SandboxUsage:
        """That, and its CPU time. It may cost milliseconds, so it is for people who watch."""

    def reached_memory_cap(self) -> bool:
        """Whether the host has killed any of it for want of memory."""

    def stderr_tail(self) -> str:
        """Why it ended, as far as the host can tell, for the operator's log. Untrusted text."""

    def freeze(self) -> None:
        """Stop all of it, so that it costs no CPU. It can still die, and be destroyed."""

    def thaw(self) -> None: ...

    def use_spare_cpu_only(self, spare_only: bool) -> None:
        """On a busy host it then gets next to none. A backend may ignore this."""

    def end_with_server(self, ends: bool) -> None:
        """Whether it dies with this process, even by kill -9. Only for one that this process started."""

    async def checkpoint(self) -> Checkpoint:
        """The link must be quiesced. The sandbox goes on, whether this succeeds or not."""

    async def destroy(self) -> None:
        """End it at once and remove every trace. Safe on a dead sandbox, and safe to repeat."""


class Backend(Protocol):
    capabilities: Capabilities

    def find_image(self, name: str) -> Image | None: ...

    def has_image(self, image: Image) -> bool:
        """By its digest, whether or not its name has gone to a newer one."""

    def image_names(self) -> list[str]: ...

    def kernel_logos(self, image: Image, kernelspec: str) -> Mapping[str, bytes]:
        """PNG files by name."""

    def packages(self, image: Image) -> Mapping[str, str]:
        """The versions of its Python packages, by name."""

    def host_memory_bytes(self) -> int:
        """The memory that all sandboxes share."""

    async def start(self, sandbox_id: str, image: Image, limits: Limits) -> Sandbox:
        """Start an anonymous sandbox, which outlives this process.

        It may return before the supervisor runs; a later failure shows as the end of the pipe. If it
        fails or is cancelled, nothing is left. If the process dies meanwhile, `existing` lists the id.
        """

    async def restore(self, sandbox_id: str, checkpoint: Checkpoint, limits: Limits) -> Sandbox:
        """As `start`, with the limits that the original had. Any number can be restored from one."""

    def origin(self, image: Image, limits: Limits) -> str:
        """That of a sandbox started now. It changes with anything that a restore depends on."""

    def stage(self, origin: str) -> Checkpoint:
        """An empty checkpoint, for the caller to fill with the parts of an earlier one."""

    def staged(self, checkpoint_id: str) -> Checkpoint | None:
        """One that an earlier server left."""

    async def clear_staging(self, keep: Collection[str] = ()) -> None:
        """Discard every checkpoint of this data folder, but for these ids."""

    async def collect(self, origins: Collection[str], images: Collection[Image]) -> None:
        """Remove what neither these, nor a sandbox that exists, nor a new one would need."""

    def existing(self) -> list[str]:
        """The ids of all sandboxes of this data folder, alive or not, whichever process started them."""

    async def adopt(self, sandbox_id: str) -> Sandbox:
        """Reconnect. The pipe may hold part of a frame in either direction. Raises if it is dead.

        One that was frozen is thawed.
        """

    async def remove(self, sandbox_id: str) -> None:
        """Destroy a sandbox, or what is left of one, without connecting to it.

        If its runtime is out of reach, this and `destroy` return, and the backend does it when it can.
        """
