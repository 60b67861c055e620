"""Starting, finding, signalling and reaping the user's processes."""

import asyncio
import fcntl
import os
import resource
import signal
import subprocess
import termios
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple

from ..files.names import unescape
from . import forking, procfs, user
from .base import WORKSPACE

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
        descriptor = os.open(procfs.path(f"{pid}/stat"), os.O_RDONLY)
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
    """Return every live process of the user's."""
    pids = (pid for pid in procfs.pids(procfs.path("")) if pid != forking.init_pid)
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


@contextmanager
def _entering(folder: str) -> Iterator[bool]:
    """Have children start in a folder, if the user may enter it. Yield whether that is so."""
    is_entered = False
    with suppress(OSError), user.as_user():
        os.chdir(folder)
        # To us /proc/self is the supervisor.
        is_entered = os.stat(".").st_dev != os.stat("/proc").st_dev
    try:
        yield is_entered
    finally:
        os.chdir("/")


class Launcher:
    """The starter of the user's processes, which also reaps every child of PID 1."""

    def __init__(
        self, environment: Mapping[str, str], max_processes: int, working_folder: str, python: str
    ) -> None:
        self.python = python
        """The Python for our own scripts."""
        self.environment, self._working_folder = dict(environment), working_folder
        self._max_processes = max_processes
        self._children: dict[int, Child] = {}
        # Children inherit it. It counts each user's processes, so with root it would hold us back too.
        if not user.is_root():
            resource.setrlimit(resource.RLIMIT_NPROC, (max_processes, max_processes))
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)

    def folder(self, cwd: str | None) -> str:
        """Return the path of a `cwd` that the host has sent, or with none the image's working folder."""
        return os.path.join(WORKSPACE, unescape(cwd)) if cwd else self._working_folder

    def start(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        cwd: str,
        stdio: tuple[int, int, int],
        *,
        is_terminal: bool = False,
        account: user.Account | None = None,
    ) -> Child:
        """Start a process as the user. The descriptors in `stdio` are closed here, come what may.

        With `is_terminal`, its stdin becomes its controlling terminal. `account` is another user to be.
        """
        runs_as, variables = account or user.account, account.variables if account else {}

        def confine() -> None:
            resource.setrlimit(resource.RLIMIT_NPROC, (self._max_processes, self._max_processes))
            # Not Popen's `cwd`, which is entered before the ids change.
            os.chdir(cwd)
            if is_terminal:
                fcntl.ioctl(0, termios.TIOCSCTTY, 0)

        try:
            if account:
                # Or it could not open /dev/stdout.
                for descriptor in stdio:
                    os.fchown(descriptor, account.uid, account.gid)
            # Running Python in the child makes a start take nearly twice as long, so most do without.
            entering = nullcontext(False) if is_terminal or user.is_root() else _entering(cwd)
            with entering as is_confined, forking.withholding_descriptors():
                popen = subprocess.Popen(
                    argv,
                    stdin=stdio[0],
                    stdout=stdio[1],
                    stderr=stdio[2],
                    env=user.with_python_startup({**self.environment, **variables, **env}),
                    user=runs_as.uid,
                    group=runs_as.gid,
                    extra_groups=runs_as.groups,
                    start_new_session=True,
                    preexec_fn=None if is_confined else confine,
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
                if pid == forking.init_pid:
                    raise RuntimeError("code has killed its PID 1, and with that all of its processes")
                if child := self._children.pop(pid, None):
                    child.mark_exited(status, usage)
