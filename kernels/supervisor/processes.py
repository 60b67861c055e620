"""Starting, finding, signalling and reaping the user's processes."""

import asyncio
import fcntl
import os
import resource
import signal
import subprocess
import termios
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from .user import GID, UID, with_python_startup

_TICK_MS = 1000 // os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")
_KILL_ROUNDS = 3
_FREEZE_ROUNDS = 20


class Process(NamedTuple):
    """A process as /proc/PID/stat shows it."""

    pid: int
    name: str
    parent: int
    session: int
    cpu_ms: int
    resident_bytes: int


def read_process(pid: int) -> Process | None:
    """Read a process from /proc. Return None if it is gone, or is a zombie."""
    try:
        descriptor = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
        try:
            head, _, rest = os.read(descriptor, 1024).rpartition(b") ")
        finally:
            os.close(descriptor)
    except OSError:
        return None
    fields = rest.split()
    if len(fields) < 22 or fields[0] in b"ZX":
        return None
    name = head.partition(b"(")[2].decode(errors="replace")
    cpu_ms = sum(map(int, fields[11:15])) * _TICK_MS
    return Process(pid, name, int(fields[1]), int(fields[3]), cpu_ms, int(fields[21]) * _PAGE)


def all_processes() -> list[Process]:
    """Return every live process but the supervisor."""
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit() and name != "1")
    return [process for pid in pids if (process := read_process(pid))]


def process_tree(leader: int, processes: Iterable[Process] | None = None) -> list[Process]:
    """Return a Unix session's leader, the session's members, and all their descendants."""
    others = list(all_processes() if processes is None else processes)
    members: dict[int, Process] = {}
    while found := [p for p in others if p.session == leader or p.parent in members]:
        members.update((process.pid, process) for process in found)
        others = [process for process in others if process.pid not in members]
    return list(members.values())


def send_signal(pid: int, number: int) -> None:
    """Signal a process, unless it is gone."""
    with suppress(ProcessLookupError):
        os.kill(pid, number)


def kill_process_tree(leader: int, *, spare: Collection[int] = ()) -> None:
    """Kill a process tree, except the ids in `spare`.

    A tree that forks as fast as it is killed is stopped first. That is the last resort: when a stopped
    process dies, gVisor sends SIGHUP to the rest of its group.
    """
    signalled: set[int] = set()
    for number in [signal.SIGKILL] * _KILL_ROUNDS + [signal.SIGSTOP] * _FREEZE_ROUNDS:
        found = {process.pid for process in process_tree(leader) if process.pid not in spare} - signalled
        if not found:
            break
        for pid in found:
            send_signal(pid, number)
        signalled |= found
    for pid in signalled:
        send_signal(pid, signal.SIGKILL)


class Child:
    """A process that the supervisor started. It leads its own Unix session, so that its tree can be found."""

    def __init__(self, popen: subprocess.Popen[bytes]) -> None:
        self._popen = popen
        self.pid = popen.pid
        self.exited = asyncio.Event()
        self.exit_code: int | None = None
        self.cpu_ms = 0

    def signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def mark_exited(self, status: int, usage: resource.struct_rusage) -> None:
        """Record the exit status and CPU time, and wake those who wait for the exit."""
        self.exit_code = self._popen.returncode = os.waitstatus_to_exitcode(status)
        self.cpu_ms = round((usage.ru_utime + usage.ru_stime) * 1000)
        self.exited.set()


class Launcher:
    """The starter of the user's processes, which also reaps every child of PID 1."""

    def __init__(self, environment: Mapping[str, str], max_processes: int) -> None:
        self.environment = dict(environment)
        self._max_processes = max_processes
        self._children: dict[int, Child] = {}
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)

    def start(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        cwd: str,
        stdio: tuple[int, int, int],
        *,
        is_terminal: bool = False,
    ) -> Child:
        """Start a process as the user. The descriptors in `stdio` are closed here, come what may.

        With `is_terminal`, its stdin becomes its controlling terminal.
        """

        def confine() -> None:
            resource.setrlimit(resource.RLIMIT_NPROC, (self._max_processes, self._max_processes))
            # Not Popen's `cwd`, which is entered before the ids change.
            os.chdir(cwd)
            if is_terminal:
                fcntl.ioctl(0, termios.TIOCSCTTY, 0)

        try:
            popen = subprocess.Popen(
                argv,
                stdin=stdio[0],
                stdout=stdio[1],
                stderr=stdio[2],
                env=with_python_startup({**self.environment, **env}),
                user=UID,
                group=GID,
                extra_groups=[],
                start_new_session=True,
                preexec_fn=confine,
            )
        finally:
            for descriptor in stdio:
                os.close(descriptor)
        child = self._children[popen.pid] = Child(popen)
        return child

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (result := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = result
                if child := self._children.pop(pid, None):
                    child.mark_exited(status, usage)
