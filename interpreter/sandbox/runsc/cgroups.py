"""The host's caps on a sandbox, under cgroup v1 or v2. Every value is read back after it is set."""

import asyncio
import errno
import os
import signal
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from interpreter.common.limits import MIB
from interpreter.sandbox.confinement import CPU_PERIOD_US, HostCaps
from interpreter.sandbox.runsc.threads import in_host_thread

CONTROLLERS = ("memory", "cpu", "pids")
_LONG_PERIOD_US = 1_000_000
_SERVER_LEAF = "cellblock-server"
_REMOVAL_ATTEMPTS = 500
# For what a sandbox takes between the reading of its use and the lowering of its cap.
_GROWTH_MARGIN = 64 * MIB


class CapsUnavailable(Exception):
    """A failure to use cgroups on this host. The message says why."""


@dataclass(frozen=True)
class Cgroup:
    """One cgroup, in the memory, cpu and pids controllers. Its reads and writes can block."""

    version: Literal[1, 2]
    folders: dict[str, Path]
    """The cgroup's folder for each controller. Under v2 they are all the same."""

    @classmethod
    def of_this_process(cls, proc: Path = Path("/proc/self")) -> Self:
        """Return this process's cgroup or, if it has moved to the server's leaf, the parent of that."""
        paths = {}
        for line in (proc / "cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            paths.update(dict.fromkeys(controllers.split(","), Path(path)))
        found: dict[str, Path] = {}
        for line in (proc / "mountinfo").read_text().splitlines():
            mount, _, source = line.partition(" - ")
            (root, point), (kind, *_, options) = mount.split()[3:5], source.split()
            for name in {"cgroup": options.split(","), "cgroup2": [""]}.get(kind, []):
                if name in paths and paths[name].is_relative_to(root):
                    found[name] = point / paths[name].relative_to(root)
        if all(name in found for name in CONTROLLERS):
            return cls(1, {name: found[name] for name in CONTROLLERS})
        if unified := found.get(""):
            return cls(
                2, dict.fromkeys(CONTROLLERS, unified.parent if unified.name == _SERVER_LEAF else unified)
            )
        raise CapsUnavailable("the memory, cpu and pids cgroup controllers are not all mounted")

    def enable_child_controllers(self) -> None:
        """Enable the controllers for child cgroups.

        Under v2, a cgroup hands controllers down only if it holds no process, so the server moves to a leaf.
        """
        if self.version == 1:
            return
        folder = self.folders["memory"]
        try:
            if lacking := set(CONTROLLERS) - set((folder / "cgroup.controllers").read_text().split()):
                raise CapsUnavailable(f"{folder} lacks the controllers {', '.join(sorted(lacking))}")
            if set(CONTROLLERS) <= set((folder / "cgroup.subtree_control").read_text().split()):
                return
            if set((folder / "cgroup.procs").read_text().split()) - {str(os.getpid())}:
                raise CapsUnavailable(f"the server shares its cgroup, {folder}, with other processes")
            (folder / _SERVER_LEAF).mkdir(exist_ok=True)
            (folder / _SERVER_LEAF / "cgroup.procs").write_text(str(os.getpid()))
            (folder / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in CONTROLLERS))
        except OSError as error:
            raise CapsUnavailable(f"{error.filename or folder}: {error.strerror}") from None

    def child(self, name: str) -> "Cgroup":
        return Cgroup(
            self.version, {controller: folder / name for controller, folder in self.folders.items()}
        )

    def _cap_files(self, caps: HostCaps) -> dict[Path, str]:
        memory, cpu, pids = (self.folders[name] for name in CONTROLLERS)
        if self.version == 1:
            files = {
                memory / "memory.limit_in_bytes": str(caps.memory_bytes),
                cpu / "cpu.cfs_period_us": str(CPU_PERIOD_US),
                cpu / "cpu.cfs_quota_us": str(caps.cpu_quota_us),
            }
            no_swap = {memory / "memory.memsw.limit_in_bytes": str(caps.memory_bytes)}
        else:
            files = {
                memory / "memory.max": str(caps.memory_bytes),
                cpu / "cpu.max": f"{caps.cpu_quota_us} {CPU_PERIOD_US}",
            }
            no_swap = {memory / "memory.swap.max": "0"}
        # A kernel without swap accounting has no such file.
        return files | {pids / "pids.max": str(caps.tasks)} | {p: v for p, v in no_swap.items() if p.exists()}

    def create(self, caps: HostCaps) -> None:
        """Create the cgroup, set its caps, and read each one back."""
        path = self.folders["memory"]
        try:
            for path in set(self.folders.values()):
                path.mkdir()
            for path, value in self._cap_files(caps).items():
                path.write_text(value)
                if (actual := path.read_text().strip()) != value:
                    raise CapsUnavailable(f"{path} reads {actual} after it was set to {value}")
        except OSError as error:
            raise CapsUnavailable(f"{path}: {error.strerror}") from None

    def set_cpu_period(self, caps: HostCaps, *, is_long: bool) -> None:
        """Set the CPU quota over a long or the normal period.

        Over a long period the average is the same, but a short burst can use every core.
        """
        stretch = _LONG_PERIOD_US // CPU_PERIOD_US if is_long else 1
        quota, period, cpu = caps.cpu_quota_us * stretch, CPU_PERIOD_US * stretch, self.folders["cpu"]
        if self.version == 2:
            (cpu / "cpu.max").write_text(f"{quota} {period}")
            return
        # In the order that never allows more than the cap.
        for name, value in [("cpu.cfs_quota_us", quota), ("cpu.cfs_period_us", period)][
            :: -1 if is_long else 1
        ]:
            (cpu / name).write_text(str(value))

    def set_memory_cap(self, size: int) -> bool:
        """Set the memory cap and return True, or leave it and return False if more than that is in use."""
        memory = self.folders["memory"]
        if self.version == 2:
            # Where v1 would refuse, v2 would kill processes until the rest fit.
            is_lower = size < int((memory / "memory.max").read_text())
            if is_lower and size < int((memory / "memory.current").read_text()) + _GROWTH_MARGIN:
                return False
            (memory / "memory.max").write_text(str(size))
            return True
        paths = [memory / "memory.limit_in_bytes", *memory.glob("memory.memsw.limit_in_bytes")]
        # The limit on memory and swap together may never be the lower of the two.
        if size > int(paths[0].read_text()):
            paths.reverse()
        try:
            for path in paths:
                path.write_text(str(size))
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            return False
        return True

    def use_spare_cpu_only(self, spare_only: bool) -> None:
        """Set or clear idle CPU priority.

        Linux has had the idle class for cgroups since 5.15. Before that, the least weight is nearly as good.
        """
        cpu = self.folders["cpu"]
        if (cpu / "cpu.idle").exists():
            name, values = "cpu.idle", ("0", "1")
        else:
            name, values = (
                ("cpu.shares", ("1024", "2")) if self.version == 1 else ("cpu.weight", ("100", "1"))
            )
        (cpu / name).write_text(values[spare_only])

    def join_files(self) -> list[Path]:
        """Return the files to which a single-threaded process writes 0 to join the cgroup.

        Under v1, `tasks` avoids a global lock.
        """
        return [
            folder / ("tasks" if self.version == 1 else "cgroup.procs")
            for folder in set(self.folders.values())
        ]

    def memory_in_use(self) -> int:
        """Return the bytes in use, without the page cache, which is shared and can be reclaimed."""
        counted = ("rss", "shmem") if self.version == 1 else ("anon", "shmem", "kernel")
        lines = (line.split() for line in (self.folders["memory"] / "memory.stat").read_text().splitlines())
        return sum(int(size) for name, size in lines if name in counted)

    def cpu_ms(self) -> int:
        """Return the CPU time used, summed by process: v1 keeps the total in a controller we do not join."""
        ticks = 0
        for pid in (self.folders["cpu"] / "cgroup.procs").read_text().split():
            with suppress(OSError):
                # Its own user and system time, and that of the children that it has reaped.
                ticks += sum(
                    map(int, Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[11:15])
                )
        return ticks * 1000 // os.sysconf("SC_CLK_TCK")

    def reached_memory_cap(self) -> bool:
        events = self.folders["memory"] / ("memory.oom_control" if self.version == 1 else "memory.events")
        return dict(line.split() for line in events.read_text().splitlines()).get("oom_kill", "0") != "0"

    def memory_ceiling(self) -> int | None:
        """Return the tightest memory limit on this cgroup or any above it."""
        name = "memory.limit_in_bytes" if self.version == 1 else "memory.max"
        files = (folder / name for folder in (self.folders["memory"], *self.folders["memory"].parents))
        values = (path.read_text().strip() for path in files if path.exists())
        return min((int(value) for value in values if value.isdigit()), default=None)

    async def remove(self) -> None:
        """Kill the cgroup's processes, and remove it."""
        for folder in set(self.folders.values()):
            for _ in range(_REMOVAL_ATTEMPTS):
                if await in_host_thread(_remove_or_kill, folder):
                    break
                await asyncio.sleep(0.01)
            else:
                raise OSError(errno.EBUSY, "its processes do not die", str(folder))


def _remove_or_kill(folder: Path) -> bool:
    """Remove a cgroup's folder and return True, or else kill its processes and return False."""
    try:
        folder.rmdir()
    except OSError as error:
        if not folder.exists():
            return True
        if error.errno != errno.EBUSY:
            raise
        for pid in (folder / "cgroup.procs").read_text().split():
            # Zero stands for a process in another namespace, and would signal our own group.
            with suppress(ProcessLookupError):
                if int(pid):
                    os.kill(int(pid), signal.SIGKILL)
        return False
    return True
