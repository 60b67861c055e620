"""The mounts, capabilities and resource caps of a sandbox, whichever backend runs it."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from interpreter.common.limits import MIB
from interpreter.models import Limits

HOSTNAME = "sandbox"
# Through a locale or OpenSSL's configuration, an image could have the supervisor load a library of its own.
# In the C locale, Python uses UTF-8.
ENVIRONMENT = ["LC_ALL=C", "OPENSSL_CONF=/dev/null"]
# To start processes as the user, act with the user's rights, and end the user's processes.
SUPERVISOR_CAPABILITIES = ["CAP_SETUID", "CAP_SETGID", "CAP_KILL"]
RLIMITS = {"NOFILE": 4096, "CORE": 0}
# If the host itself runs short, sandboxes go before the server does.
OOM_SCORE = 1000
CPU_PERIOD_US = 100_000
CGROUPS, CPUS = "/sys/fs/cgroup", "/sys/devices/system/cpu"
_RUN_MB = 16
_USER = ["uid=1000", "gid=1000"]


class Tmpfs(NamedTuple):
    """A writable, size-limited mount."""

    destination: str
    size_mb: int
    ownership: list[str]

    @property
    def options(self) -> list[str]:
        return ["nosuid", "nodev", f"size={self.size_mb}m", *self.ownership]


def covering_mount(destination: str) -> Tmpfs:
    """Return a mount that hides a part of /sys, for the supervisor to show the session's limits in."""
    return Tmpfs(destination, 1, ["mode=755"])


def writable_mounts(limits: Limits) -> list[Tmpfs]:
    return [
        Tmpfs("/workspace", limits.disk_mb, ["mode=755", *_USER]),
        Tmpfs("/tmp", limits.disk_mb, ["mode=1777"]),
        Tmpfs("/dev/shm", limits.disk_mb, ["mode=1777"]),
        Tmpfs("/run", _RUN_MB, ["mode=755", *_USER]),
    ]


@dataclass(frozen=True)
class HostCaps:
    """The cgroup limits that the host puts on a whole sandbox."""

    memory_bytes: int
    cpu_quota_us: int
    tasks: int

    @classmethod
    def from_limits(cls, limits: Limits, layers_mb: int = 0) -> Self:
        """Return the caps for a session's limits, and for layers of `layers_mb` over its image and volumes.

        They are backstops, above what the supervisor enforces: reaching one of them can cost the whole
        sandbox.
        """
        tmpfs_mb = layers_mb + sum(mount.size_mb for mount in writable_mounts(limits))
        # gVisor itself, a stub for each process, page tables, and what grows between two memory checks.
        headroom_mb = 256 + limits.pids + limits.memory_mb // 16
        return cls(
            memory_bytes=(limits.memory_mb + tmpfs_mb + headroom_mb) * MIB,
            cpu_quota_us=round(limits.cpus * CPU_PERIOD_US),
            tasks=4 * limits.pids + 512,
        )
