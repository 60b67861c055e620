"""What the core asks of a backend. No host path or process id crosses this contract."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

from pydantic import BaseModel

from interpreter.kernels.link.pipe import BytePipe
from interpreter.models import Limits


class KernelSpec(BaseModel):
    """Jupyter's kernel.json, with `transport` added."""

    argv: list[str]
    display_name: str
    language: str
    env: dict[str, str] = {}
    interrupt_mode: str = "signal"
    transport: Literal["tcp", "ipc"] = "tcp"


class Image(BaseModel):
    name: str
    digest: str
    kernelspecs: Mapping[str, KernelSpec]


@dataclass(frozen=True)
class Capabilities:
    host_caps: bool
    """Whether the host enforces memory, CPU and process caps, besides the supervisor."""


class SandboxError(Exception):
    """A sandbox could not be started or found. Nothing of it is left behind."""


class HostDiskFull(SandboxError):
    pass


class Sandbox(Protocol):
    id: str
    pipe: BytePipe
    """The supervisor's stdin and stdout. It reports its end when the sandbox dies, for any reason."""

    def memory_bytes(self) -> int:
        """What the sandbox costs the host now: processes, files and the runtime itself."""

    def reached_memory_cap(self) -> bool:
        """Whether the host has killed any of it for want of memory."""

    def obituary(self) -> str:
        """Why it ended, as far as the host can tell, for the operator's log. Untrusted text."""

    async def destroy(self) -> None:
        """End it at once and remove every trace. Safe on a dead sandbox, and safe to repeat."""


class Backend(Protocol):
    capabilities: Capabilities

    def find_image(self, name: str) -> Image | None: ...

    def image_names(self) -> list[str]: ...

    def kernel_logos(self, image: Image, kernelspec: str) -> Mapping[str, bytes]:
        """PNG files by name."""

    def host_memory_bytes(self) -> int:
        """The memory that all sandboxes share."""

    async def start(self, sandbox_id: str, image: Image, limits: Limits) -> Sandbox:
        """Start an anonymous sandbox, which outlives this process.

        It may return before the supervisor runs; a later failure shows as the end of the pipe. If it
        fails or is cancelled, nothing is left. If the process dies meanwhile, `existing` lists the id.
        """

    def existing(self) -> list[str]:
        """The ids of all sandboxes of this data folder, alive or not, whichever process started them."""

    async def adopt(self, sandbox_id: str) -> Sandbox:
        """Reconnect. The pipe may hold part of a frame in either direction. Raises if it is dead."""

    async def remove(self, sandbox_id: str) -> None:
        """Destroy a sandbox, or what is left of one, without connecting to it."""
